"""Accumulates the causes of a model's misses, for the error report."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

MAX_MISSES_PER_CAUSE = 1000
_WORST_IMAGE_COUNT = 10
_MAX_OUTCOMES_PER_IMAGE = 10


class Cause(StrEnum):
    BOX_NOT_FOUND = "box not found"
    WRONG_CLASS = "wrong class"
    WRONG_PREDICATE = "wrong predicate"
    RANKED_TOO_LOW = "ranked too low"
    WRONG_INSTANCE = "wrong instance"
    POOR_LOCALIZATION = "poor localization"
    DUPLICATE = "duplicate annotation"


class LabeledBox(NamedTuple):
    """`box` is `(x1, y1, x2, y2)` in pixels. `role` is 1 for a triplet's object, and else 0."""

    box: tuple[float, ...]
    name: str
    role: int = 0


class Annotation(NamedTuple):
    """A ground-truth or predicted object or triplet.

    Attributes:
        names: a class name, or the subject, predicate and object names.
        masks: `(2, size, size)` Boolean subject and object masks that cover the whole image.
    """

    names: Sequence[str] = ()
    boxes: Sequence[LabeledBox] = ()
    masks: np.ndarray | None = None

    @classmethod
    def from_box(cls, box: np.ndarray, name: str) -> Annotation:
        return cls([name], [LabeledBox(tuple(box.tolist()), name)])


class Outcome(NamedTuple):
    """One ground-truth annotation with its nearest prediction.

    Attributes:
        cause: None unless the annotation is missed.
        detail: the measurement behind the outcome, such as a rank or an IoU.
        confusions: the `(ground truth, predicted)` names that differ.
    """

    ground_truth: Annotation
    prediction: Annotation
    cause: Cause | None
    detail: str = ""
    confusions: Sequence[tuple[str, str]] = ()


class Miss(NamedTuple):
    """An `Outcome` without its geometry."""

    image_index: int
    ground_truth: Sequence[str]
    prediction: Sequence[str]
    detail: str


class ImageOutcomes(NamedTuple):
    """`outcomes` is truncated, and starts with the misses. The counts cover the entire image."""

    image_index: int
    miss_count: int
    total_count: int
    outcomes: list[Outcome]
    top_predictions: Sequence[Annotation]


class ErrorAnalysis:
    """The misses of one task. It stores no pixels, and a bounded number of misses and images.

    Attributes:
        task: the name of the task, such as `sgdet`.
        unit: the plural noun for what is counted, such as `triplets`.
        criterion: sentences that define the task's input and a miss.
        cause_descriptions: one sentence for each possible cause, in the order of testing.
        metric_name: the per-class and per-predicate tables start with a metric of this suffix.
        confusions: by cause, the number of misses for each `(ground truth, predicted)` name pair.
        misses: the first `MAX_MISSES_PER_CAUSE` misses of each cause.
        worst_images: the images with the most misses, in descending order.
    """

    def __init__(
        self,
        task: str,
        unit: str,
        criterion: str,
        cause_descriptions: dict[Cause, str],
        metric_name: str,
    ) -> None:
        self.task = task
        self.unit = unit
        self.criterion = criterion
        self.cause_descriptions = cause_descriptions
        self.metric_name = metric_name
        self.total_count = 0
        self.cause_counts: Counter[Cause] = Counter()
        self.confusions: dict[Cause, Counter[tuple[str, str]]] = defaultdict(Counter)
        self.misses: dict[Cause, list[Miss]] = defaultdict(list)
        self.worst_images: list[ImageOutcomes] = []

    def add_outcomes(
        self,
        image_index: int,
        outcomes: Sequence[Outcome],
        top_predictions: Sequence[Annotation] = (),
    ) -> None:
        """Adds one outcome for each ground-truth annotation of the scene at `image_index`."""
        self.total_count += len(outcomes)
        for ground_truth, prediction, cause, detail, confusions in outcomes:
            if cause:
                self.cause_counts[cause] += 1
                self.confusions[cause].update(set(confusions))
                if len(self.misses[cause]) < MAX_MISSES_PER_CAUSE:
                    miss = Miss(image_index, ground_truth.names, prediction.names, detail)
                    self.misses[cause].append(miss)
        if miss_count := sum(outcome.cause is not None for outcome in outcomes):
            listed = sorted(outcomes, key=lambda outcome: outcome.cause is None)
            del listed[_MAX_OUTCOMES_PER_IMAGE:]
            self.worst_images.append(
                ImageOutcomes(image_index, miss_count, len(outcomes), listed, top_predictions)
            )
            self.worst_images.sort(key=lambda image: (-image.miss_count, image.total_count))
            del self.worst_images[_WORST_IMAGE_COUNT:]
