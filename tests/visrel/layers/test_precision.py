import importlib

import pytest
import tensorflow as tf

from tests.models import TINY_FLAGS
from tests.test_released_formats import VERSION_1
from visrel.layers import precision
from visrel.run_folder import load_run


@pytest.fixture(autouse=True)
def reset_requested_precisions(monkeypatch):
    monkeypatch.setattr(precision, "_requested_precisions", set())
    yield
    precision.configure_tensor_float_32("float32")


@pytest.mark.parametrize(
    ("precisions", "expected"),
    [
        ([], False),
        (["float32"], False),
        (["bfloat16"], False),
        (["tf32", "tf32"], True),
        (["tf32", "float32"], False),
        (["float32", "tf32"], False),
    ],
)
def test_tensor_float_32_is_enabled_only_if_every_model_requests_it(precisions, expected):
    for name in precisions:
        precision.configure_tensor_float_32(name)
    assert tf.config.experimental.tensor_float_32_execution_enabled() == expected


@pytest.mark.parametrize("package", TINY_FLAGS)
def test_run_loads_in_tf32_with_float32_weights(package):
    definition = importlib.import_module(f"{package}.paper").PAPER
    run = load_run(definition, VERSION_1 / package, "tf32")
    assert tf.config.experimental.tensor_float_32_execution_enabled()
    assert {weight.dtype for weight in run.model.trainable_weights} == {"float32"}
