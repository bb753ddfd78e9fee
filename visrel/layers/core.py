"""Small layers and tensor operations that several models use."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from visrel.layers.precision import get_compute_dtype

type Tensor = tf.Tensor | keras.KerasTensor
"""An eager, graph or symbolic tensor."""


def get_inherited_settings(parent: keras.layers.Layer) -> dict[str, Any]:
    """Returns the keyword arguments for a sublayer of `parent`. Keras does not propagate them."""
    return {"dtype": parent.dtype_policy, "trainable": parent.trainable}


def iterate_nested_layers(layer: keras.layers.Layer) -> Iterator[keras.layers.Layer]:
    """Yields `layer` and, if it is a model, all layers and models that it contains."""
    yield layer
    for sublayer in layer.layers if isinstance(layer, keras.Model) else ():
        yield from iterate_nested_layers(sublayer)


def get_dtype_policy(precision: str) -> str:
    """Returns the policy of a layer that computes in `precision` and has float32 weights."""
    return "mixed_bfloat16" if precision == "bfloat16" else get_compute_dtype(precision)


@keras.saving.register_keras_serializable(package="visrel")
def compute_cross_entropy(labels: Tensor, logits: Tensor) -> Tensor:
    """Reduces `(..., num_classes)` logits to `(...)` losses. A label of -1 has a loss of 0."""
    one_hot_labels = ops.one_hot(ops.cast(labels, "int32"), ops.shape(logits)[-1])
    return -ops.sum(one_hot_labels * ops.log_softmax(logits), axis=-1)


def gather_rows(table: Tensor, ids: Tensor) -> Tensor:
    """Returns `table[ids]`, with zeros for an id of -1.

    A product with one-hot rows has a dense gradient, which optimizers apply in one pass.
    """
    row_count, *row_shape = table.shape
    one_hot_ids = ops.one_hot(ids, row_count, dtype=table.dtype)
    rows = ops.matmul(
        ops.reshape(one_hot_ids, (-1, row_count)), ops.reshape(table, (row_count, -1))
    )
    return ops.reshape(rows, (*ops.shape(ids), *row_shape))


@keras.saving.register_keras_serializable(package="visrel")
class PaddedEmbedding(keras.layers.Layer):
    """An embedding table that returns zeros for padding.

    Call arguments:
        ids: integers of any shape; -1 is padding. With `has_unknown`, the id `num_embeddings`
            selects an additional embedding for the unknown label.

    Returns:
        `(*ids.shape, embedding_dim)` floats.
    """

    def __init__(
        self, num_embeddings: int, embedding_dim: int, has_unknown: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.has_unknown = has_unknown

    def build(self, ids_shape: tuple[int | None, ...]) -> None:
        initializer = keras.initializers.RandomUniform(-0.05, 0.05)
        self.table = self.add_weight(
            (self.num_embeddings, self.embedding_dim), initializer, name="table"
        )
        if self.has_unknown:
            self.unknown = self.add_weight((1, self.embedding_dim), initializer, name="unknown")

    def call(self, ids: Tensor) -> Tensor:
        table = ops.concatenate([self.table, self.unknown]) if self.has_unknown else self.table
        return gather_rows(table, ids)


class Packing:
    """Converts between a padded batch and a flat tensor that contains only its valid rows.

    Args:
        valid_mask: `(batch_size, num_rows)` booleans; False marks padding.
    """

    def __init__(self, valid_mask: Tensor) -> None:
        self._shape = ops.shape(valid_mask)
        self._flat_indices = ops.nonzero(ops.reshape(valid_mask, (-1,)))[0]

    @property
    def image_indices(self) -> Tensor:
        """The `(num_valid_rows,)` batch index of each valid row."""
        return self._flat_indices // self._shape[1]

    def pack(self, padded: Tensor) -> Tensor:
        """Converts `(batch_size, num_rows, ...)` to `(num_valid_rows, ...)`."""
        return ops.take(ops.reshape(padded, (-1, *padded.shape[2:])), self._flat_indices, axis=0)

    def unpack(self, packed: Tensor) -> Tensor:
        """Converts `(num_valid_rows, ...)` to `(batch_size, num_rows, ...)`, padded with zeros."""
        batch_size, num_rows = self._shape
        flat_rows = ops.scatter(
            self._flat_indices[:, None], packed, (batch_size * num_rows, *packed.shape[1:])
        )
        return ops.reshape(flat_rows, (batch_size, num_rows, *packed.shape[1:]))


def apply_dropout(values: Tensor, rate: float) -> Tensor:
    """Adds a Dropout layer to a functional model, unless `rate` is 0."""
    return keras.layers.Dropout(rate, autocast=False)(values) if rate else values


@keras.saving.register_keras_serializable(package="visrel")
class ConstantTable(keras.layers.Layer):
    """Returns a constant array. Checkpoints omit it, because the run's priors restore it.

    Call arguments:
        dummy_input: any tensor. It only connects the layer to a functional model.
    """

    def __init__(self, shape: tuple[int, ...], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shape = shape
        self.values = self.add_weight(shape, "zeros", trainable=False, name="values")

    @classmethod
    def from_array(cls, array: np.ndarray, name: str) -> ConstantTable:
        table = cls(array.shape, name=name)
        table.values.assign(array)
        return table

    def call(self, dummy_input: Tensor) -> Tensor:
        return tf.identity(self.values.value)
