"""Attributes each ground-truth triplet that R@50 misses to one cause."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from data.boxes import compute_iou
from data.vocabulary import Vocabulary
from visrel.metrics.error_analysis import Annotation, Cause, ErrorAnalysis, LabeledBox, Outcome
from visrel.metrics.ranking import select_top_relations
from visrel.recall.matching import MIN_IOU, UNMATCHED, ImageMatches, Protocol, compute_match_ranks
from visrel.recall.triplets import Triplets

_RECALL_K = 50
_TOP_PREDICTION_COUNT = 5
_ROLES = "subject", "object"
_TASK_INPUTS = {
    "predicate": "The model receives the ground-truth boxes and classes, and the related pairs.",
    "predcls": "The model receives the ground-truth boxes and classes.",
    "sgcls": "The model receives the ground-truth boxes, and predicts their classes.",
    **dict.fromkeys(("relationship", "sgdet"), "The boxes and classes come from detections."),
}
_CAUSE_DESCRIPTIONS = {
    Cause.BOX_NOT_FOUND: f"No box has an IoU of at least {MIN_IOU} with the subject or the object.",
    Cause.WRONG_CLASS: "Both boxes are found, but at least one has another class.",
    Cause.WRONG_PREDICATE: "The boxes and classes are correct, but another predicate scores "
    "highest for the pair, and the triplet is not in the top 100.",
    Cause.RANKED_TOO_LOW: f"The triplet is predicted, but is not in its image's top {_RECALL_K}.",
}
_DUPLICATE_DESCRIPTION = "The matching prediction counts for an equivalent ground-truth triplet."


class ScoredPairs(NamedTuple):
    """`(n, 4)` boxes with `(n,)` labels, and `(m, 2)` pairs with `(m, num_predicates)` scores."""

    boxes: np.ndarray
    labels: np.ndarray
    pairs: np.ndarray
    scores: np.ndarray


class TripletErrorAnalysis(ErrorAnalysis):
    """`k` is the maximum number of predicates per pair, as in the ranking that `Recall` matched."""

    def __init__(
        self, task: str, vocabulary: Vocabulary, protocol: Protocol, k: int | None
    ) -> None:
        limit = "one predicate" if k == 1 else f"{k or 'all'} predicates"
        criterion = (
            f"{_TASK_INPUTS[task]} A triplet is missed if it does not count for R@{_RECALL_K}, "
            f"with {limit} per pair."
        )
        if protocol.average == "per-image":
            criterion += " These counts pool all images, whereas the metric averages over images."
        descriptions = dict(_CAUSE_DESCRIPTIONS)
        if protocol.matching == "exclusive":
            descriptions[Cause.DUPLICATE] = _DUPLICATE_DESCRIPTION
        super().__init__(task, "triplets", criterion, descriptions, f"{task}/R@{_RECALL_K}")
        self._classes, self._predicates = vocabulary
        self._shared_protocol = dataclasses.replace(protocol, matching="shared")
        self._k = k

    def update_state(self, image_index: int, matches: ImageMatches, graph: ScoredPairs) -> None:
        """Adds one image. `matches` is the result of `Recall` for the ranking of `graph`."""
        relations, _ = select_top_relations(graph.pairs, graph.scores, self._k)
        predictions = Triplets.from_relations(graph.boxes, graph.labels, relations)
        shared_ranks = compute_match_ranks(matches.ground_truth, predictions, self._shared_protocol)
        outcomes = []
        for labels, boxes, rank, shared_rank in zip(
            *matches.ground_truth, matches.ranks, shared_ranks, strict=True
        ):
            if shared_rank == UNMATCHED:
                outcomes.append(self._explain_unmatched_triplet(labels, boxes, graph))
                continue
            cause = None
            if rank >= _RECALL_K:
                cause = Cause.DUPLICATE if shared_rank < _RECALL_K else Cause.RANKED_TOO_LOW
                rank = shared_rank
            prediction = self._create_annotation(predictions.labels[rank], predictions.boxes[rank])
            ground_truth = self._create_annotation(labels, boxes)
            outcomes.append(Outcome(ground_truth, prediction, cause, f"rank {rank + 1}"))
        top_triplets = predictions.take(slice(_TOP_PREDICTION_COUNT))
        top_predictions = list(map(self._create_annotation, *top_triplets, strict=True))
        self.add_outcomes(image_index, outcomes, top_predictions)

    def _explain_unmatched_triplet(
        self, labels: np.ndarray, boxes: np.ndarray, graph: ScoredPairs
    ) -> Outcome:
        """`labels` and `boxes` are one row of the ground truth, and match no ranked prediction."""
        ground_truth = self._create_annotation(labels, boxes)
        if not len(graph.boxes):
            return Outcome(ground_truth, Annotation(), Cause.BOX_NOT_FOUND, "no detections")
        # These arrays have the shape (2, num_boxes), with a row for each role.
        ious = compute_iou(boxes[:, None].astype(np.float64), graph.boxes.astype(np.float64))
        is_correct = (ious >= MIN_IOU) & (graph.labels == labels[::2, None])
        is_matching_pair = is_correct[0, graph.pairs[:, 0]] & is_correct[1, graph.pairs[:, 1]]
        if is_matching_pair.any():
            return self._compare_predicates(ground_truth, labels[1], graph, is_matching_pair)

        nearest_indices = (ious + is_correct).argmax(axis=1)
        nearest_ious = ious[[0, 1], nearest_indices]
        names = [self._classes[label] for label in graph.labels[nearest_indices]]
        nearest_boxes = _label_boxes(graph.boxes[nearest_indices], names)
        subject_name, object_name = np.where(nearest_ious >= MIN_IOU, names, "(no box)").tolist()
        prediction = Annotation(
            [subject_name, "…", object_name],
            [box for box in nearest_boxes if nearest_ious[box.role] > 0],
        )
        if (nearest_ious < MIN_IOU).any():
            detail = ", ".join(
                f"best {role} IoU {np.floor(100 * iou) / 100:.2f}"
                for role, iou in zip(_ROLES, nearest_ious, strict=True)
                if iou < MIN_IOU
            )
            return Outcome(ground_truth, prediction, Cause.BOX_NOT_FOUND, detail)
        name_pairs = zip(ground_truth.names[::2], names, strict=True)
        if confusions := [
            (expected, actual) for expected, actual in name_pairs if expected != actual
        ]:
            return Outcome(ground_truth, prediction, Cause.WRONG_CLASS, confusions=confusions)
        if np.count_nonzero(is_correct.any(axis=0)) == 1:
            return Outcome(ground_truth, prediction, Cause.BOX_NOT_FOUND, "one box for both roles")
        return Outcome(ground_truth, prediction, Cause.RANKED_TOO_LOW, "the pair is not scored")

    def _compare_predicates(
        self, ground_truth: Annotation, predicate: int, graph: ScoredPairs, pair_mask: np.ndarray
    ) -> Outcome:
        """`pair_mask` selects the pairs whose boxes and classes match those of `ground_truth`."""
        pairs, scores = graph.pairs[pair_mask], graph.scores[pair_mask]
        is_correct = scores.argmax(axis=1) == predicate
        row = is_correct.argmax() if is_correct.any() else scores.max(axis=1).argmax()
        subject_label, object_label = graph.labels[pairs[row]]
        prediction = self._create_annotation(
            np.array([subject_label, scores[row].argmax(), object_label]), graph.boxes[pairs[row]]
        )
        if is_correct.any():
            return Outcome(ground_truth, prediction, Cause.RANKED_TOO_LOW, "not in the top 100")
        predicate_rank = np.argsort(-scores[row], kind="stable").tolist().index(predicate)
        return Outcome(
            ground_truth,
            prediction,
            Cause.WRONG_PREDICATE,
            f"ground-truth predicate ranks {predicate_rank + 1} of {scores.shape[1]}",
            [(ground_truth.names[1], prediction.names[1])],
        )

    def _create_annotation(self, labels: np.ndarray, boxes: np.ndarray) -> Annotation:
        names = self._classes[labels[0]], self._predicates[labels[1]], self._classes[labels[2]]
        return Annotation(names, _label_boxes(boxes, names[::2]))


def _label_boxes(boxes: np.ndarray, names: Sequence[str]) -> list[LabeledBox]:
    """`boxes` is `(2, 4)`: the subject, then the object."""
    return [LabeledBox(tuple(box), names[role], role) for role, box in enumerate(boxes.tolist())]
