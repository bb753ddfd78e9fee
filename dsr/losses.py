"""Losses on scores of shape `(batch_size, num_pairs, num_predicates)`.

Targets have shape `(batch_size, num_pairs, 2, num_predicates)`. Index 0 of axis 2 is 1 for
annotated entries, and -1 for a predicate that the image's data set does not use, which the sigmoid
loss ignores. Index 1 is the prior's term in the margin. Each loss returns
`(batch_size, num_pairs)` values, which are averaged over the valid pairs.
"""

import keras
import tensorflow as tf

from visrel.layers.core import Tensor

_UNREACHABLE_THRESHOLD = 1e30


@keras.saving.register_keras_serializable(package="dsr")
def compute_ranking_loss(targets: Tensor, scores: Tensor) -> Tensor:
    """The structural ranking loss: each annotated entry must exceed all others by a margin.

    Comparing all entries with each other takes (num_pairs * num_predicates)² operations. But each
    annotated entry defines a threshold, and an unannotated entry's hinge losses sum to
    `count * score - sum(thresholds)` over the thresholds that it exceeds. Sorting the few
    thresholds is therefore sufficient.
    """
    annotated_mask, margins = tf.unstack(targets, axis=2)
    batch_size, pair_count, predicate_count = tf.unstack(tf.shape(scores))
    entries = tf.reshape(scores - margins, (batch_size, pair_count * predicate_count))
    is_annotated = tf.reshape(annotated_mask, tf.shape(entries)) > 0
    max_annotated = tf.reduce_max(tf.math.count_nonzero(is_annotated, axis=1, dtype=tf.int32))
    negated_thresholds = tf.where(is_annotated, 1 - entries, -_UNREACHABLE_THRESHOLD)
    thresholds = -tf.math.top_k(negated_thresholds, tf.maximum(max_annotated, 1)).values
    exceeded_counts = tf.searchsorted(thresholds, entries)
    prefix_sums = tf.pad(tf.cumsum(thresholds, axis=1), [(0, 0), (1, 0)])
    exceeded_sums = tf.gather(prefix_sums, exceeded_counts, batch_dims=1)
    hinge_losses = tf.cast(exceeded_counts, tf.float32) * entries - exceeded_sums
    return tf.reduce_mean(tf.reshape(hinge_losses, tf.shape(scores)) * (1 - annotated_mask), axis=2)


@keras.saving.register_keras_serializable(package="dsr")
def compute_sigmoid_loss(targets: Tensor, scores: Tensor) -> Tensor:
    """Binary cross-entropy per predicate, which makes scores comparable across images."""
    labels = targets[:, :, 0]
    losses = tf.nn.sigmoid_cross_entropy_with_logits(labels, scores)
    return tf.reduce_sum(tf.where(labels >= 0, losses, 0.0), axis=2)


LOSSES = {"ranking": compute_ranking_loss, "sigmoid": compute_sigmoid_loss}
