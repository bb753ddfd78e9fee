"""MiniLM, a small sentence encoder, which embeds arbitrary class names."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import tokenizers
from keras import ops

from data.vocabulary import extract_words
from visrel.backbones.ops import Shape
from visrel.backbones.transformer import MLP, Attention, LayerNorm, Parameter, Transformer, gelu
from visrel.hub import HubSource
from visrel.knowledge.names import add_name_offsets
from visrel.layers.core import Tensor

_HIDDEN_DIM = 384
_NUM_HEADS, _NORM_EPSILON = 12, 1e-12
_ENCODER_LAYERS = [f"encoder.layer.{index}" for index in range(6)]
_PROJECTION_NAMES = ("self.query", "self.key", "self.value", "output.dense")
_FEED_FORWARD_NAMES = ("intermediate.dense", "output.dense")


class MiniLM(Transformer):
    """Maps unpadded `(num_names, num_tokens)` ids to `(num_names, 384)` mean hidden states."""

    source = HubSource(
        "sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
    )

    def build(self, token_ids_shape: Shape) -> None:
        for table, row_count in (("word", 30522), ("position", 512), ("token_type", 2)):
            self.declare(
                f"embeddings.{table}_embeddings.weight", Parameter, (row_count, _HIDDEN_DIM)
            )
        self.declare("embeddings.LayerNorm", LayerNorm, _HIDDEN_DIM, _NORM_EPSILON)
        mlp_dims = (_HIDDEN_DIM, 4 * _HIDDEN_DIM, _HIDDEN_DIM)
        for layer in _ENCODER_LAYERS:
            self.declare(
                f"{layer}.attention", Attention, _PROJECTION_NAMES, _HIDDEN_DIM, _NUM_HEADS
            )
            self.declare(
                f"{layer}.attention.output.LayerNorm", LayerNorm, _HIDDEN_DIM, _NORM_EPSILON
            )
            self.declare(layer, MLP, _FEED_FORWARD_NAMES, mlp_dims, gelu)
            self.declare(f"{layer}.output.LayerNorm", LayerNorm, _HIDDEN_DIM, _NORM_EPSILON)

    def call(self, token_ids: Tensor) -> Tensor:
        sublayers = self.parts
        word_table, position_table, type_table = (
            sublayers[f"embeddings.{table}_embeddings.weight"].value
            for table in ("word", "position", "token_type")
        )
        words = ops.take(word_table, token_ids, axis=0)
        states = words + position_table[: ops.shape(token_ids)[1]] + type_table[0]
        states = sublayers["embeddings.LayerNorm"](states)
        for layer in _ENCODER_LAYERS:
            states += sublayers[f"{layer}.attention"](states, states, states)
            states = sublayers[f"{layer}.attention.output.LayerNorm"](states)
            states = sublayers[f"{layer}.output.LayerNorm"](states + sublayers[layer](states))
        return ops.mean(states, axis=1)


@functools.cache
def _load_tokenizer_and_encoder() -> tuple[tokenizers.Tokenizer, MiniLM]:
    tokenizer = tokenizers.Tokenizer.from_file(str(MiniLM.source.download("tokenizer.json")))
    tokenizer.no_padding()
    return tokenizer, MiniLM.from_hub((None, None))


def encode_names(names: Sequence[str]) -> np.ndarray:
    """Returns `(num_names, 384)` L2-normalized vectors."""
    tokenizer, encoder = _load_tokenizer_and_encoder()
    token_ids = [tokenizer.encode(extract_words(name)).ids for name in names]
    # The encoder has no padding mask, so each batch contains sequences of one length.
    indices_by_length = defaultdict(list)
    for index, sequence in enumerate(token_ids):
        indices_by_length[len(sequence)].append(index)
    vectors = np.empty((len(names), _HIDDEN_DIM), np.float32)
    for indices in indices_by_length.values():
        vectors[indices] = encoder(np.array([token_ids[index] for index in indices], np.int32))
    # All words outside the encoder's vocabulary, such as most Chinese ones, become one token.
    unknown_id = tokenizer.token_to_id("[UNK]")
    vectors = add_name_offsets(vectors, names, np.array([unknown_id in ids for ids in token_ids]))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
