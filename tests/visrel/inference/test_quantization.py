"""The int8 form of the image encoder, its selection and its cache."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from data.errors import InputError
from tests.models import get_command
from tests.onnx_client import call_onnx_model
from tests.test_released_formats import VERSION_1
from visrel.detector.owlvit import tokens
from visrel.inference.onnx import sessions
from visrel.inference.onnx.conversion import convert_function
from visrel.inference.onnx.quantization import quantize_products
from visrel.layers.precision import should_quantize


def multiply_in_int8(rows, kernel, scope="vision_model_encoder_layers_0"):
    def multiply(values):
        with tf.name_scope(scope):
            return {"products": tf.matmul(values, kernel)}

    model = convert_function(multiply, [tf.TensorSpec((None, len(kernel)), name="rows")])
    quantize_products(model)
    return call_onnx_model(model.SerializeToString(), rows=rows)["products"], model


@pytest.mark.parametrize("seed", range(3))
def test_error_is_small_for_rows_and_columns_of_any_magnitude(seed):
    rng = np.random.default_rng(seed)
    row_scales, column_scales = 10 ** rng.uniform(-3, 3, (40, 1)), 10 ** rng.uniform(-3, 3, 64)
    rows = np.float32(rng.normal(size=(40, 256)) * row_scales)
    kernel = np.float32(rng.normal(size=(256, 64)) * column_scales)
    products, model = multiply_in_int8(rows, kernel)
    errors = (products - rows @ kernel) / row_scales / column_scales / 256**0.5
    assert 1e-3 < errors.std() < 0.02
    assert model.ByteSize() < kernel.nbytes / 3


def test_extreme_values_do_not_saturate_and_zeros_stay_finite():
    rows, kernel = np.float32([[1] * 64, [0] * 64]), np.float32([[1, -1, 0]] * 64)
    np.testing.assert_allclose(multiply_in_int8(rows, kernel)[0], rows @ kernel, rtol=1e-5)


def test_products_outside_the_blocks_stay_exact():
    rows, kernel = np.random.default_rng(0).random((2, 8, 8), np.float32)
    np.testing.assert_allclose(multiply_in_int8(rows, kernel, "head")[0], rows @ kernel, rtol=1e-5)


@pytest.mark.parametrize(
    ("requested", "trained", "gpus", "expected"),
    [
        (None, "float32", [], True),
        (None, "float32", ["GPU:0"], False),
        (None, "bfloat16", [], False),
        ("float32", "float32", [], False),
        ("int8", "bfloat16", ["GPU:0"], True),
    ],
)
def test_int8_is_the_default_only_on_a_cpu(requested, trained, gpus, expected, monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: gpus)
    assert should_quantize(requested, trained) == expected


def test_each_precision_has_its_own_cache_key():
    assert len(set(map(tokens.get_encoder_key, ["int8", "float32", "bfloat16"]))) == 3


@pytest.mark.parametrize(
    ("model_format", "message"), [("saved-model", "--format onnx"), ("onnx", "a run with OWL-ViT")]
)
def test_int8_export_without_an_effect_is_refused(model_format, message, tmp_path):
    with pytest.raises(InputError, match=f"--precision int8 requires {message}"):
        get_command("dsr", "export")(
            model_checkpoint=VERSION_1 / "dsr",
            export_dir=tmp_path,
            format=model_format,
            precision="int8",
        )


@pytest.fixture
def get_model(tmp_path, monkeypatch):
    """Returns a model whose content is the number of the conversion that created it."""
    monkeypatch.setattr(sessions, "get_user_cache_directory", lambda: tmp_path / "cache")
    numbers = iter(range(1, 10))
    return lambda: sessions.get_or_convert_model("name", lambda: b"model %d" % next(numbers))


def test_concurrent_callers_convert_once(get_model):
    with ThreadPoolExecutor(4) as executor:
        assert set(executor.map(lambda _: get_model(), range(8))) == {b"model 1"}


@pytest.mark.parametrize("corrupt", [lambda _: b"", lambda content: content[:-1], bytes.upper])
def test_corrupt_model_is_converted_again(corrupt, get_model, tmp_path):
    get_model()
    [path] = tmp_path.rglob("*.bin")
    path.write_bytes(corrupt(path.read_bytes()))
    assert [get_model(), get_model()] == [b"model 2"] * 2


def test_unwritable_cache_is_not_an_error(get_model, tmp_path):
    (tmp_path / "cache").touch()
    assert [get_model(), get_model()] == [b"model 1", b"model 2"]
