"""Named and scored boxes of one image."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from data import boxes as geometry
from data.errors import InputError
from data.scene import MAX_BOXES, Scene
from data.vocabulary import LabelMap, normalize_name


class Detections(NamedTuple):
    """The detected objects of one image.

    Attributes:
        boxes: `(num_boxes, 4)` float32 `x1, y1, x2, y2`, in pixels.
        names: the class name of each box.
        scores: `(num_boxes,)` float32.
    """

    boxes: np.ndarray
    names: list[str]
    scores: np.ndarray

    @classmethod
    def from_rows(cls, rows: Iterable[tuple[Sequence[float], str, float]] = ()) -> Detections:
        row_list = list(rows)
        if len(row_list) > MAX_BOXES:
            raise InputError(f"An image has {len(row_list):,} boxes. The limit is {MAX_BOXES:,}.")
        return cls(
            np.array([box for box, _, _ in row_list], np.float32).reshape(-1, 4),
            [normalize_name(name) for _, name, _ in row_list],
            np.array([score for _, _, score in row_list], np.float32),
        )

    @classmethod
    def from_scene(cls, scene: Scene, classes: LabelMap) -> Detections:
        names = [classes[label] for label in scene.labels]
        return cls(scene.boxes, names, np.ones(len(names), np.float32))

    def select(self, keep_mask: np.ndarray) -> Detections:
        names = [name for name, keep in zip(self.names, keep_mask, strict=True) if keep]
        return Detections(self.boxes[keep_mask], names, self.scores[keep_mask])

    def filter_by_class(self, classes: LabelMap, allow_unnamed: bool = False) -> Detections:
        """Drops the boxes whose name is not in `classes`."""
        keep_mask = [
            classes.find_id(name) is not None if name else allow_unnamed for name in self.names
        ]
        return self.select(np.array(keep_mask, bool))

    def clip_to_image(self, width: int, height: int) -> Detections:
        """Clips the boxes to the image, and drops those that are then empty."""
        clipped = self._replace(boxes=geometry.clip_boxes(self.boxes, width, height))
        return clipped.select(~geometry.is_empty(clipped.boxes))
