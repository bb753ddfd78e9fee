"""Adds a detector's false positives to the training scenes, as boxes without relationships.

The predicate network ranks detected boxes. If a data set annotates only the boxes that take part in
a relationship, its scenes alone contain almost no unrelated pair to learn from.
"""

import hashlib
from dataclasses import replace

import numpy as np

from data.boxes import compute_iou
from data.common.parallel import map_with_prefetch
from data.detections import Detections
from data.scene import Scene
from data.store import Store
from data.vocabulary import LabelMap
from visrel.cache import FeatureCache
from visrel.inference.predictor import Detector

_MAX_FALSE_POSITIVES = 6
_MIN_MATCH_IOU = 0.5


def add_false_positives(scene: Scene, detections: Detections, classes: LabelMap) -> Scene:
    """Appends the first `detections` that match no ground-truth box of their class."""
    boxes, names, _ = detections.clip_to_image(*scene.size)
    labels = classes.get_ids(names)
    is_match = compute_iou(boxes[:, None], scene.boxes) >= _MIN_MATCH_IOU
    is_match &= labels[:, None] == scene.labels
    indices = np.flatnonzero(~is_match.any(axis=1))[:_MAX_FALSE_POSITIVES]
    return replace(
        scene,
        boxes=np.concatenate([scene.boxes, boxes[indices]]),
        labels=np.concatenate([scene.labels, labels[indices]]),
    )


class StoreWithFalsePositives(Store):
    """A view of `store` with `add_false_positives` applied to each scene."""

    def __init__(self, store: Store, detector: Detector, cache: FeatureCache | None) -> None:
        vars(self).update(vars(store))
        load_detections = detector.create_split_loader(store, cache)
        all_detections = map_with_prefetch(load_detections, range(len(store)))
        self._scenes = [
            add_false_positives(scene, detections, store.vocabulary.objects)
            for scene, detections in zip(store, all_detections, strict=True)
        ]
        # Cached appearance features depend on the boxes.
        box_bytes = b"".join(scene.boxes.tobytes() for scene in self._scenes)
        self.fingerprint += hashlib.sha256(box_bytes).hexdigest()

    def __getitem__(self, index: int) -> Scene:
        return self._scenes[index]
