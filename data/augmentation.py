"""Flips scenes horizontally, unless that would make a label wrong."""

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from data.scene import Scene
from data.vocabulary import LabelMap, Vocabulary

_LEFT_OR_RIGHT = re.compile(r"((?<![A-Za-z])(?i:left|right)|Left|Right)(?![a-z])")
_MIN_DIRECTION_FRACTION = 0.75


def get_flipped_label_ids(names: LabelMap) -> np.ndarray:
    """Returns the id of each name after a horizontal flip, or -1 if `names` has no such name."""
    return names.find_ids(
        _LEFT_OR_RIGHT.sub(lambda match: "left" if match[0].lower() == "right" else "right", name)
        for name in names
    )


def find_directional_predicates(scenes: Iterable[Scene], predicate_count: int) -> np.ndarray:
    """Returns a mask of the predicates whose subject is usually on one side of the object.

    A predicate with only a few examples is often included by chance, which costs only their flips.
    """
    side_counts = np.zeros((predicate_count, 3))
    for scene in scenes:
        subjects, predicates, objects = scene.relations.T
        centers = scene.boxes[:, ::2].mean(axis=1)
        sides = np.sign(centers[subjects] - centers[objects]).astype(int)
        np.add.at(side_counts, (predicates, sides + 1), 1)
    return side_counts[:, ::2].max(axis=1) > _MIN_DIRECTION_FRACTION * side_counts.sum(axis=1)


def flip_boxes(boxes: np.ndarray, width: int) -> np.ndarray:
    flipped = boxes.copy()
    flipped[:, ::2] = width - boxes[:, 2::-2]
    return flipped


class HorizontalFlip:
    """Flips scenes whose label ids follow `vocabulary`, and swaps "left" and "right" in names.

    Args:
        train_scenes: they show which other predicates have a direction, in any language. A scene
            with such a predicate is not flipped.

    Attributes:
        flip_variants: the values of `is_flipped` that `flip_randomly` can return.
    """

    def __init__(
        self, vocabulary: Vocabulary, is_enabled: bool = True, train_scenes: Iterable[Scene] = ()
    ) -> None:
        self._flipped_class_ids, predicate_ids = map(get_flipped_label_ids, vocabulary)
        is_directional = find_directional_predicates(
            train_scenes if is_enabled else (), len(predicate_ids)
        )
        is_unchanged = predicate_ids == np.arange(len(predicate_ids))
        self._flipped_predicate_ids = np.where(is_directional & is_unchanged, -1, predicate_ids)
        self.flip_variants = (False, True) if is_enabled else (False,)

    def flip_randomly(self, scene: Scene, rng: np.random.Generator) -> tuple[Scene, bool]:
        """Returns `(scene, is_flipped)`, flipping with probability 0.5 if the labels allow it."""
        flipped = self(scene) if any(self.flip_variants) and rng.random() < 0.5 else None
        return flipped or scene, flipped is not None

    def __call__(self, scene: Scene) -> Scene | None:
        """Returns the flipped scene, or None if a label has no flipped form."""
        labels, relations = self._flipped_class_ids[scene.labels], scene.relations.copy()
        relations[:, 1] = self._flipped_predicate_ids[relations[:, 1]]
        if (labels < 0).any() or (relations < 0).any():
            return None
        boxes = flip_boxes(scene.boxes, scene.width)
        return replace(scene, boxes=boxes, labels=labels, relations=relations)
