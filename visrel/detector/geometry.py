"""Anchors, box deltas and non-maximum suppression (NMS), in TensorFlow.

Boxes are `[x1, y1, x2, y2]` with inclusive coordinates, so the width is `x2 - x1 + 1`.
"""

import math

import numpy as np
import tensorflow as tf

from visrel.detector.config import RegionOptions
from visrel.layers.core import Tensor

CLASS_NMS_IOU = 0.3

_MAX_LOG_SCALE = math.log(1000 / 16)


def generate_anchors(options: RegionOptions, feature_map_size: int) -> np.ndarray:
    """Returns `(num_anchors, 4)` boxes, ordered by row, column, aspect ratio and size."""
    sizes, sqrt_ratios = np.meshgrid(options.anchor_sizes, np.sqrt(options.anchor_ratios))
    relative_extents = np.stack([sizes / sqrt_ratios, sizes * sqrt_ratios], -1).reshape(-1, 2)
    extents = options.image_size * relative_extents
    coordinates = (np.arange(feature_map_size) + 0.5) * options.feature_layer.stride
    centers = np.stack(np.meshgrid(coordinates, coordinates), axis=-1)[:, :, None]
    corners = np.concatenate([centers - extents / 2, centers + extents / 2], axis=-1)
    return corners.reshape(-1, 4).astype(np.float32)


def compute_pairwise_iou(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Returns the `(..., n, m)` IoU of `(..., n, 4)` and `(..., m, 4)` boxes."""
    ax1, ay1, ax2, ay2 = tf.unstack(boxes_a[..., :, None, :], 4, axis=-1)
    bx1, by1, bx2, by2 = tf.unstack(boxes_b[..., None, :, :], 4, axis=-1)
    intersection_width = tf.nn.relu(tf.minimum(ax2, bx2) - tf.maximum(ax1, bx1) + 1)
    intersection_height = tf.nn.relu(tf.minimum(ay2, by2) - tf.maximum(ay1, by1) + 1)
    intersection = intersection_width * intersection_height
    area_sum = (ax2 - ax1 + 1) * (ay2 - ay1 + 1) + (bx2 - bx1 + 1) * (by2 - by1 + 1)
    return intersection / (area_sum - intersection)


def _compute_centers_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2] + 1


def encode_box_deltas(boxes: Tensor, reference_boxes: Tensor) -> Tensor:
    """Returns the `(..., 4)` center offsets and log scales from `reference_boxes` to `boxes`."""
    centers, sizes = _compute_centers_and_sizes(boxes)
    reference_centers, reference_sizes = _compute_centers_and_sizes(reference_boxes)
    offsets = (centers - reference_centers) / reference_sizes
    return tf.concat([offsets, tf.math.log(sizes / reference_sizes)], axis=-1)


def decode_box_deltas(reference_boxes: Tensor, deltas: Tensor, image_size: Tensor) -> Tensor:
    """Applies `deltas` to `reference_boxes` and clips to `image_size` (width, height)."""
    reference_centers, reference_sizes = _compute_centers_and_sizes(reference_boxes)
    centers = reference_centers + deltas[..., :2] * reference_sizes
    sizes = reference_sizes * tf.exp(tf.minimum(deltas[..., 2:], _MAX_LOG_SCALE))
    half_sizes = tf.nn.relu(sizes - 1) / 2
    corners = centers - half_sizes, centers + half_sizes
    return tf.concat([tf.minimum(tf.nn.relu(corner), image_size) for corner in corners], axis=-1)


def apply_nms(
    boxes: Tensor,
    scores: Tensor,
    max_boxes: int | Tensor,
    iou_threshold: float,
    score_threshold: float = -math.inf,
) -> Tensor:
    """Returns the indices of the boxes that greedy NMS keeps, in descending order of score."""
    exclusive_boxes = boxes + [0, 0, 1, 1]  # noqa: RUF005
    return tf.image.non_max_suppression(
        exclusive_boxes, scores, max_boxes, iou_threshold, score_threshold
    )


def apply_per_class_nms(
    boxes: Tensor, probabilities: Tensor, score_threshold: float = 0.0
) -> Tensor:
    """Returns `probabilities` with zeros for the boxes that NMS suppresses within their class.

    Args:
        boxes: `(num_boxes, num_classes, 4)`.
        probabilities: `(num_boxes, num_classes)`.
    """
    box_count = tf.shape(probabilities)[0]

    def apply_class_nms(class_inputs: tuple[Tensor, Tensor]) -> Tensor:
        class_boxes, scores = class_inputs
        keep_indices = apply_nms(class_boxes, scores, box_count, CLASS_NMS_IOU, score_threshold)
        keep_scores = tf.gather(scores, keep_indices)
        return tf.math.unsorted_segment_sum(keep_scores, keep_indices, box_count)

    inputs = tf.transpose(boxes, (1, 0, 2)), tf.transpose(probabilities)
    class_scores = tf.map_fn(apply_class_nms, inputs, fn_output_signature=tf.TensorSpec((None,)))
    return tf.ensure_shape(tf.transpose(class_scores), probabilities.shape)


def generate_proposals(
    anchors: np.ndarray, objectness: Tensor, deltas: Tensor, image_size: Tensor, max_proposals: int
) -> Tensor:
    """Returns one image's `(num_proposals, 4)` boxes from each anchor's logit and deltas."""
    scores, indices = tf.math.top_k(objectness, min(6 * max_proposals, anchors.shape[0]))
    boxes = decode_box_deltas(tf.gather(anchors, indices), tf.gather(deltas, indices), image_size)
    has_area = tf.reduce_all(boxes[:, 2:] - boxes[:, :2] >= 1, axis=1)
    boxes, scores = tf.boolean_mask(boxes, has_area), tf.boolean_mask(scores, has_area)
    return tf.gather(boxes, apply_nms(boxes, scores, max_proposals, 0.7))
