"""Selects the relationships that a scene graph lists from the scores of all pairs."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from data.detections import Detections
from data.vocabulary import LabelMap
from visrel.inference import readable
from visrel.inference.options import SelectionOptions
from visrel.inference.readable import Objects
from visrel.inference.scene_graphs import SceneGraph
from visrel.inference.tracing import BOXES, LABELS, PAIRS, SCORES, trace_function
from visrel.layers.core import Tensor
from visrel.model_definition import Run
from visrel.results import InputImage

type PairScoring = Callable[[Objects], tuple[Tensor, Tensor]]
"""Returns the `(num_pairs, 2)` pairs of objects, and their `(num_pairs, num_predicates)` scores."""

_OBJECT_SPECS = Objects(BOXES, LABELS, SCORES)


def select_ranked_relations(
    pairs: Tensor, scores: Tensor, k: int, top: Tensor, min_score: Tensor
) -> tuple[Tensor, Tensor]:
    """Like `visrel.metrics.ranking.select_top_relations`, with a minimum score."""
    k = min(k, scores.shape[1])
    candidate_scores, predicate_ids = (tf.reshape(part, (-1,)) for part in tf.math.top_k(scores, k))
    count = tf.reduce_sum(tf.cast(candidate_scores >= min_score, tf.int32))
    top_scores, indices = tf.math.top_k(candidate_scores, tf.minimum(count, top))
    subjects, targets = tf.unstack(tf.gather(pairs, indices // k), axis=1)
    return tf.stack([subjects, tf.gather(predicate_ids, indices), targets], axis=1), top_scores


def _select_better_directions(
    pairs: Tensor, scores: Tensor, box_count: Tensor
) -> tuple[Tensor, Tensor]:
    """Keeps the one of (i, j) and (j, i) that has the higher score. `pairs` must list both."""
    subjects, targets = tf.unstack(pairs, axis=1)
    best_scores = tf.reduce_max(scores, axis=1)
    table = tf.scatter_nd(pairs, best_scores, (box_count, box_count))
    reverse_scores = tf.gather_nd(tf.transpose(table), pairs)
    is_first = (best_scores == reverse_scores) & (subjects < targets)
    indices = tf.reshape(tf.where(is_first | (best_scores > reverse_scores)), (-1,))
    return tf.gather(pairs, indices), tf.gather(scores, indices)


class _Policy(NamedTuple):
    """The settings that determine which operations a selection consists of."""

    predicates: LabelMap
    k: int
    one_way: bool
    uses_rules: bool
    filters_objects: bool

    def select_graph(
        self, objects: Objects, pairs: Tensor, scores: Tensor, top: Tensor, min_score: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the mask of the listed objects, the `(n, 3)` relations, and their scores."""
        box_count = tf.size(objects.scores)
        if self.uses_rules:
            selected = readable.select_relations(objects, pairs, scores, self.predicates, min_score)
            relations, scores = (values[:top] for values in selected)
        else:
            if self.one_way:
                pairs, scores = _select_better_directions(pairs, scores, box_count)
            relations, scores = select_ranked_relations(pairs, scores, self.k, top, min_score)
        if self.filters_objects:
            return *readable.drop_isolated_objects(objects.scores, relations), scores
        return tf.fill([box_count], True), relations, scores


@functools.cache
def _trace_policy(policy: _Policy) -> Callable[..., tuple[np.ndarray, np.ndarray, np.ndarray]]:
    scores_spec = tf.TensorSpec((None, len(policy.predicates)))
    limit_specs = tf.TensorSpec((), tf.int32), tf.TensorSpec(())
    return trace_function(policy.select_graph, _OBJECT_SPECS, PAIRS, scores_spec, *limit_specs)


_compute_distinct_mask = trace_function(readable.compute_distinct_mask, _OBJECT_SPECS)


def _convert_to_objects(detections: Detections) -> Objects:
    ids = {name: index for index, name in enumerate(detections.names)}
    labels = np.array([ids[name] for name in detections.names], np.int32)
    return Objects(detections.boxes, labels, detections.scores)


def select_distinct_objects(detections: Detections) -> Detections:
    """Keeps the best box of each object. `detections` must be in descending order of score."""
    return detections.select(_compute_distinct_mask(_convert_to_objects(detections)))


def select_confident_objects(detections: Detections) -> Detections:
    return detections.select(detections.scores >= readable.MIN_ISOLATED_OBJECT_SCORE)


class SceneGraphBuilder:
    """Builds either the ranked graph that recall measures, or a readable one.

    Args:
        is_detected: whether a network found the boxes. A caller's own boxes are all kept.
    """

    def __init__(self, run: Run[Any], options: SelectionOptions, is_detected: bool) -> None:
        is_default = run.options.is_open_vocabulary and options.k == 1
        self.is_readable = is_default if options.readable is None else options.readable
        # The rules and the calibration of `readable.select_relations` describe the pretrained
        # predicates. They would rename or suppress those that a user annotated on purpose.
        is_finetuned = readable.MIN_EDGE_SCORE_KEY in run.priors
        self._policy = _Policy(
            run.vocabulary.predicates,
            k=1 if self.is_readable else options.k,
            one_way=self.is_readable or options.one_way,
            uses_rules=self.is_readable and not is_finetuned,
            filters_objects=self.is_readable and is_detected,
        )
        min_score = options.min_score
        if min_score is None:
            threshold = run.priors.get(readable.MIN_EDGE_SCORE_KEY, readable.MIN_EDGE_SCORE)
            min_score = float(threshold) if self.is_readable else -math.inf
        self._limits = min(options.top, tf.int32.max), min_score

    def select_objects(self, detections: Detections) -> Detections:
        return select_distinct_objects(detections) if self._policy.filters_objects else detections

    def build_graph(
        self, image: InputImage, objects: Detections, pairs: np.ndarray, scores: np.ndarray
    ) -> SceneGraph:
        """`scores` is `(num_pairs, num_predicates)`, for the result of `select_objects`."""
        keep_mask, relations, scores = _trace_policy(self._policy)(
            _convert_to_objects(objects), pairs, scores, *self._limits
        )
        return SceneGraph.from_arrays(
            image, objects.select(keep_mask), relations, scores, self._policy.predicates
        )

    def compute_graph(self, objects: Objects, score_pairs: PairScoring) -> dict[str, Tensor]:
        """Applies the operations of `select_objects` and `build_graph` in a graph, for export."""
        if self._policy.filters_objects:
            objects = objects.select(readable.compute_distinct_mask(objects))
        keep_mask, relations, scores = self._policy.select_graph(
            objects, *score_pairs(objects), *self._limits
        )
        boxes, labels, box_scores = objects.select(keep_mask)
        return {
            "boxes": boxes,
            "labels": labels,
            "box_scores": box_scores,
            "pairs": tf.gather(relations, [0, 2], axis=1),
            "predicates": relations[:, 1],
            "scores": scores,
        }
