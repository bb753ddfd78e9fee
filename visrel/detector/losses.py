"""Matches anchors and proposals to the ground truth, samples them, and computes the two losses.

The ground truth is `(batch_size, num_boxes, 4)` boxes with `(batch_size, num_boxes)` 1-based
labels; -1 is padding. The input `noise` determines all sampling, so that a step is reproducible on
any device and after resuming.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from visrel.detector.geometry import compute_pairwise_iou, encode_box_deltas, generate_proposals
from visrel.layers.core import Tensor, compute_cross_entropy

_ANCHORS_PER_IMAGE = 256


def _compute_ground_truth_ious(candidates: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
    """Returns `(batch_size, num_candidates, num_boxes)` IoUs, which are 0 for padding boxes."""
    return tf.where(labels[:, None] > 0, compute_pairwise_iou(candidates, boxes), 0.0)


def _sample_candidates(
    is_positive: Tensor,
    is_negative: Tensor,
    noise: Tensor,
    sample_count: int,
    positive_fraction: float,
) -> tuple[Tensor, Tensor]:
    """Samples candidates, of which at most `positive_fraction` are positive.

    Returns:
        `(batch_size, sample_count)` indices, and a mask of that shape that is false for padding.
    """
    noise = noise[:, : tf.shape(is_positive)[1]]
    positive_noise = tf.where(is_positive, noise, -1.0)
    max_positives = max(int(sample_count * positive_fraction), 1)
    noise_threshold = tf.math.top_k(positive_noise, max_positives).values[:, -1:]
    is_sampled_positive = is_positive & (positive_noise >= noise_threshold)
    priorities = tf.where(is_sampled_positive, 2 + noise, tf.where(is_negative, noise, -1.0))
    top_priorities, indices = tf.math.top_k(priorities, sample_count)
    return indices, top_priorities >= 0


def _compute_stage_loss(
    classification_losses: Tensor, delta_errors: Tensor, is_positive: Tensor, is_valid: Tensor
) -> Tensor:
    """Returns the `(batch_size, 1)` mean loss of valid samples, with smooth L1 for positives."""
    absolute_errors = tf.abs(delta_errors)
    smooth_l1 = tf.where(
        absolute_errors < 1 / 9, 4.5 * absolute_errors**2, absolute_errors - 1 / 18
    )
    regression_losses = tf.where(is_positive, tf.reduce_sum(smooth_l1, axis=2), 0.0)
    losses = tf.where(is_valid, classification_losses + regression_losses, 0.0)
    valid_count = tf.math.count_nonzero(is_valid, axis=1, keepdims=True, dtype=tf.float32)
    return tf.reduce_sum(losses, axis=1, keepdims=True) / tf.maximum(valid_count, 1)


def _gather_per_image(values: Tensor, indices: Tensor) -> Tensor:
    return tf.gather(values, indices, batch_dims=1)


@keras.saving.register_keras_serializable(package="visrel")
def weight_output_loss(targets: Tensor, losses: Tensor) -> Tensor:
    """The compiled loss of an output that is already a loss. `targets` is 0 for padding."""
    return targets * losses


class _AnchorLayer(keras.layers.Layer):
    """A layer that saves its `(num_anchors, 4)` anchors in its config."""

    def __init__(self, anchors: ArrayLike, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.anchors = np.asarray(anchors, np.float32)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"anchors": self.anchors.tolist()}


@keras.saving.register_keras_serializable(package="visrel")
class ProposalLoss(_AnchorLayer):
    """The `(batch_size, 1)` loss of the region proposal network.

    An anchor is positive if it has an IoU of at least 0.7 with a ground-truth box, or is that box's
    best match. Other anchors are negative if all their IoUs are below 0.3.
    """

    def call(
        self, objectness: Tensor, deltas: Tensor, boxes: Tensor, labels: Tensor, noise: Tensor
    ) -> Tensor:
        ious = _compute_ground_truth_ious(tf.constant(self.anchors)[None], boxes, labels)
        max_ious = tf.reduce_max(ious, axis=2)
        is_best_match = (ious > 0) & (ious == tf.reduce_max(ious, axis=1, keepdims=True))
        is_positive = (max_ious >= 0.7) | tf.reduce_any(is_best_match, axis=2)
        is_negative = ~is_positive & (max_ious < 0.3)
        sample_count = min(_ANCHORS_PER_IMAGE, len(self.anchors))
        indices, is_valid = _sample_candidates(is_positive, is_negative, noise, sample_count, 0.5)
        box_indices = tf.argmax(_gather_per_image(ious, indices), axis=2)
        matched_boxes = _gather_per_image(boxes, box_indices)
        target_deltas = encode_box_deltas(matched_boxes, tf.gather(self.anchors, indices))
        delta_errors = _gather_per_image(deltas, indices) - target_deltas
        is_positive = _gather_per_image(is_positive, indices)
        classification_losses = tf.nn.sigmoid_cross_entropy_with_logits(
            tf.cast(is_positive, tf.float32), _gather_per_image(objectness, indices)
        )
        return _compute_stage_loss(classification_losses, delta_errors, is_positive, is_valid)


@keras.saving.register_keras_serializable(package="visrel")
class RegionSampler(_AnchorLayer):
    """Samples the classifier's training regions from the proposals and the ground-truth boxes.

    Returns:
        regions: `(batch_size, sample_count, 4)`.
        matched_boxes: the ground-truth box with the highest IoU for each region, in that shape.
        labels: `(batch_size, sample_count)`; 0 is the background, and -1 is padding.
    """

    def __init__(
        self, anchors: ArrayLike, max_proposals: int, sample_count: int, **kwargs: Any
    ) -> None:
        super().__init__(anchors, **kwargs)
        self.max_proposals = max_proposals
        self.sample_count = min(sample_count, max_proposals)

    def get_config(self) -> dict[str, Any]:
        counts = {"max_proposals": self.max_proposals, "sample_count": self.sample_count}
        return super().get_config() | counts

    def call(
        self,
        objectness: Tensor,
        deltas: Tensor,
        image_sizes: Tensor,
        boxes: Tensor,
        labels: Tensor,
        noise: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        inputs = tf.stop_gradient(objectness), tf.stop_gradient(deltas), image_sizes
        proposals = tf.map_fn(
            self._generate_padded_proposals, inputs, fn_output_signature=tf.TensorSpec((None, 4))
        )
        regions = tf.concat([tf.stop_gradient(proposals), boxes], axis=1)
        ious = _compute_ground_truth_ious(regions, boxes, labels)
        is_positive = tf.reduce_max(ious, axis=2) >= 0.5
        is_negative = ~is_positive & (regions[..., 2] > regions[..., 0])
        indices, is_valid = _sample_candidates(
            is_positive, is_negative, noise, self.sample_count, 0.25
        )
        box_indices = tf.argmax(_gather_per_image(ious, indices), axis=2)
        matched_labels = tf.where(
            _gather_per_image(is_positive, indices), _gather_per_image(labels, box_indices), 0
        )
        return (
            _gather_per_image(regions, indices),
            _gather_per_image(boxes, box_indices),
            tf.where(is_valid, matched_labels, -1),
        )

    def compute_output_spec(self, *_: Tensor) -> tuple[keras.KerasTensor, ...]:
        boxes = [keras.KerasTensor((None, None, 4)) for _ in range(2)]
        return *boxes, keras.KerasTensor((None, None), "int32")

    def _generate_padded_proposals(self, image_inputs: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        proposals = generate_proposals(self.anchors, *image_inputs, self.max_proposals)
        return tf.pad(proposals, [(0, self.max_proposals - tf.shape(proposals)[0]), (0, 0)])


@keras.saving.register_keras_serializable(package="visrel")
class RegionLoss(keras.layers.Layer):
    """The `(batch_size, 1)` loss of the classifier, with the targets from `RegionSampler`."""

    def call(
        self, logits: Tensor, deltas: Tensor, regions: Tensor, matched_boxes: Tensor, labels: Tensor
    ) -> Tensor:
        one_hot_labels = tf.one_hot(labels, logits.shape[-1])
        label_deltas = tf.reduce_sum(deltas * one_hot_labels[..., None], axis=2)
        delta_errors = label_deltas - encode_box_deltas(matched_boxes, regions)
        classification_losses = compute_cross_entropy(labels, logits)
        return _compute_stage_loss(classification_losses, delta_errors, labels > 0, labels >= 0)
