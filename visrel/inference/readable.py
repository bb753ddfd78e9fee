"""Selects the objects and edges of a graph that a person reads.

Recall rewards listing every likely annotation, including synonyms, both directions of a pair, and
positions that hold for almost any two boxes. A readable graph states each fact once, with the most
specific predicate, and only if it is probably true.

The selection consists of TensorFlow operations, so that `predict` and the exports share it.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from data.vocabulary import LabelMap
from visrel.layers.core import Tensor

MIN_EDGE_SCORE = 0.75
MIN_ISOLATED_OBJECT_SCORE = 0.3
FINETUNED_MIN_EDGE_SCORE = 0.05
MIN_EDGE_SCORE_KEY = "min_edge_score"
"""The key in the priors of a fine-tuned run. Its value is the threshold for uncalibrated scores."""

_MIN_OBJECT_SCORE = 0.1
_DUPLICATE_IOU = 0.7
_DUPLICATE_COVERAGE = 0.8

# Each entry has a vague predicate, its specific forms, and the fraction of its score that one of
# those needs to replace it. Annotators usually write the vague one where both apply.
_REFINEMENTS = (
    ("on", ("ride", "skate on"), 0.2),
    ("on", ("sit on", "stand on", "lying on"), 0.6),
    ("has", ("wear", "hold", "carry", "ride", "use"), 0.2),
    ("hold", ("wear", "eat", "talk on"), 0.4),
)
# These assert a posture or a motion for which boxes are little evidence.
_GENERALIZATIONS = {"sit at": "at", "stand in": "in", "walk on": "on"}
_POSITIONAL_PREDICATES = (
    *("next to", "near", "beside", "by", "adjacent to", "on the left of", "on the right of"),
    *("above", "over", "below", "under", "beneath", "behind", "in the front of", "across"),
    *("taller than", "outside of", "with", "stand next to", "stand behind", "stand under"),
    *("sit next to", "sit behind", "sit under", "walk next to", "walk beside", "sleep next to"),
    *("park next", "park behind"),
)
# Positions hold for almost any two boxes. They must score much higher than another predicate to be
# chosen, and are listed only while a graph has few edges.
_POSITIONAL_WEIGHT = 0.2
_MAX_EDGES_WITH_POSITIONS = 3
_POSSESSIVE_PREDICATES = ("wear", "has", "hold", "carry")
_MAX_EQUAL_TRIPLETS = 3
_MIN_PREDICATE_PROBABILITY, _MIN_POSITION_PROBABILITY = 0.15, 0.05
# A logistic regression on the log score; docs/pretrained.md describes its data.
_CALIBRATION_SLOPE, _CALIBRATION_INTERCEPT = 1.3, 5.0


def _list_indices(mask: Tensor) -> Tensor:
    return tf.reshape(tf.where(mask), (-1,))


class Objects(NamedTuple):
    """`(num_boxes, 4)` boxes, with `(num_boxes,)` int32 class ids and scores."""

    boxes: Tensor
    labels: Tensor
    scores: Tensor

    def select(self, keep_mask: Tensor) -> Objects:
        indices = _list_indices(keep_mask)
        return Objects(*(tf.gather(field, indices) for field in self))


def _accept_greedily(
    available_mask: Tensor, exclude_rows: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Accepts the first available row until there is none, and returns the accepted rows' mask.

    Args:
        available_mask: `(num_rows,)` booleans.
        exclude_rows: maps the index of the newly accepted row, and the mask of all accepted rows,
            to a mask of the rows that become unavailable.
    """
    rows = tf.range(tf.size(available_mask))

    def accept_row(available_mask: Tensor, accepted_mask: Tensor) -> tuple[Tensor, Tensor]:
        row = tf.argmax(tf.cast(available_mask, tf.int32), output_type=tf.int32)
        accepted_mask |= rows == row
        return available_mask & ~(accepted_mask | exclude_rows(row, accepted_mask)), accepted_mask

    return tf.while_loop(
        lambda available_mask, _: tf.reduce_any(available_mask),
        accept_row,
        (available_mask, rows < 0),
        shape_invariants=(tf.TensorShape([None]),) * 2,
    )[1]


def compute_distinct_mask(objects: Objects) -> Tensor:
    """Marks the best box of each object. `objects` must be in descending order of score."""
    boxes, labels, scores = objects
    # The edges are inclusive, as in `data.boxes`.
    starts, ends = tf.split(boxes + [0, 0, 1, 1], 2, axis=1)  # noqa: RUF005
    areas = tf.reduce_prod(ends - starts, axis=1)
    extents = tf.minimum(tf.expand_dims(ends, 1), ends) - tf.maximum(
        tf.expand_dims(starts, 1), starts
    )
    intersections, row_areas = tf.reduce_prod(tf.nn.relu(extents), axis=2), tf.expand_dims(areas, 1)
    is_covered = intersections / tf.minimum(row_areas, areas) > _DUPLICATE_COVERAGE
    is_duplicate = (intersections / (row_areas + areas - intersections) > _DUPLICATE_IOU) | (
        is_covered & (tf.expand_dims(labels, 1) == labels)
    )
    return _accept_greedily(
        scores >= _MIN_OBJECT_SCORE, lambda row, _: tf.gather(is_duplicate, row)
    )


def _create_predicate_mask(predicates: LabelMap, names: Sequence[str]) -> np.ndarray:
    return np.isin(np.arange(len(predicates)), predicates.find_ids(names))


def _refine_predicates(
    best_ids: Tensor, best_scores: Tensor, scores: Tensor, predicates: LabelMap
) -> Tensor:
    """Replaces each pair's predicate with the most specific form that the scores support."""
    predicate_ids = best_ids
    for vague_name, specific_names, min_ratio in _REFINEMENTS:
        vague_id, specific_ids = predicates.find_id(vague_name), predicates.find_ids(specific_names)
        specific_ids = specific_ids[specific_ids >= 0]
        if vague_id is not None and len(specific_ids):
            specific_scores = tf.gather(scores, specific_ids, axis=1)
            is_supported = tf.reduce_max(specific_scores, axis=1) >= min_ratio * best_scores
            replacements = tf.gather(specific_ids, tf.argmax(specific_scores, axis=1))
            is_replaced = (predicate_ids == vague_id) & is_supported
            predicate_ids = tf.where(is_replaced, replacements, predicate_ids)
    general_ids = np.arange(len(predicates), dtype=np.int32)
    for specific_id, vague_id in map(predicates.find_ids, _GENERALIZATIONS.items()):
        if min(specific_id, vague_id) >= 0:
            general_ids[specific_id] = vague_id
    return tf.gather(general_ids, predicate_ids)


def _calibrate_scores(scores: Tensor) -> Tensor:
    """Converts the chance that an annotator writes a triplet to the chance that it is true."""
    odds = math.exp(_CALIBRATION_INTERCEPT) * scores**_CALIBRATION_SLOPE
    return odds / (1 + odds)


def _compute_consistent_mask(relations: Tensor, labels: Tensor, predicates: LabelMap) -> Tensor:
    """Accepts each of the `(n, 3)` relations in order, unless it repeats or contradicts one."""
    subjects, predicate_ids, targets = tf.unstack(relations, axis=1)
    subject_labels, target_labels = tf.gather(labels, subjects), tf.gather(labels, targets)
    is_possessive, is_worn, is_supported, is_positional = (
        tf.gather(_create_predicate_mask(predicates, names), predicate_ids)
        for names in (_POSSESSIVE_PREDICATES, ["wear"], ["on"], _POSITIONAL_PREDICATES)
    )
    # An object has one owner or one support: a shirt is not also on a second person's bed.
    attached_objects = tf.where(is_possessive, targets, tf.where(is_supported, subjects, -1))

    def exclude_rows(row: Tensor, accepted_mask: Tensor) -> Tensor:
        def is_equal(values: Tensor) -> Tensor:
            return values == tf.gather(values, row)

        def count_accepted(mask: Tensor) -> Tensor:
            return tf.reduce_sum(tf.cast(mask & accepted_mask, tf.int32))

        has_same_subject, has_same_target_name = is_equal(subjects), is_equal(target_labels)
        shares_subject = has_same_subject | (subjects == tf.gather(targets, row))
        shares_target = is_equal(targets) | (targets == tf.gather(subjects, row))
        has_same_predicate = is_equal(predicate_ids) & has_same_target_name
        is_same_triplet = has_same_predicate & is_equal(subject_labels)
        shares_position = tf.gather(is_positional, row) & (shares_subject | shares_target)
        is_dense = count_accepted(accepted_mask) >= _MAX_EDGES_WITH_POSITIONS
        return (
            (shares_subject & shares_target)
            | (is_same_triplet & (count_accepted(is_same_triplet) >= _MAX_EQUAL_TRIPLETS))
            | (is_equal(attached_objects) & (attached_objects >= 0))
            | (is_worn & has_same_predicate & has_same_subject)
            | (is_positional & (shares_position | is_dense))
        )

    return _accept_greedily(subjects >= 0, exclude_rows)


def select_relations(
    objects: Objects, pairs: Tensor, scores: Tensor, predicates: LabelMap, min_score: Tensor
) -> tuple[Tensor, Tensor]:
    """Selects the edges whose calibrated score is at least `min_score`.

    Args:
        pairs: `(num_pairs, 2)` subject and object indices.
        scores: `(num_pairs, num_predicates)` products of both boxes' scores and the predicate's
            probability.

    Returns:
        `(num_relations, 3)` relations and their calibrated scores, in descending order.
    """
    positional_mask = _create_predicate_mask(predicates, _POSITIONAL_PREDICATES)
    weights = np.where(positional_mask, _POSITIONAL_WEIGHT, 1).astype(np.float32)
    best_ids = tf.argmax(scores * weights, axis=1, output_type=tf.int32)
    best_scores = tf.gather(scores, best_ids, batch_dims=1)
    predicate_ids = _refine_predicates(best_ids, best_scores, scores, predicates)
    subjects, targets = tf.unstack(pairs, axis=1)
    relations = tf.stack([subjects, predicate_ids, targets], axis=1)
    edge_scores = _calibrate_scores(best_scores)
    is_positional = tf.gather(positional_mask, predicate_ids)
    min_probability = tf.where(is_positional, _MIN_POSITION_PROBABILITY, _MIN_PREDICATE_PROBABILITY)
    pair_scores = tf.reduce_prod(tf.gather(objects.scores, pairs), axis=1)
    is_candidate = (best_scores >= min_probability * pair_scores) & (edge_scores >= min_score)

    def sort_rows(rows: Tensor, keys: Tensor) -> Tensor:
        """The order is descending, and stable."""
        return tf.gather(rows, tf.math.top_k(tf.gather(keys, rows), tf.size(rows)).indices)

    rows = sort_rows(_list_indices(is_candidate), best_scores)
    rows = sort_rows(rows, tf.cast(~is_positional, tf.float32))
    is_consistent = _compute_consistent_mask(tf.gather(relations, rows), objects.labels, predicates)
    rows = sort_rows(tf.gather(rows, _list_indices(is_consistent)), best_scores)
    return tf.gather(relations, rows), tf.gather(edge_scores, rows)


def drop_isolated_objects(scores: Tensor, relations: Tensor) -> tuple[Tensor, Tensor]:
    """Marks the objects that are confident or have an edge, and renumbers the relations for them.

    `scores` is `(num_boxes,)`, and `relations` is `(num_relations, 3)`.
    """
    subjects, predicate_ids, targets = tf.unstack(relations, axis=1)
    endpoints = tf.concat([subjects, targets], axis=0)
    is_linked = tf.reduce_any(tf.expand_dims(tf.range(tf.size(scores)), 1) == endpoints, axis=1)
    keep_mask = is_linked | (scores >= MIN_ISOLATED_OBJECT_SCORE)
    indices = tf.cumsum(tf.cast(keep_mask, tf.int32), exclusive=True)
    columns = tf.gather(indices, subjects), predicate_ids, tf.gather(indices, targets)
    return keep_mask, tf.stack(columns, axis=1)
