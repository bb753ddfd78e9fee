"""Attributes each query whose heatmaps miss the ground truth to one cause."""

import numpy as np

from data.scene import Scene
from data.vocabulary import Vocabulary
from referring_relationships.metrics import compute_mask_iou
from referring_relationships.queries import Queries, rasterize_boxes
from visrel.metrics.error_analysis import Annotation, Cause, ErrorAnalysis, LabeledBox, Outcome

_IOU_THRESHOLD = 0.5
_CAUSE_DESCRIPTIONS = {
    Cause.WRONG_INSTANCE: "The mask matches another annotated box of the queried class, so the "
    "predicate did not select the correct one.",
    Cause.WRONG_CLASS: "The mask matches an annotated box of another class.",
    Cause.POOR_LOCALIZATION: "The heatmap peaks inside the ground truth, but the mask has the "
    "wrong extent.",
    Cause.BOX_NOT_FOUND: "The mask is empty, or the heatmap peaks outside the ground truth.",
}


class QueryErrorAnalysis(ErrorAnalysis):
    """`threshold` converts a heatmap of `heatmap_size` by `heatmap_size` cells to a mask."""

    def __init__(self, vocabulary: Vocabulary, heatmap_size: int, threshold: float) -> None:
        criterion = (
            f"A predicted mask consists of the heatmap cells above {threshold:g}. A query is "
            "missed unless both its subject mask and its object mask have an IoU above "
            f"{_IOU_THRESHOLD}. The mask with the lower IoU determines the cause."
        )
        super().__init__(
            "localization", "queries", criterion, _CAUSE_DESCRIPTIONS, f"iou_{threshold:g}"
        )
        self._classes, self._predicates = vocabulary
        self._heatmap_size = heatmap_size
        self._threshold = np.float32(threshold)

    def update_state(
        self, image_index: int, scene: Scene, queries: Queries, heatmaps: np.ndarray
    ) -> None:
        """Adds one image. `heatmaps` has the shape of `queries.masks`."""
        box_masks = rasterize_boxes(scene, self._heatmap_size).astype(np.float32)
        outcomes = [
            self._evaluate_query(scene, box_masks, *query)
            for query in zip(queries.triplets, queries.masks, heatmaps, strict=True)
        ]
        self.add_outcomes(image_index, outcomes)

    def _evaluate_query(
        self,
        scene: Scene,
        box_masks: np.ndarray,
        triplet: np.ndarray,
        masks: np.ndarray,
        heatmaps: np.ndarray,
    ) -> Outcome:
        """`masks` and `heatmaps` are `(2, num_cells)`, and `box_masks` `(num_boxes, num_cells)`."""
        names = self._classes[triplet[0]], self._predicates[triplet[1]], self._classes[triplet[2]]
        role_indices = scene.relations[(scene.triplets == triplet).all(axis=1)][:, ::2].T
        boxes = [
            LabeledBox(tuple(scene.boxes[index].tolist()), names[2 * role], role)
            for role, indices in enumerate(role_indices)
            for index in np.unique(indices)
        ]
        predicted_masks = heatmaps > self._threshold
        ious = compute_mask_iou(masks, predicted_masks)
        outcome = Outcome(
            Annotation(names, boxes),
            Annotation(masks=predicted_masks.reshape(2, self._heatmap_size, -1)),
            None,
            f"subject IoU {ious[0]:.2f}, object IoU {ious[1]:.2f}",
        )
        role = ious.argmin()
        if ious[role] > _IOU_THRESHOLD:
            return outcome
        box_ious = compute_mask_iou(box_masks, predicted_masks[role])
        index = box_ious.argmax()
        if box_ious[index] > _IOU_THRESHOLD and index not in role_indices[role]:
            expected_name, actual_name = names[2 * role], self._classes[scene.labels[index]]
            if actual_name == expected_name:
                return outcome._replace(cause=Cause.WRONG_INSTANCE)
            return outcome._replace(
                cause=Cause.WRONG_CLASS,
                detail=f"{outcome.detail}; {actual_name} instead of {expected_name}",
                confusions=[(expected_name, actual_name)],
            )
        is_found = predicted_masks[role].any() and masks[role, heatmaps[role].argmax()]
        return outcome._replace(cause=Cause.POOR_LOCALIZATION if is_found else Cause.BOX_NOT_FOUND)
