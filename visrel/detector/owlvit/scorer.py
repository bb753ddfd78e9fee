"""Scores OWL-ViT tokens against class names, and stores an adapter inside another run's priors."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from data.sequence import Arrays
from data.vocabulary import extract_words
from visrel import checkpoint
from visrel.detector.owlvit import text
from visrel.detector.owlvit.adapter import build_adapter, compute_class_logits
from visrel.detector.owlvit.network import BASE
from visrel.detector.owlvit.tokens import TOKEN_SPECS
from visrel.inference.tracing import SIZE, call_unbatched, trace_function
from visrel.layers.core import Tensor
from visrel.model_definition import Run
from visrel.options import CountingOptions
from visrel.run_folder import find_checkpoint, require_model_name

ADAPTER_MODEL_NAME = "owlvit_adapter"
MAX_DETECTIONS = 30
NMS_IOU = 0.4
TEXT_SPEC = tf.TensorSpec((None, BASE.text_width))

_PRIOR_PREFIX = "adapter/"
_WEIGHT_PREFIX = "adapter_weights/"


def convert_to_pixels(token_boxes: Tensor, image_size: Tensor) -> Tensor:
    """Clips `(..., 4)` token boxes to the image, and scales them by its width and height."""
    return tf.clip_by_value(token_boxes, 0, 1) * tf.tile(image_size, [2])


def get_adapter_hidden_dim(priors: Arrays) -> int:
    """`priors` are those of an open-vocabulary run; see `read_adapter_priors`."""
    return len(priors[f"{_WEIGHT_PREFIX}from_features/bias"])


def assign_adapter_weights(adapter: keras.Model, priors: Arrays) -> None:
    """Loads the adapter that the `priors` of an open-vocabulary run contain."""
    for name, variable in checkpoint.get_model_variables(adapter).items():
        variable.assign(priors[_WEIGHT_PREFIX + name])


class TokenScorer:
    """OWL-ViT's class head, followed by `adapter` if there is one.

    Args:
        priors: the adapter run's priors. They contain text embeddings, so the text encoder is
            loaded only for other names.
    """

    def __init__(self, adapter: keras.Model | None = None, priors: Arrays | None = None) -> None:
        self._adapter = adapter
        self.default_classes: list[str] = priors["default_classes"].tolist() if priors else []
        self._stored_embeddings = (
            dict(zip(priors["text_names"].tolist(), priors["text_embeddings"], strict=True))
            if priors
            else {}
        )
        self.detect_in_tokens = trace_function(self.select_detections, TOKEN_SPECS, TEXT_SPEC, SIZE)

    @classmethod
    def from_run(cls, run: Run[Any]) -> TokenScorer:
        """`run` is an adapter run, or a run that was trained with `--open-vocabulary`."""
        if not any(key.startswith(_WEIGHT_PREFIX) for key in run.priors):
            return cls(run.model, run.priors)
        adapter = build_adapter(get_adapter_hidden_dim(run.priors))
        assign_adapter_weights(adapter, run.priors)
        priors = {
            key.removeprefix(_PRIOR_PREFIX): array
            for key, array in run.priors.items()
            if key.startswith(_PRIOR_PREFIX)
        }
        return cls(adapter, priors)

    def embed_names(self, names: Sequence[str]) -> np.ndarray:
        """Returns `(num_names, 512)` text embeddings."""
        keys = list(map(extract_words, names))
        new_keys = [key for key in keys if key not in self._stored_embeddings]
        embeddings = self._stored_embeddings | dict(
            zip(new_keys, text.embed_texts(new_keys), strict=True)
        )
        return np.array([embeddings[key] for key in keys], np.float32).reshape(-1, BASE.text_width)

    def compute_logits(self, tokens: dict[str, Tensor], text_embeddings: Tensor) -> Tensor:
        """Returns `(num_tokens, num_classes)`."""
        if self._adapter is None:
            return compute_class_logits(tokens, text_embeddings)
        inputs = tokens | {"text_embeddings": text_embeddings}
        return call_unbatched(self._adapter, inputs)["logits"]

    def select_detections(
        self, tokens: dict[str, Tensor], text_embeddings: Tensor, image_size: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the boxes, labels and scores after per-class NMS, in descending order."""
        probabilities = tf.sigmoid(self.compute_logits(tokens, text_embeddings))
        boxes, scores, labels, counts = tf.image.combined_non_max_suppression(
            tokens["boxes"][None, :, None],
            probabilities[None],
            max_output_size_per_class=MAX_DETECTIONS,
            max_total_size=MAX_DETECTIONS,
            iou_threshold=NMS_IOU,
            score_threshold=1e-4,
        )
        count = counts[0]
        boxes = convert_to_pixels(boxes[0, :count], image_size)
        return boxes, tf.cast(labels[0, :count], tf.int32), scores[0, :count]


def get_token_scorer(run: Run[Any]) -> TokenScorer:
    return run.get_or_create_resource(TokenScorer.from_run)


def read_adapter_priors(options: CountingOptions) -> Arrays:
    """Returns the priors through which an open-vocabulary run contains its adapter."""
    if not options.open_vocabulary:
        return {}
    run_directory, manifest, checkpoint_path = find_checkpoint(options.adapter_path)
    require_model_name(run_directory, manifest, ADAPTER_MODEL_NAME)
    priors = {_PRIOR_PREFIX + key: array for key, array in run_directory.read_priors().items()}
    with checkpoint.open_checkpoint(checkpoint_path) as file:
        return priors | {_WEIGHT_PREFIX + name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
