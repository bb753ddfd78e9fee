"""Classifies one image's boxes in a TensorFlow graph, for every command and for export."""

import functools

import tensorflow as tf

from reasoning.config import Options
from visrel.inference.tracing import BOXES, PIXELS, call_unbatched, trace_function, trace_model
from visrel.layers.core import Tensor
from visrel.layers.resizing import compute_resize_scale, resize_image, scale_boxes
from visrel.model_definition import Run


def compute_model_inputs(options: Options, pixels: Tensor, boxes: Tensor) -> dict[str, Tensor]:
    """Resizes `(height, width, 3)` pixels and their `(num_boxes, 4)` boxes for the model."""
    scale = compute_resize_scale(tf.shape(pixels)[:2], options.short_side, options.long_side)
    image = resize_image(pixels, scale)
    size, stride = tf.shape(image)[:2], options.feature_layer.stride
    return {
        "image": image,
        "grid": -(-size // stride) if options.cnn in ("resnet", "small") else size // stride,
        "boxes": scale_boxes(boxes, scale),
        "real": tf.ones(tf.shape(boxes)[:1], tf.int32),
    }


def compute_region_features(run: Run[Options], pixels: Tensor, boxes: Tensor) -> dict[str, Tensor]:
    """Returns the inputs of the head."""
    inputs = compute_model_inputs(run.options, pixels, boxes)
    features = call_unbatched(run.backbone, inputs)
    return {name: inputs[name] for name in ("grid", "boxes", "real")} | features


def compute_probabilities(outputs: dict[str, Tensor]) -> Tensor:
    """Returns `(..., num_predictions + 1, num_classes)`, with the fused prediction last.

    The background is dropped after the softmax, so a row can sum to less than 1.
    """
    logits = tf.concat([outputs["logits"], outputs["fused"][..., None, :]], axis=-2)
    return tf.nn.softmax(logits)[..., 1:]


def classify_boxes(run: Run[Options], pixels: Tensor, boxes: Tensor) -> Tensor:
    """Returns `compute_probabilities` for `(num_boxes, 4)` boxes in the image's pixels."""
    inputs = compute_model_inputs(run.options, pixels, boxes)
    return compute_probabilities(call_unbatched(run.model, inputs))


class RegionClassifier:
    """The functions of this module for NumPy arrays. Each is traced once, on first use."""

    def __init__(self, run: Run[Options]) -> None:
        self.compute_region_features, self.classify_boxes = (
            trace_function(functools.partial(function, run), PIXELS, BOXES)
            for function in (compute_region_features, classify_boxes)
        )
        self.call_head = trace_model(run.head)
