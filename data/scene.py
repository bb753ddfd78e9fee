"""The record that every reader produces and every model consumes."""

import re
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from data import boxes as geometry
from data.errors import InputError
from data.images import MAX_PIXELS

MAX_BOXES = 1_000
MAX_RELATIONS = 10_000
_INVALID_NAME_CHARACTERS = re.compile("[\0\ud800-\udfff]")


@dataclass(frozen=True, eq=False, slots=True)
class Scene:
    """The annotations of one image.

    Attributes:
        name: the image's name in the annotation file.
        width, height: in pixels; 0 until read from the annotations or the image file.
        boxes: `(num_boxes, 4)` float32 `x1, y1, x2, y2`, in pixels.
        labels: `(num_boxes,)` int32 class ids.
        relations: `(num_relations, 3)` int32 subject index, predicate id, object index.
            Duplicates are preserved.
        upright: whether the size and boxes refer to the image after its EXIF rotation.
    """

    name: str
    width: int
    height: int
    boxes: np.ndarray
    labels: np.ndarray
    relations: np.ndarray
    upright: bool = False

    def __post_init__(self) -> None:
        if self.width * self.height > MAX_PIXELS:
            raise InputError(
                f"{self.name} has the size {self.width}x{self.height}. "
                f"The limit is {MAX_PIXELS:,} pixels."
            )

    @classmethod
    def from_lists(
        cls,
        name: str,
        size: tuple[int, int],
        boxes: ArrayLike,
        labels: ArrayLike,
        relations: ArrayLike = (),
    ) -> Scene:
        """Builds a scene and validates its name and counts. `size` is `(width, height)`."""
        if _INVALID_NAME_CHARACTERS.search(name):
            raise InputError(f"The image name {name!a} is not valid text.")
        scene = cls(
            name,
            *size,
            np.asarray(boxes, np.float32).reshape(-1, 4),
            np.asarray(labels, np.int32).reshape(-1),
            np.asarray(relations, np.int32).reshape(-1, 3),
        )
        if len(scene.boxes) > MAX_BOXES or len(scene.relations) > MAX_RELATIONS:
            raise InputError(
                f"{name} has {len(scene.boxes):,} boxes and {len(scene.relations):,} "
                f"relationships. The limits are {MAX_BOXES:,} and {MAX_RELATIONS:,} per image."
            )
        return scene

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def triplets(self) -> np.ndarray:
        """`(num_relations, 3)` subject class id, predicate id and object class id."""
        subjects, predicates, objects = self.relations.T
        return np.stack([self.labels[subjects], predicates, self.labels[objects]], axis=1)

    def keep_boxes(self, keep_mask: np.ndarray) -> Scene:
        """Keeps the boxes selected by the `(num_boxes,)` mask, and the relations between them."""
        new_indices = np.cumsum(keep_mask, dtype=np.int32) - 1
        relations = self.relations[keep_mask[self.relations[:, ::2]].all(axis=1)]
        relations[:, ::2] = new_indices[relations[:, ::2]]
        return replace(
            self, boxes=self.boxes[keep_mask], labels=self.labels[keep_mask], relations=relations
        )

    def clip_to_image(self, counts: Counter[str]) -> Scene:
        """Clips the boxes to the image and drops the empty ones, counting both in `counts`."""
        boxes = geometry.clip_boxes(self.boxes, self.width, self.height)
        keep_mask = ~geometry.is_empty(boxes)
        if keep_mask.all() and (boxes == self.boxes).all():
            return self
        scene = replace(self, boxes=boxes).keep_boxes(keep_mask)
        is_clipped = (boxes != self.boxes).any(axis=1)
        dropped_relation_count = len(self.relations) - len(scene.relations)
        counts["boxes clipped to the image"] += int(is_clipped[keep_mask].sum())
        counts["boxes dropped as empty, inverted or outside"] += int((~keep_mask).sum())
        counts["relationships dropped with their boxes"] += dropped_relation_count
        return scene
