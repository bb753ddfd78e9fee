"""Converted functions compute in ONNX Runtime what they compute in TensorFlow."""

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from PIL import Image

from data.store import Store
from tests.models import get_command
from tests.onnx_client import call_onnx_model, call_with_names, create_session, run_session
from tests.test_released_formats import RELEASED_DIRECTORY, VERSION_1
from visrel.detector.owlvit.network import Architecture, ImageEncoder
from visrel.inference.onnx.builder import ConversionError
from visrel.inference.onnx.conversion import convert_function
from visrel.layers.resizing import resize_bicubic_like_pillow, resize_nearest_like_pillow

IMAGE_SPEC = tf.TensorSpec((None, None, 3), tf.uint8, "image")


def assert_conversion_matches(function, spec, arrays):
    model = convert_function(function, [spec])
    onnx.checker.check_model(model)
    session = create_session(model.SerializeToString())
    for array in arrays:
        actual = run_session(session, {spec.name: array})
        for key, expected in function(tf.constant(array)).items():
            np.testing.assert_allclose(actual[key], expected, 1e-4, 1e-5, err_msg=key, strict=True)


def apply_array_operations(x):
    """`x` has the shape `(n, 4, 6)`."""
    count, ids = tf.shape(x)[0], tf.cast(4 * x[:, :, 0], tf.int32)
    return {
        "floor_division": tf.stack([ids // 3, ids % 3, ids // -3, ids // count]),
        "float_division": tf.stack([x // 0.7, x % 0.7, tf.math.divide_no_nan(x, tf.round(x))]),
        "subscript": x[None, ::-1, ..., None, -1][:, 1:, 2::-2],
        "dynamic_subscript": x[count - 2 :, count - 4, : count + 1],
        "slice": tf.slice(x, [0, 1, 2], [-1, 2, -1]),
        "zero_size": tf.reshape(tf.transpose(x, (1, 0, 2)), (count, 24)),
        "split": tf.split(x, [1, -1, 2], axis=2)[1],
        "roll": tf.reverse(tf.roll(x, -7, 1), [2]),
        "unselected_nan": tf.where(x > 0, tf.math.log(x), 0),
        "one_hot": tf.one_hot(ids, 3),
        "batch_gather": tf.gather(x, ids % 6, batch_dims=2),
        "segments": tf.math.unsorted_segment_sum(x, tf.clip_by_value(ids, -1, 2), 3),
        "scatter": tf.scatter_nd(ids[:, :2] % 2, x, (2, 3, 4, 6)),
        "unique": tf.unique(tf.reshape(ids, (-1,))).idx,
        "argsort": tf.argsort(ids, stable=True),
        "reductions": tf.stack([tf.reduce_any(x > 1, (0, -1)), tf.reduce_all(x > -2, (0, -1))]),
        "einsum": tf.einsum("nab,nac->cbn", x, x[..., :2]),
        "grouped_einsum": tf.einsum("nab,mcb->acnm", x, x),
        "inner_softmax": tf.nn.softmax(x[..., None], axis=1),
        "small_probabilities": tf.math.log(tf.sigmoid(x - 25)),
        "activations": tf.stack([tf.nn.relu6(5 * x), tf.nn.leaky_relu(x), tf.nn.gelu(x)]),
    }


def test_array_operations_match_for_any_length_including_zero():
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(count, 4, 6)).astype(np.float32) for count in (0, 1, 5)]
    assert_conversion_matches(apply_array_operations, tf.TensorSpec((None, 4, 6), name="x"), arrays)


def test_image_operations_match_for_any_size():
    network = keras.Sequential(
        [
            keras.layers.Conv2D(4, 3, 2, "same"),
            keras.layers.BatchNormalization(),
            keras.layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2),
            keras.layers.MaxPool2D(3, 2, "same"),
            keras.layers.AveragePooling2D(2, padding="same"),
        ]
    )
    network.build((None, None, None, 3))

    def apply_operations(image):
        return {
            "features": network(tf.cast(image[None], tf.float32) / 255),
            "resized": tf.image.resize(image, (13, 20)) / 255,
            "antialiased": tf.image.resize(image, (13, 20), antialias=True) / 255,
        }

    rng = np.random.default_rng(0)
    images = [rng.integers(0, 256, (*size, 3), np.uint8) for size in [(9, 14), (40, 33), (13, 50)]]
    assert_conversion_matches(apply_operations, IMAGE_SPEC, images)


def test_owlvit_image_encoder_converts_on_its_own():
    encoder = ImageEncoder(Architecture(2, 12, 3, 4, 3, 8, 2, 50, 6))
    encoder.build((1, 12, 12, 3))
    pixels = np.random.default_rng(0).integers(0, 256, (2, 12, 12, 3), np.uint8)
    assert_conversion_matches(encoder, tf.TensorSpec((None, 12, 12, 3), tf.uint8, "x"), [pixels])


@pytest.mark.parametrize(
    ("resize", "resampling"),
    [
        (resize_nearest_like_pillow, Image.Resampling.NEAREST),
        (resize_bicubic_like_pillow, Image.Resampling.BICUBIC),
    ],
)
def test_resizing_equals_pillow_in_both_formats(resize, resampling):
    function = tf.function(lambda x: {"pixels": resize(x, 48)}, [IMAGE_SPEC], autograph=False)
    session = create_session(convert_function(function, [IMAGE_SPEC]).SerializeToString())
    rng = np.random.default_rng(0)
    sizes = [(1, 1), (48, 48), (224, 224), (60, 54), (61, 54), *rng.integers(1, 200, (40, 2))]
    for size in sizes:
        image = rng.integers(0, 256, (*size, 3), np.uint8)
        expected = Image.fromarray(image).resize((48, 48), resampling)
        np.testing.assert_array_equal(function(image)["pixels"], expected)
        np.testing.assert_array_equal(run_session(session, {"image": image})["pixels"], expected)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (tf.math.lgamma, "the operation Lgamma"),
        (lambda x: tf.image.resize(x, (2, 2), "bicubic", antialias=True), "kernel_type"),
    ],
)
def test_unsupported_operation_is_named(function, message):
    with pytest.raises(ConversionError, match=message):
        convert_function(lambda x: {"y": function(x)}, [tf.TensorSpec((4, 4, 3), name="x")])


def test_faster_rcnn_detects_the_boxes_of_predict(shapes, tmp_path):
    path, flags = tmp_path / "image.png", {"model_checkpoint": VERSION_1 / "detector"}
    Store(shapes / "train").read_image(0).resize((300, 210)).save(path)
    [record] = get_command("visrel.detector", "predict")(images=path, threshold=0, **flags)
    get_command("visrel.detector", "export")(export_dir=tmp_path / "model", format="onnx", **flags)
    [outputs] = call_with_names(tmp_path / "model/detect.onnx", [{"image": path}])
    objects = record["objects"]
    assert objects and outputs["names"].tolist() == [entry["name"] for entry in objects]
    np.testing.assert_allclose(outputs["boxes"], [entry["box"] for entry in objects], atol=0.06)
    np.testing.assert_allclose(outputs["scores"], [entry["score"] for entry in objects], atol=1e-4)


def test_invalid_inputs_raise_an_error_that_names_the_cause(tmp_path):
    run_directory = RELEASED_DIRECTORY / "2/dsr"
    get_command("dsr", "export")(model_checkpoint=run_directory, export_dir=tmp_path, format="onnx")
    image, box = np.zeros((60, 80, 3), np.uint8), [5, 5, 40, 30]
    for boxes, labels, message in [
        ([box, [40, 10, 20, 30]], [0, 0], "inverted"),
        ([box, [np.nan, 10, 20, 30]], [0, 0], "not_finite"),
        ([[0.1, 0.1, 0.5, 0.5]], [0], "fractions"),
        ([box, box], [0, -1], "labels_contains_an_unknown_id"),
        ([box], [0, 0], "different_lengths"),
    ]:
        inputs = {"image": image, "boxes": np.float32(boxes), "labels": np.int32(labels)}
        with pytest.raises(Exception, match=message):
            call_onnx_model(tmp_path / "rank.onnx", **inputs)
