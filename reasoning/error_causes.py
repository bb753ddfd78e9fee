"""Lists the misclassified regions, for the error report."""

from collections.abc import Sequence

import numpy as np

from visrel.metrics.error_analysis import Annotation, Cause, ErrorAnalysis, Outcome


class RegionErrorAnalysis(ErrorAnalysis):
    def __init__(self, class_names: Sequence[str]) -> None:
        super().__init__(
            "classification",
            "boxes",
            "The model receives the ground-truth boxes, so a box is missed only by its class.",
            {Cause.WRONG_CLASS: "Another class has the highest fused probability."},
            "class_ac",
        )
        self._class_names = class_names

    def update_state(
        self, image_index: int, boxes: np.ndarray, labels: np.ndarray, probabilities: np.ndarray
    ) -> None:
        """Adds one image's `(n, 4)` boxes, `(n,)` labels and `(n, num_classes)` probabilities."""
        outcomes = map(self._evaluate_box, boxes, labels, probabilities, strict=True)
        self.add_outcomes(image_index, list(outcomes))

    def _evaluate_box(self, box: np.ndarray, label: int, probabilities: np.ndarray) -> Outcome:
        ranking = np.argsort(-probabilities, kind="stable").tolist()
        names = self._class_names[label], self._class_names[ranking[0]]
        ground_truth, prediction = (Annotation.from_box(box, name) for name in names)
        detail = f"probability {probabilities.max():.2f}"
        if ranking[0] == label:
            return Outcome(ground_truth, prediction, None, detail)
        detail += f"; ground truth has {probabilities[label]:.2f}, rank {ranking.index(label) + 1}"
        return Outcome(ground_truth, prediction, Cause.WRONG_CLASS, detail, [names])
