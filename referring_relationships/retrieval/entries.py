"""Compresses an image's OWL-ViT tokens into an index entry, and scores names against entries."""

import hashlib

import keras
import numpy as np
import tensorflow as tf

from data.sequence import Arrays
from visrel.detector.owlvit.adapter import (
    CONTEXT_LAYER_NAMES,
    compute_context,
    compute_context_offsets,
)
from visrel.detector.owlvit.network import BASE
from visrel.detector.owlvit.scorer import TEXT_SPEC, TokenScorer
from visrel.detector.owlvit.tokens import TOKEN_SPECS, get_encoder_key
from visrel.inference.tracing import call_unbatched, trace_function
from visrel.layers.core import Tensor
from visrel.options import InferencePrecision

ENTRY_TOKEN_COUNT = 64

_VERSION = 1  # Increment this with any change to how entries are computed or stored.
_IMAGES_PER_CHUNK = 4  # Their float32 embeddings fit in the CPU's cache.


class EntryScorer(TokenScorer):
    """Splits the adapter into a part that is computed once per image, and a part for each name.

    An entry has the image's `size`, and these fields for its most object-like tokens, best first:
        embeddings, scales, biases: the adapter's logit without its context term is
            `embeddings @ text_embedding * scales + biases`.
        boxes, hidden, raw_biases: the inputs of the context term.
        default_labels, default_logits: the best of `default_classes`, for wildcards.
    """

    def __init__(self, adapter: keras.Model, priors: Arrays) -> None:
        super().__init__(adapter, priors)
        self._weights = adapter.get_weights()
        self._offset_layer, self._objectness_layer, *self._context_layers = (
            adapter.get_layer(name)
            for name in ("embedding_offset", "objectness", *CONTEXT_LAYER_NAMES)
        )
        hidden = self._objectness_layer.input
        self._hidden_model = keras.Model(adapter.input, adapter.output | {"hidden": hidden})
        self._default_embeddings = self.embed_names(self.default_classes)
        count = ENTRY_TOKEN_COUNT
        self.entry_dtype = np.dtype(
            [
                ("embeddings", "i1", (count, BASE.text_width)),
                ("hidden", "<f2", (count, hidden.shape[-1])),
                ("boxes", "<f4", (count, 4)),
                *((name, "<f4", count) for name in ("scales", "biases", "raw_biases")),
                ("default_logits", "<f4", count),
                ("default_labels", "<i4", count),
                ("size", "<f4", 2),
            ]
        )
        self._select_tokens = trace_function(self._compute_entry_fields, TOKEN_SPECS)
        self._add_context = trace_function(
            self._compute_logits_with_context,
            tf.TensorSpec((None, count, None)),
            TEXT_SPEC,
            tf.TensorSpec((None, count, hidden.shape[-1]), tf.float16),
            tf.TensorSpec((None, count, 4)),
            tf.TensorSpec((None, count)),
        )

    def compute_index_key(self, precision: InferencePrecision) -> str:
        """Hashes everything besides the image that determines an entry."""
        settings = _VERSION, *get_encoder_key(precision), self.entry_dtype.descr
        digest = hashlib.sha256(repr(settings).encode())
        for array in (*self._weights, self._default_embeddings):
            digest.update(array.tobytes())
        return digest.hexdigest()[:24]

    def compute_entry(self, tokens: Arrays, image_size: tuple[int, int]) -> np.ndarray:
        """Returns a zero-dimensional array of `entry_dtype`."""
        entry = np.empty((), self.entry_dtype)
        for name, values in (self._select_tokens(tokens) | {"size": image_size}).items():
            entry[name] = values
        return entry

    def compute_linear_logits(self, entries: np.ndarray, text_embeddings: np.ndarray) -> np.ndarray:
        """Returns `(num_entries, num_tokens, num_names)` logits without the context term."""
        logits = np.empty((len(entries), ENTRY_TOKEN_COUNT, len(text_embeddings)), np.float32)
        embeddings, columns = entries["embeddings"], np.ascontiguousarray(text_embeddings.T)
        for start in range(0, len(entries), _IMAGES_PER_CHUNK):
            chunk = slice(start, start + _IMAGES_PER_CHUNK)
            np.matmul(embeddings[chunk].astype(np.float32), columns, out=logits[chunk])
        return logits * entries["scales"][..., None] + entries["biases"][..., None]

    def add_context_offsets(
        self, entries: np.ndarray, text_embeddings: np.ndarray, linear_logits: np.ndarray
    ) -> np.ndarray:
        """Completes the result of `compute_linear_logits`."""
        fields = (entries[name] for name in ("hidden", "boxes", "raw_biases"))
        return self._add_context(linear_logits, text_embeddings, *fields)

    def _compute_entry_fields(self, tokens: dict[str, Tensor]) -> dict[str, Tensor]:
        inputs = tokens | {"text_embeddings": tf.constant(self._default_embeddings)}
        outputs = call_unbatched(self._hidden_model, inputs)
        logits, indices = tf.math.top_k(tf.reduce_max(outputs["logits"], 1), ENTRY_TOKEN_COUNT)
        selected = {name: tf.gather(rows, indices) for name, rows in (tokens | outputs).items()}
        hidden = selected["hidden"]
        embeddings = tf.cast(selected["embeddings"], tf.float32) + self._offset_layer(hidden)
        scales = tf.maximum(tf.reduce_max(tf.abs(embeddings), axis=1), 1e-6) / 127
        return {
            "embeddings": tf.round(embeddings / scales[:, None]),
            "scales": scales,
            "biases": selected["biases"] + self._objectness_layer(hidden)[:, 0],
            "boxes": tf.clip_by_value(selected["boxes"], 0, 1),
            "hidden": hidden,
            "raw_biases": selected["biases"],
            "default_labels": tf.argmax(selected["logits"], axis=1),
            "default_logits": logits,
        }

    def _compute_logits_with_context(
        self, logits: Tensor, text_embeddings: Tensor, hidden: Tensor, boxes: Tensor, biases: Tensor
    ) -> Tensor:
        hidden = tf.cast(hidden, tf.float32)
        # The context describes OWL-ViT's own logits, so the linear offsets are subtracted again.
        # Projecting the layer onto the names first avoids a full embedding for each token.
        kernel, bias = (
            tf.tensordot(weight.value, text_embeddings, [[-1], [1]])
            for weight in (self._offset_layer.kernel, self._offset_layer.bias)
        )
        raw_logits = logits - (hidden @ kernel + bias) - self._objectness_layer(hidden)
        context = compute_context(raw_logits, boxes, biases)
        return logits + compute_context_offsets(context, hidden, self._context_layers)
