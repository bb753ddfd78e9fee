"""Restricts a split to the classes and predicates of the training split."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np

from data.scene import Scene
from data.vocabulary import Vocabulary


class LabelFilter:
    """Drops the names of `vocabulary` that `train_vocabulary` lacks.

    Attributes:
        vocabulary: the remaining names, in their original order.
    """

    def __init__(self, vocabulary: Vocabulary, train_vocabulary: Vocabulary) -> None:
        classes, predicates = (
            itertools.compress(names, train_names.find_ids(names) >= 0)
            for names, train_names in zip(vocabulary, train_vocabulary, strict=True)
        )
        self.vocabulary = Vocabulary.from_names(classes, predicates)
        self._class_ids = self.vocabulary.objects.find_ids(vocabulary.objects)
        self._predicate_ids = self.vocabulary.predicates.find_ids(vocabulary.predicates)

    def filter_scene(self, scene: Scene, event_counts: Counter[str]) -> Scene:
        """Returns `scene` with the ids of `self.vocabulary`, and counts the dropped items."""
        labels, relations = self._class_ids[scene.labels], np.copy(scene.relations)
        relations[:, 1] = self._predicate_ids[relations[:, 1]]
        filtered = replace(scene, labels=labels, relations=relations[relations[:, 1] >= 0])
        filtered = filtered.keep_boxes(labels >= 0)
        event_counts["boxes dropped for a class that train lacks"] += int((labels < 0).sum())
        event_counts["relationships dropped for a class or predicate that train lacks"] += len(
            relations
        ) - len(filtered.relations)
        return filtered
