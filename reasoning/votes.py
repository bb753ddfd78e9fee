"""Regions vote on each other's classes, from class co-occurrence counts per spatial relation.

This is not in the paper. It has no trainable weights, so it helps when there are few images but
many annotations.
"""

import itertools
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from data.boxes import list_ordered_pairs
from data.errors import InputError
from data.scene import Scene
from reasoning.regions import compute_neighbor_mask, compute_relative_offsets
from visrel.knowledge.priors import MAX_TABLE_CELLS
from visrel.layers.core import Tensor

RELATION_COUNT = 6
_SCENES_PER_CHUNK = 16


def classify_spatial_relations(receivers: Tensor, voters: Tensor) -> Tensor:
    """Returns `2 * direction + is_disjoint`, from 0 to 5, for `(..., 4)` boxes.

    `direction` is 0 if the voter is beside the receiver, 1 if it is above, and 2 if it is below.
    """
    _, dy, is_horizontal = compute_relative_offsets(receivers, voters)
    direction = tf.where(is_horizontal, 0, tf.where(dy < 0, 1, 2))
    has_gap = (voters[..., :2] >= receivers[..., 2:]) | (receivers[..., :2] >= voters[..., 2:])
    return 2 * direction + tf.cast(tf.reduce_any(has_gap, axis=-1), tf.int32)


def compute_lifts(scenes: Iterable[Scene], class_count: int) -> np.ndarray:
    """Returns smoothed ratios of observed counts to the counts expected under independence.

    The axes are spatial relation, receiver class and voter class.
    """
    if RELATION_COUNT * class_count**2 > MAX_TABLE_CELLS:
        raise InputError(f"{class_count:,} classes are too many for --votes.")
    counts = np.zeros((RELATION_COUNT, class_count, class_count))
    for chunk in itertools.batched(scenes, _SCENES_PER_CHUNK, strict=False):
        scene_pairs = [(scene, list_ordered_pairs(len(scene.boxes))) for scene in chunk]
        boxes = np.concatenate([scene.boxes[pairs] for scene, pairs in scene_pairs])
        labels = np.concatenate([scene.labels[pairs] for scene, pairs in scene_pairs])
        relations = classify_spatial_relations(boxes[:, 0], boxes[:, 1]).numpy()
        np.add.at(counts, (relations, *labels.T), 1)
    receiver_frequencies = counts.sum(axis=(0, 2)) / max(counts.sum(), 1)
    expected_counts = receiver_frequencies[:, None] * counts.sum(axis=1, keepdims=True)
    return ((counts + 1) / (expected_counts + 1)).astype(np.float32)


def compute_votes(lifts: Tensor, boxes: Tensor, valid_mask: Tensor, logits: Tensor) -> Tensor:
    """Returns the term to add to each region's logits, from the other regions' predictions.

    Args:
        boxes, valid_mask: `(batch_size, num_boxes, 4)`, and `(batch_size, num_boxes)` booleans.
        logits: `(batch_size, num_boxes, 1 + num_classes)`, like the result, whose background is 0.
    """
    batch_size, box_count = tf.unstack(tf.shape(valid_mask))
    class_count = lifts.shape[1]
    probabilities = tf.reshape(tf.nn.softmax(logits[..., 1:]), (-1, class_count))
    messages = tf.math.log(
        tf.matmul(probabilities, tf.reshape(lifts, (-1, class_count)), transpose_b=True)
    )
    voter_weights = tf.cast(compute_neighbor_mask(valid_mask), tf.float32)
    # Votes are correlated, so their sum is scaled to grow as the square root of their number.
    voter_weights /= tf.sqrt(tf.maximum(tf.reduce_sum(voter_weights, axis=2, keepdims=True), 1))
    relations = classify_spatial_relations(boxes[:, :, None], boxes[:, None])
    adjacency = tf.one_hot(relations, RELATION_COUNT) * voter_weights[..., None]
    votes = tf.matmul(
        tf.reshape(adjacency, (batch_size, box_count, box_count * RELATION_COUNT)),
        tf.reshape(messages, (batch_size, box_count * RELATION_COUNT, class_count)),
    )
    return tf.pad(votes, [(0, 0), (0, 0), (1, 0)])
