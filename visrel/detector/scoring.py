"""Mean average precision at IoU 0.5, as PASCAL VOC defines it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from data.boxes import compute_iou
from data.scene import Scene
from data.sequence import Arrays
from data.store import Store
from visrel.detector.error_causes import MIN_IOU, DetectionErrorAnalysis
from visrel.detector.inference import MAX_DETECTIONS, FasterRcnn
from visrel.detector.preprocessing import create_feature_map_loader
from visrel.metrics.average_precision import compute_average_precision
from visrel.metrics.evaluator import Breakdown, Evaluator, MetricResults
from visrel.metrics.report import LabelScores
from visrel.model_definition import Run


def find_matched_boxes(scene: Scene, boxes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns the index of the ground-truth box that each ranked detection matches, or -1.

    Only the first detection of a ground-truth box matches it.
    """
    matched_indices = np.full(len(boxes), -1)
    if len(scene.boxes):
        ious = compute_iou(boxes[:, None], scene.boxes) * (labels[:, None] == scene.labels)
        candidates = np.flatnonzero(ious.max(axis=1) >= MIN_IOU)
        box_indices, first_matches = np.unique(ious[candidates].argmax(axis=1), return_index=True)
        matched_indices[candidates[first_matches]] = box_indices
    return matched_indices


def match_detections(scene: Scene, boxes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Marks the true positives among the ranked detections."""
    return find_matched_boxes(scene, boxes, labels) >= 0


class DetectionPrecision:
    """Accumulates detections, and computes their mean average precision and recall."""

    def __init__(self, class_count: int) -> None:
        self._ground_truth_counts = np.zeros(class_count, int)
        self._columns: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def update_state(
        self, scene: Scene, boxes: np.ndarray, labels: np.ndarray, scores: np.ndarray
    ) -> None:
        """Adds the detections of one image, which must be in descending order of `scores`."""
        self._columns.append((labels, scores, match_detections(scene, boxes, labels)))
        np.add.at(self._ground_truth_counts, scene.labels, 1)

    def compute_metrics(self) -> dict[str, float]:
        counts, class_matches = self._ground_truth_counts, self._rank_matches()
        precisions = [
            compute_average_precision(is_true_positive, counts[label])
            for label, is_true_positive in class_matches.items()
        ]
        return {
            "mAP@0.5": float(np.mean(precisions)),
            "recall@0.5": float(sum(map(np.count_nonzero, class_matches.values())) / counts.sum()),
        }

    def compute_breakdown(
        self, class_names: Sequence[str], baseline: DetectionPrecision | None = None
    ) -> Breakdown:
        baseline_metrics = baseline._compute_class_metrics() if baseline else {}
        per_class = {
            class_names[label]: LabelScores(
                int(self._ground_truth_counts[label]), metrics, baseline_metrics.get(label, {})
            )
            for label, metrics in self._compute_class_metrics().items()
        }
        return Breakdown(per_class, {})

    def _compute_class_metrics(self) -> dict[int, dict[str, float]]:
        counts = self._ground_truth_counts
        return {
            label: {
                "AP@0.5": compute_average_precision(is_true_positive, counts[label]),
                "recall@0.5": float(is_true_positive.sum() / counts[label]),
            }
            for label, is_true_positive in self._rank_matches().items()
        }

    def _rank_matches(self) -> dict[int, np.ndarray]:
        """Returns the true-positive mask of each ground-truth class id, by descending score."""
        labels, scores, is_true_positive = map(np.concatenate, zip(*self._columns, strict=True))
        order = np.argsort(-scores, kind="stable")
        labels, is_true_positive = labels[order], is_true_positive[order]
        return {
            label: is_true_positive[labels == label]
            for label in np.flatnonzero(self._ground_truth_counts).tolist()
        }

    def describe_protocol(self, max_detections: int) -> str:
        class_count = np.count_nonzero(self._ground_truth_counts)
        return (
            f"At most {max_detections} detections per image; the mean is over {class_count} "
            "classes."
        )


class DetectorEvaluator(Evaluator[Arrays]):
    """Evaluates a Faster R-CNN run. It has no options, and validation computes the same metrics."""

    def __init__(
        self, run: Run[Any], store: Store, options: object = None, *, is_validation: bool
    ) -> None:
        self._class_names = run.vocabulary.objects
        self._load_features = create_feature_map_loader(run, store)
        self._detector = FasterRcnn(run)

    def reset_state(self) -> None:
        self._precision = DetectionPrecision(len(self._class_names))
        self._error_analysis = DetectionErrorAnalysis(self._class_names)

    def load_inputs(self, index: int) -> Arrays:
        return self._load_features(index)

    def update_state(self, index: int, scene: Scene, inputs: Arrays) -> None:
        boxes, labels, scores = self._detector.detect_in_features(inputs["features"], scene.size)
        self._precision.update_state(scene, boxes, labels, scores)
        if self.needs_error_analyses:
            matched_indices = find_matched_boxes(scene, boxes, labels)
            self._error_analysis.update_state(index, scene, boxes, labels, matched_indices)

    def compute_metrics(self) -> MetricResults:
        protocol = self._precision.describe_protocol(MAX_DETECTIONS)
        return MetricResults(protocol, self._precision.compute_metrics(), {})

    def compute_breakdown(self) -> Breakdown:
        return self._precision.compute_breakdown(self._class_names)

    def get_error_analyses(self) -> list[DetectionErrorAnalysis]:
        return [self._error_analysis]
