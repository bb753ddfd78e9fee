"""Runs the open-vocabulary model: from OWL-ViT tokens and class names to probabilities."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from PIL import Image

from data.sequence import Arrays
from data.store import Store
from reasoning.config import Options
from reasoning.inference import compute_probabilities
from reasoning.open_model import MATCH_COUNT
from visrel.detector.geometry import compute_pairwise_iou
from visrel.detector.owlvit.adapter import compute_class_logits
from visrel.detector.owlvit.scorer import TEXT_SPEC, convert_to_pixels, get_token_scorer
from visrel.detector.owlvit.tokens import TOKEN_SPECS, get_token_encoder
from visrel.inference.tracing import BOXES, LABELS, SIZE, call_unbatched, trace_function
from visrel.layers.core import Tensor
from visrel.model_definition import Run


def match_tokens(
    tokens: dict[str, Tensor],
    image_size: Tensor,
    boxes: Tensor,
    text_embeddings: Tensor,
    class_ids: Tensor,
) -> dict[str, Tensor]:
    """Returns the inputs of `build_open_model` for one image.

    It uses OWL-ViT's own logits, because the adapter scores whether a box is worth mentioning.
    """
    logits = compute_class_logits(tokens, text_embeddings)
    ious = compute_pairwise_iou(boxes, convert_to_pixels(tokens["boxes"], image_size))
    match_ious, indices = tf.math.top_k(ious, MATCH_COUNT)
    return {
        "boxes": boxes,
        "real": tf.ones(tf.shape(boxes)[:1], tf.int32),
        "class_ids": class_ids,
        "match_ious": match_ious,
        "match_logits": tf.gather(logits, indices),
    }


class OpenClassifier:
    def __init__(self, run: Run[Options]) -> None:
        self._run = run
        self.encoder = get_token_encoder(run.encoder_precision)
        specs = TOKEN_SPECS, SIZE, BOXES, TEXT_SPEC, LABELS
        self._match_tokens = trace_function(match_tokens, *specs)
        self._classify_tokens = trace_function(self.classify_tokens, *specs)

    def encode_classes(self, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the `text_embeddings` and `class_ids` arguments of `match_tokens`."""
        embeddings = get_token_scorer(self._run).embed_names(names)
        return embeddings, self._run.vocabulary.objects.find_ids(names)

    def classify_tokens(self, *arguments: Tensor) -> Tensor:
        """Takes the arguments of `match_tokens`, and returns `compute_probabilities`."""
        return compute_probabilities(call_unbatched(self._run.model, match_tokens(*arguments)))

    def classify_boxes(
        self, image: Image.Image, boxes: np.ndarray, class_names: Sequence[str]
    ) -> np.ndarray:
        classes = self.encode_classes(class_names)
        return self._classify_tokens(self.encoder.encode_image(image), image.size, boxes, *classes)

    def create_input_loader(self, store: Store) -> Callable[[int], Arrays]:
        """Returns a loader of `match_tokens` for a scene's boxes and the split's classes."""
        load_tokens = self.encoder.create_split_loader(store, self._run.cache)
        classes = self.encode_classes(store.vocabulary.objects)
        return lambda index: self._match_tokens(
            load_tokens(index), store[index].size, store[index].boxes, *classes
        )
