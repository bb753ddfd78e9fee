"""Faster R-CNN inference on one image, in operations that can be traced as a TensorFlow graph."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from data.detections import Detections
from visrel.detector.geometry import (
    CLASS_NMS_IOU,
    apply_per_class_nms,
    decode_box_deltas,
    generate_anchors,
    generate_proposals,
)
from visrel.detector.preprocessing import (
    compute_input_scale,
    get_feature_map_spec,
    trace_feature_map,
)
from visrel.inference.predictor import Detector
from visrel.inference.tracing import SIZE, call_unbatched, trace_function
from visrel.layers.core import Tensor
from visrel.model_definition import Run
from visrel.results import InputImage

MIN_SCORE = 0.01
MAX_DETECTIONS = 64


class RawDetections(NamedTuple):
    """An image's detections in descending order of score, in the pixels of the square input.

    Attributes:
        class_boxes: `(num_boxes, 1 + num_classes, 4)`: the proposal, then its regressed box for
            each class.
        logits: `(num_boxes, 1 + num_classes)`, background first.
        labels, scores: `(num_boxes,)` predicted classes, 1-based, and their probabilities.
    """

    class_boxes: Tensor
    logits: Tensor
    labels: Tensor
    scores: Tensor

    @property
    def boxes(self) -> Tensor:
        return tf.gather(self.class_boxes, self.labels, batch_dims=1)


def detect_objects(run: Run[Any], features: Tensor, resized_size: Tensor) -> RawDetections:
    """Detects objects in one `(map_size, map_size, channels)` feature map.

    `resized_size` is the width and height of the resized image, without its padding.
    """
    anchors = generate_anchors(run.options, features.shape[0])
    rpn_outputs = call_unbatched(run.get_submodel("proposer"), {"features": features})
    objectness, anchor_deltas = rpn_outputs["objectness"], rpn_outputs["anchor_offsets"]
    proposals = generate_proposals(
        anchors, objectness, anchor_deltas, resized_size, run.options.proposals
    )
    classifier_outputs = call_unbatched(
        run.get_submodel("classifier"), {"features": features, "boxes": proposals}
    )
    logits = classifier_outputs["detector_logits"]
    class_deltas = classifier_outputs["class_offsets"][:, 1:]
    boxes = decode_box_deltas(proposals[:, None], class_deltas, resized_size)
    probabilities = tf.nn.softmax(logits)[:, 1:]
    probabilities *= tf.cast(tf.reduce_all(boxes[..., 2:] > boxes[..., :2], axis=2), tf.float32)
    class_scores = apply_per_class_nms(boxes, probabilities, MIN_SCORE)
    scores = tf.reduce_max(class_scores, axis=1)
    box_count = tf.minimum(tf.math.count_nonzero(scores, dtype=tf.int32), MAX_DETECTIONS)
    indices = tf.math.top_k(scores, box_count).indices
    labels = tf.argmax(class_scores, axis=1, output_type=tf.int32) + 1
    fields = tf.concat([proposals[:, None], boxes], axis=1), logits, labels, scores
    return RawDetections(*(tf.gather(field, indices) for field in fields))


def detect_in_image_coordinates(
    run: Run[Any], features: Tensor, image_size: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns boxes in the pixels of the original `image_size`, 0-based labels, and scores."""
    scale = compute_input_scale(run.options, image_size)
    detections = detect_objects(run, features, image_size * scale)
    return detections.boxes / scale, detections.labels - 1, detections.scores


def describe_detector(threshold: float = MIN_SCORE) -> str:
    return f"Faster R-CNN, scores from {threshold}, per-class NMS at IoU {CLASS_NMS_IOU}"


class FasterRcnn(Detector):
    """A trained `visrel.detector` run. It drops the detections that score below `threshold`."""

    def __init__(self, run: Run[Any], threshold: float | None = None) -> None:
        self.class_names = run.vocabulary.objects
        self._threshold = MIN_SCORE if threshold is None else threshold
        self.description = describe_detector(self._threshold)
        self._compute_feature_map = run.get_or_create_resource(trace_feature_map)
        self.detect_in_features = run.get_or_create_resource(_trace_detection)

    def detect(self, image: InputImage) -> Detections:
        features = self._compute_feature_map(np.asarray(image.content))
        boxes, labels, scores = self.detect_in_features(features, image.content.size)
        names = [self.class_names[label] for label in labels]
        return Detections(boxes, names, scores).select(scores >= self._threshold)


def _trace_detection(run: Run[Any]) -> Callable[..., tuple[np.ndarray, np.ndarray, np.ndarray]]:
    detect = functools.partial(detect_in_image_coordinates, run)
    return trace_function(detect, get_feature_map_spec(run), SIZE)
