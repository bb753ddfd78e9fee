"""Selects validation images without removing a class or predicate from the training images."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from data.scene import Scene

_MAX_HELD_OUT_LABEL_FRACTION = 0.5


def select_holdout(scenes: Iterable[Scene], fraction: float) -> np.ndarray:
    """Returns the `(num_scenes,)` mask of the validation scenes.

    These are the last `fraction` of `scenes`, unless that includes every image of some class or
    predicate, as in a file that is sorted by class. Scenes are then selected from the end, and
    skipped once half of the images with one of their labels are selected. The result may have
    fewer scenes than requested, or none.
    """
    label_sets = [_collect_labels(scene) for scene in scenes]
    train_count = int(len(label_sets) * (1 - fraction))
    image_counts = Counter(label for labels in label_sets for label in labels)
    if image_counts.keys() == set().union(*label_sets[:train_count]):
        return np.arange(len(label_sets)) >= train_count

    label_fraction = max(fraction, _MAX_HELD_OUT_LABEL_FRACTION)
    quotas = Counter({label: int(count * label_fraction) for label, count in image_counts.items()})
    holdout_mask = np.zeros(len(label_sets), bool)
    remaining_count = len(label_sets) - train_count
    for index, labels in reversed(list(enumerate(label_sets))):
        if remaining_count and all(quotas[label] for label in labels):
            holdout_mask[index] = True
            quotas.subtract(labels)
            remaining_count -= 1
    return holdout_mask


def _collect_labels(scene: Scene) -> tuple[int, ...]:
    """Returns the distinct class ids, and the distinct predicate ids as negative numbers."""
    return *set(scene.labels.tolist()), *set((-1 - scene.relations[:, 1]).tolist())
