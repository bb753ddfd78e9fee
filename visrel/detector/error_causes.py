"""Attributes each ground-truth box that a detector misses to one cause."""

from collections.abc import Sequence

import numpy as np

from data.boxes import compute_iou
from data.scene import Scene
from visrel.metrics.error_analysis import Annotation, Cause, ErrorAnalysis, Outcome

MIN_IOU = 0.5
_TOP_PREDICTION_COUNT = 5
_CAUSE_DESCRIPTIONS = {
    Cause.BOX_NOT_FOUND: f"No detection has an IoU of at least {MIN_IOU} with the box.",
    Cause.WRONG_CLASS: "Every detection with a sufficient IoU has another class.",
    Cause.DUPLICATE: "The matching detection counts for an overlapping ground-truth box.",
}


class DetectionErrorAnalysis(ErrorAnalysis):
    def __init__(self, class_names: Sequence[str]) -> None:
        criterion = f"A ground-truth box is missed if it does not count for recall@{MIN_IOU}."
        super().__init__("detection", "boxes", criterion, _CAUSE_DESCRIPTIONS, "AP@0.5")
        self._class_names = class_names

    def update_state(
        self,
        image_index: int,
        scene: Scene,
        boxes: np.ndarray,
        labels: np.ndarray,
        matched_indices: np.ndarray,
    ) -> None:
        """Adds one image's detections, in descending order of score.

        Args:
            boxes, labels: `(num_detections, 4)` and `(num_detections,)`.
            matched_indices: the index of the ground-truth box that each detection matches, or -1.
        """
        predictions = [
            Annotation.from_box(box, self._class_names[label])
            for box, label in zip(boxes, labels, strict=True)
        ]
        outcomes = []
        for box_index, (box, label) in enumerate(zip(scene.boxes, scene.labels, strict=True)):
            ground_truth = Annotation.from_box(box, self._class_names[label])
            ious = compute_iou(boxes, box)
            if not ious.any():
                outcomes.append(Outcome(ground_truth, Annotation(), Cause.BOX_NOT_FOUND))
                continue
            candidate_masks = {
                None: matched_indices == box_index,
                Cause.DUPLICATE: (ious >= MIN_IOU) & (labels == label),
                Cause.WRONG_CLASS: ious >= MIN_IOU,
                Cause.BOX_NOT_FOUND: ious == ious.max(),
            }
            cause = next(cause for cause, mask in candidate_masks.items() if mask.any())
            rank = candidate_masks[cause].argmax()
            names = ground_truth.names[0], predictions[rank].names[0]
            detail = f"IoU {ious[rank]:.2f}, rank {rank + 1}"
            confusions = [names] if cause is Cause.WRONG_CLASS else []
            outcomes.append(Outcome(ground_truth, predictions[rank], cause, detail, confusions))
        self.add_outcomes(image_index, outcomes, predictions[:_TOP_PREDICTION_COUNT])
