"""OWL-ViT behind the `Detector` interface."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from data.detections import Detections
from data.errors import InputError
from data.sequence import Arrays
from data.store import Store
from data.vocabulary import LabelMap
from visrel.cache import FeatureCache
from visrel.detector.owlvit.scorer import MAX_DETECTIONS, NMS_IOU, TokenScorer, get_token_scorer
from visrel.detector.owlvit.tokens import get_token_encoder
from visrel.inference.predictor import Detector
from visrel.inference.readable import Objects
from visrel.inference.tracing import get_image_size
from visrel.layers.core import Tensor
from visrel.model_definition import Run
from visrel.options import InferencePrecision
from visrel.results import InputImage

MAX_CLASSES = 5000
_MIN_SCORE = 0.005


def create_class_list(names: Sequence[str]) -> LabelMap:
    """Validates free-text class names. Blank and repeated names are dropped."""
    classes = LabelMap.from_distinct(names, "class")
    if not classes:
        raise InputError("The class list is empty. Give at least one class name.")
    if len(classes) > MAX_CLASSES:
        raise InputError(f"There are {len(classes):,} classes. The limit is {MAX_CLASSES:,}.")
    return classes


def get_default_classes(run: Run[Any]) -> LabelMap:
    """Returns the classes that `run` predicts unless the caller names others."""
    if run.options.is_open_vocabulary:
        return create_class_list(get_token_scorer(run).default_classes)
    return run.vocabulary.objects


class OwlVit(Detector):
    """Detects `class_names`, and drops the detections that score below `threshold`."""

    def __init__(
        self,
        scorer: TokenScorer,
        class_names: Sequence[str],
        threshold: float | None = None,
        precision: InferencePrecision = "float32",
    ) -> None:
        self.class_names = create_class_list(class_names)
        self._scorer = scorer
        self._threshold = _MIN_SCORE if threshold is None else threshold
        self.description = (
            f"OWL-ViT, scores from {self._threshold}, per-class NMS at IoU {NMS_IOU}, "
            f"the best {MAX_DETECTIONS}"
        )
        self._precision = precision
        self._encoder = get_token_encoder(precision)
        self._text_embeddings = scorer.embed_names(self.class_names)

    def load_weights(self) -> None:
        self._encoder.load_weights()

    def with_classes(self, class_names: Sequence[str]) -> OwlVit:
        return OwlVit(self._scorer, class_names, self._threshold, self._precision)

    def detect(self, image: InputImage) -> Detections:
        return self.detect_in_tokens(self._encoder.encode_image(image.content), image.content.size)

    def detect_in_pixels(self, pixels: Tensor) -> Objects:
        """Like `detect`, in a graph. Call `load_weights` before tracing it."""
        tokens, embeddings = self._encoder.encode_pixels(pixels), tf.constant(self._text_embeddings)
        objects = Objects(
            *self._scorer.select_detections(tokens, embeddings, get_image_size(pixels))
        )
        return objects.select(objects.scores >= self._threshold)

    def create_split_loader(
        self, store: Store, cache: FeatureCache | None
    ) -> Callable[[int], Detections]:
        load_tokens = self._encoder.create_split_loader(store, cache)
        return lambda index: self.detect_in_tokens(load_tokens(index), store[index].size)

    def detect_in_tokens(self, tokens: Arrays, image_size: tuple[int, int]) -> Detections:
        boxes, labels, scores = self._scorer.detect_in_tokens(
            tokens, self._text_embeddings, image_size
        )
        names = [self.class_names[label] for label in labels]
        return Detections(boxes, names, scores).select(scores >= self._threshold)
