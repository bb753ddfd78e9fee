"""Arrays of triplets: the ground truth of an image, or a system's ranked predictions."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from data.scene import Scene


class Triplets(NamedTuple):
    """The triplets of one image. Predictions are in descending order of score.

    Attributes:
        labels: `(num_triplets, 3)` subject class, predicate and object class.
        boxes: `(num_triplets, 2, 4)` subject and object boxes.
    """

    labels: np.ndarray
    boxes: np.ndarray

    @classmethod
    def from_relations(
        cls, boxes: np.ndarray, labels: np.ndarray, relations: np.ndarray
    ) -> Triplets:
        """`relations` is `(num_triplets, 3)`: subject box index, predicate, object box index."""
        triplet_labels = relations.copy()
        triplet_labels[:, ::2] = labels[relations[:, ::2]]
        return cls(triplet_labels, boxes[relations[:, ::2]])

    @classmethod
    def from_scene(cls, scene: Scene) -> Triplets:
        return cls.from_relations(scene.boxes, scene.labels, scene.relations)

    def take(self, indices: np.ndarray | slice) -> Triplets:
        return Triplets(self.labels[indices], self.boxes[indices])

    def limit_per_pair(self, k: int) -> Triplets:
        """Keeps the first `k` predictions for each pair of labeled boxes."""
        pair_counts: Counter[bytes] = Counter()
        keep_mask = []
        for pair_labels, pair_boxes in zip(self.labels[:, ::2], self.boxes, strict=True):
            key = pair_labels.tobytes() + pair_boxes.tobytes()
            pair_counts[key] += 1
            keep_mask.append(pair_counts[key] <= k)
        return self.take(np.array(keep_mask, bool))


NO_TRIPLETS = Triplets(np.empty((0, 3), np.int32), np.empty((0, 2, 4), np.float32))
