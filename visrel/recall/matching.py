"""Matches ranked predictions to ground-truth triplets, and computes recall from the matches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from data.boxes import compute_iou, compute_union_boxes
from visrel.recall.triplets import Triplets

Average = Literal["pooled", "per-image"]

UNMATCHED = np.iinfo(np.int32).max
"""The rank of a ground-truth triplet that no prediction matches."""

MIN_IOU = 0.5


@dataclass(frozen=True)
class Protocol:
    """How predictions are matched and counted.

    Attributes:
        matching: a prediction matches at most one ground-truth triplet if `exclusive`, and every
            compatible one if `shared`.
        average: `pooled` weights all triplets equally, and `per-image` all images.
        phrase: use the IoU of the union boxes, not the minimum IoU of subject and object.
    """

    matching: Literal["exclusive", "shared"]
    average: Average
    phrase: bool = False

    def __str__(self) -> str:
        return f"{self.average} recall with {self.matching} matching"


VRD = Protocol("exclusive", "pooled")
VISUAL_GENOME = Protocol("shared", "per-image")


class ImageMatches(NamedTuple):
    """The outcome for each ground-truth triplet of one image.

    Attributes:
        ranks: `(num_triplets,)` 0-based rank of the matching prediction, or `UNMATCHED`.
        matched_boxes: `(num_matched, 2, 4)` predicted subject and object boxes, for the triplets
            whose rank is not `UNMATCHED`. A match has the same labels as its triplet.
        is_zero_shot: `(num_triplets,)`; true if the three labels never co-occur in training.
    """

    ground_truth: Triplets
    ranks: np.ndarray
    matched_boxes: np.ndarray
    is_zero_shot: np.ndarray


def compute_match_ranks(
    ground_truth: Triplets, predictions: Triplets, protocol: Protocol
) -> np.ndarray:
    """Returns the rank of the prediction that matches each ground-truth triplet, or `UNMATCHED`."""
    ranks = np.full(len(ground_truth.labels), UNMATCHED)
    is_equal = predictions.labels[:, None] == ground_truth.labels
    candidate_ranks, triplet_indices = np.nonzero(
        is_equal[..., 0] & is_equal[..., 1] & is_equal[..., 2]
    )
    if not len(candidate_ranks):
        return ranks
    boxes = np.array(
        [predictions.boxes[candidate_ranks], ground_truth.boxes[triplet_indices]], np.float64
    )
    if protocol.phrase:
        ious = compute_iou(*compute_union_boxes(boxes[:, :, 0], boxes[:, :, 1]))
    else:
        ious = compute_iou(*boxes).min(axis=1)
    # Each prediction tries its candidates in descending order of IoU, and then of index.
    candidates = zip(
        candidate_ranks.tolist(), (-ious).tolist(), (-triplet_indices).tolist(), strict=True
    )
    consumed_rank = -1
    for rank, negated_iou, negated_index in sorted(candidates):
        is_available = rank != consumed_rank and ranks[-negated_index] == UNMATCHED
        if -negated_iou >= MIN_IOU and is_available:
            ranks[-negated_index] = rank
            consumed_rank = rank if protocol.matching == "exclusive" else -1
    return ranks


class _MatchTable(NamedTuple):
    """One row per ground-truth triplet of a split. `is_recalled` has one column per K."""

    labels: np.ndarray
    image_indices: np.ndarray
    is_recalled: np.ndarray
    is_zero_shot: np.ndarray


def _group_rows(labels: np.ndarray) -> dict[int, np.ndarray]:
    """Returns, for each id in the `(num_rows, num_columns)` labels, the rows that contain it."""
    order = np.argsort(labels, axis=None, kind="stable")
    ids, starts = np.unique(labels.ravel()[order], return_index=True)
    row_groups = np.split(order // labels.shape[1], starts[1:])
    return dict(zip(ids.tolist(), map(np.unique, row_groups), strict=True))


class Recall:
    """Computes R@K, mean recall over predicates (mR@K) and zero-shot recall (zR@K).

    Attributes:
        matches: one entry per call of `update_state`. Only the top `max(ks)` predictions match.
    """

    def __init__(self, protocol: Protocol, ks: Sequence[int] = (50, 100)) -> None:
        self.matches: list[ImageMatches] = []
        self._protocol = protocol
        self._ks = list(ks)

    @property
    def triplet_count(self) -> int:
        return sum(len(image.ranks) for image in self.matches)

    @property
    def zero_shot_count(self) -> int:
        return sum(int(image.is_zero_shot.sum()) for image in self.matches)

    def update_state(
        self, ground_truth: Triplets, predictions: Triplets, is_zero_shot: np.ndarray | None = None
    ) -> None:
        """Adds one image. `predictions` are in descending order of score."""
        predictions = predictions.take(slice(max(self._ks)))
        ranks = compute_match_ranks(ground_truth, predictions, self._protocol)
        if is_zero_shot is None:
            is_zero_shot = np.zeros(len(ranks), bool)
        matched_boxes = predictions.boxes[ranks[ranks != UNMATCHED]]
        self.matches.append(ImageMatches(ground_truth, ranks, matched_boxes, is_zero_shot))

    def compute_predicate_recalls(self) -> dict[int, np.ndarray]:
        """Returns the recall at each K for every predicate id that occurs in the ground truth."""
        return self._compute_recalls()[1]

    def compute_metrics(self, prefix: str = "") -> dict[str, float]:
        """Returns entries such as `{prefix}R@50`, without those that have no ground truth."""
        return {
            f"{prefix}{variant}@{k}": float(value)
            for variant, values in self._compute_recalls()[0].items()
            for k, value in zip(self._ks, values, strict=True)
        }

    def compute_label_metrics(
        self, columns: Sequence[int], prefix: str = ""
    ) -> dict[int, tuple[int, dict[str, float]]]:
        """Returns the triplet count and the `{prefix}R@K` entries of each label id.

        A triplet counts once for each distinct id in these `columns` of `Triplets.labels`.
        """
        table = self._concatenate_matches()
        names = [f"{prefix}R@{k}" for k in self._ks]
        return {
            label: (len(rows), dict(zip(names, self._average(table, rows).tolist(), strict=True)))
            for label, rows in _group_rows(table.labels[:, columns]).items()
        }

    def describe_protocol(self) -> str:
        count = self.zero_shot_count
        zero_shot_clause = f", {count:,} of them zero-shot" if count else ""
        return (
            f"{self._protocol} over {self.triplet_count:,} ground-truth triplets"
            f"{zero_shot_clause}; mean recall over {len(self.compute_predicate_recalls())} "
            "predicates"
        )

    def _compute_recalls(self) -> tuple[dict[str, np.ndarray], dict[int, np.ndarray]]:
        """Returns the `(len(ks),)` recalls by variant (R, mR, zR), and those by predicate id."""
        if not self.triplet_count:
            return {}, {}
        table = self._concatenate_matches()
        predicates = table.labels[:, 1]
        by_predicate = {
            predicate: self._average(table, predicates == predicate)
            for predicate in np.unique(predicates).tolist()
        }
        by_variant = {
            "R": self._average(table, slice(None)),
            "mR": np.mean(list(by_predicate.values()), axis=0),
        }
        if table.is_zero_shot.any():
            by_variant["zR"] = self._average(table, table.is_zero_shot)
        return by_variant, by_predicate

    def _concatenate_matches(self) -> _MatchTable:
        triplet_counts = [len(image.ranks) for image in self.matches]
        return _MatchTable(
            np.concatenate([image.ground_truth.labels for image in self.matches]),
            np.repeat(np.arange(len(self.matches)), triplet_counts),
            np.concatenate([image.ranks for image in self.matches])[:, None] < self._ks,
            np.concatenate([image.is_zero_shot for image in self.matches]),
        )

    def _average(self, table: _MatchTable, rows: np.ndarray | slice) -> np.ndarray:
        """Returns the `(len(ks),)` recalls of the triplets that the index `rows` selects."""
        image_indices = table.image_indices[rows]
        weights = np.ones(len(image_indices))
        if self._protocol.average == "per-image":
            weights /= np.bincount(image_indices)[image_indices]
        return np.average(table.is_recalled[rows], axis=0, weights=weights)


def merge_recall_metrics(recalls: dict[str, Recall]) -> dict[str, float]:
    """Returns the metrics of several tasks, each prefixed with its key in `recalls`."""
    return {
        name: value
        for task, recall in recalls.items()
        for name, value in recall.compute_metrics(f"{task}/").items()
    }
