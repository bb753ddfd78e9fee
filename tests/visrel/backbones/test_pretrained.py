"""Compares each pretrained network with the implementation that its weights were published for.

`golden/pretrained/references.npz` contains the outputs of PyTorch 2.14.1, in float32 on a CPU, for
the inputs that this module generates. Large outputs are reduced with `sample_values`.

- timm 1.1.0: `resnet50.tv_in1k` after stages 3 and 4; `vgg16.tv_in1k` after `features[:16]` and
  `features[:30]`, and its `pre_logits.fc1` and `fc2` before their ReLUs.
- transformers 5.27.1: `Dinov2Model`'s patch tokens (block 6's through the final norm); MiniLM's
  `BertModel`, averaged over valid tokens and normalized; `DetrForObjectDetection` between
  `DetrImageProcessorPil` and its `post_process_object_detection`, sorted by score.

The backbones received ImageNet-normalized pixels without resizing. Feature maps are channels-last.
"""

import functools
from pathlib import Path

import huggingface_hub
import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageDraw

from data.errors import InputError
from visrel.backbones import find_feature_layer
from visrel.backbones.build import build_backbone
from visrel.backbones.vgg import VGGDense
from visrel.detector.detr import Detr
from visrel.hub import load_pretrained
from visrel.inference.inputs import load_input_image
from visrel.knowledge import minilm

REFERENCES = dict(np.load(Path(__file__).parents[2] / "golden" / "pretrained" / "references.npz"))
DYNAMIC_PIXELS_SPEC = tf.TensorSpec((None, None, None, 3), tf.uint8)


def generate_pixels(batch_size=2, height=75, width=101):
    # Unlike `default_rng`, RandomState guarantees the same stream in every NumPy release.
    rng = np.random.RandomState(0)
    return rng.randint(0, 256, (batch_size, height, width, 3)).astype(np.uint8)


def draw_test_image():
    """Draws an orange, a clock and a stop sign. The width triggers DETR's long-edge limit."""
    image = Image.new("RGB", (700, 130), "skyblue")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 100, 700, 130), "green")
    draw.ellipse((-15, 40, 60, 115), "orange")
    draw.ellipse((300, 20, 380, 100), "white", "black", 4)
    draw.line((340, 30, 340, 60, 360, 70), "black", 3)
    draw.regular_polygon((600, 55, 45), 8, fill="red")
    return image


def sample_values(values):
    flattened = np.ravel(values)
    return flattened[np.random.RandomState(0).permutation(flattened.size)[:128]]


def assert_matches_reference(name, values, tolerance=1e-4):
    """`tolerance` is a fraction of the reference's largest value."""
    expected = REFERENCES[name]
    np.testing.assert_allclose(
        sample_values(values), expected, 0, tolerance * np.abs(expected).max()
    )


def build_pretrained_model(name, layer=None, **kwargs):
    pixels = keras.Input((None, None, 3), dtype="uint8")
    model = keras.Model(pixels, build_backbone(name, layer, **kwargs)(pixels))
    load_pretrained(model)
    return model


@pytest.fixture(scope="module")
def detector():
    return Detr(threshold=0)


def detect_above_threshold(detector, image, threshold):
    detections = detector.detect(load_input_image(image))
    return detections.select(detections.scores > threshold)


@pytest.mark.parametrize(
    ("reference_name", "backbone_name", "layer", "grid_shape"),
    [
        ("resnet", "resnet", None, (5, 7)),
        ("resnet_stage4", "resnet", "activation_49", (3, 4)),
        ("vgg", "vgg", None, (4, 6)),
        ("vgg_block3", "vgg", "block3_conv3", (18, 25)),
        ("dinov2", "dinov2", None, (5, 7)),
    ],
)
def test_backbone_matches_its_reference(reference_name, backbone_name, layer, grid_shape):
    model = build_pretrained_model(backbone_name, layer)
    feature_maps = model(generate_pixels())
    channels = find_feature_layer(backbone_name, layer).channels
    assert feature_maps.shape == (2, *grid_shape, channels)
    assert_matches_reference(reference_name, feature_maps)
    assert len({weight.path for weight in model.weights}) == len(model.weights)
    assert not model.trainable_weights


def test_dinov2_upsamples_and_downsamples_position_embeddings_in_one_image():
    assert_matches_reference(
        "dinov2_wide", build_pretrained_model("dinov2")(generate_pixels(1, 30, 602))
    )


def test_dinov2_export_accepts_dynamic_image_sizes(tmp_path):
    model = build_pretrained_model("dinov2", "block6")
    model.export(tmp_path, input_signature=[DYNAMIC_PIXELS_SPEC], verbose=False)
    exported = tf.saved_model.load(tmp_path)
    assert_matches_reference("dinov2_block6", exported.serve(generate_pixels()))
    assert exported.serve(generate_pixels(1, 14, 41)).shape == (1, 1, 2, 384)


def test_dinov2_preserves_static_output_shape():
    backbone = build_backbone("dinov2", "block6")
    assert backbone(keras.Input((224, 125, 3))).shape == (None, 16, 8, 384)
    traced = tf.function(backbone, autograph=False)
    graph = traced.get_concrete_function(tf.TensorSpec((None, 224, 125, 3)))
    assert graph.output_shapes.as_list() == [None, 16, 8, 384]


def test_dinov2_trains_in_bfloat16():
    model = build_pretrained_model("dinov2", "block6", trainable=True, precision="bfloat16")
    with tf.GradientTape() as tape:
        feature_maps = model(generate_pixels())
    assert feature_maps.dtype == tf.float32
    assert_matches_reference("dinov2_block6", feature_maps, tolerance=0.1)
    assert all(np.any(gradient) for gradient in tape.gradient(feature_maps, model.weights))


def test_vgg_dense_layers_match_their_reference():
    values = np.random.RandomState(0).rand(2, 7, 7, 512).astype(np.float32)
    for fc_name in ("fc6", "fc7"):
        dense = VGGDense(fc_name)
        dense.build(values.shape)
        dense.load_pretrained()
        assert_matches_reference(fc_name, dense(values))
        values = keras.ops.relu(dense(values))


def test_minilm_matches_its_reference():
    names = ["person", "traffic_light", "on the top of", "Skateboarder's café", "dog"]
    assert_matches_reference("minilm", minilm.encode_names(names))


def test_detr_matches_its_reference(detector):
    detections = detect_above_threshold(detector, draw_test_image(), threshold=0.005)
    assert detections.names == REFERENCES["detr_names"].tolist()
    np.testing.assert_allclose(detections.boxes, REFERENCES["detr_boxes"], atol=0.05)
    np.testing.assert_allclose(detections.scores, REFERENCES["detr_scores"], atol=1e-3)


def test_detr_default_threshold_drops_low_score_detections(detector):
    assert Detr().detect(load_input_image(draw_test_image())).names == ["stop sign"]
    assert "stop sign" in detector.class_names and "N/A" not in detector.class_names
    assert detect_above_threshold(detector, draw_test_image(), threshold=1).boxes.shape == (0, 4)


@pytest.mark.parametrize(("mode", "size"), [("L", (1, 4000)), ("RGBA", (300, 20))])
def test_detr_returns_boxes_within_image_bounds_without_retracing(detector, mode, size):
    boxes = detect_above_threshold(
        detector, draw_test_image().convert(mode).resize(size), threshold=0
    ).boxes
    assert len(boxes)
    assert np.all((boxes[:, :2] >= 0) & (boxes[:, :2] < boxes[:, 2:]) & (boxes[:, 2:] <= size))
    assert detector._predict.experimental_get_tracing_count() == 1


@pytest.mark.parametrize(
    "load_model", [Detr, functools.partial(build_pretrained_model, "dinov2", "block6")]
)
def test_failed_download_raises_input_error(monkeypatch, load_model):
    def raise_network_error(*args, **kwargs):
        raise OSError("no network")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_network_error)
    with pytest.raises(InputError, match=r"facebook/.* could not be downloaded.*no network"):
        load_model()
