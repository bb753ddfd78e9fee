"""TensorFlow operations and layers on pairs of boxes."""

from collections.abc import Callable

import keras
import tensorflow as tf
from keras import ops

from visrel.layers.core import Packing, Tensor

_register_layer = keras.saving.register_keras_serializable(package="visrel")


def list_ordered_pairs(num_boxes: Tensor | int) -> Tensor:
    """Returns all `(num_boxes * (num_boxes - 1), 2)` pairs of distinct indices, in sorted order."""
    return tf.cast(tf.where(~tf.eye(num_boxes, dtype=tf.bool)), tf.int32)


def gather_endpoints(box_values: Tensor, pairs: Tensor) -> Tensor:
    """Gathers `(batch_size, num_boxes, ...)` values into `(batch_size, num_pairs, 2, ...)`.

    A padding pair, whose indices are -1, reads the first box.
    """
    return tf.gather(box_values, tf.maximum(pairs, 0), batch_dims=1)


def compute_union_boxes(pair_boxes: Tensor) -> Tensor:
    """Returns the `(..., 4)` box that encloses each pair of `(..., 2, 4)` boxes."""
    return tf.concat(
        [tf.reduce_min(pair_boxes[..., :2], -2), tf.reduce_max(pair_boxes[..., 2:], -2)], -1
    )


def map_pairs_in_chunks(
    function: Callable[[Tensor], Tensor], pairs: Tensor, chunk_size: int, output_dim: int | Tensor
) -> Tensor:
    """Applies `function` to `chunk_size` pairs at a time, which bounds its memory use.

    (i, j) and (j, i) are put in the same chunk, so their union features can be computed once.

    Returns:
        `(num_pairs, output_dim)` float32, in the order of `pairs`.
    """
    min_index, max_index = tf.reduce_min(pairs, axis=1), tf.reduce_max(pairs, axis=1)
    order = tf.argsort(max_index * (max_index + 1) // 2 + min_index, stable=True)
    sorted_pairs = tf.gather(pairs, order)
    chunk_count = -(-tf.shape(pairs)[0] // chunk_size)

    def process_chunk(index: Tensor, outputs: tf.TensorArray) -> tuple[Tensor, tf.TensorArray]:
        chunk = sorted_pairs[index * chunk_size : (index + 1) * chunk_size]
        # An ONNX loop can collect only outputs of equal shape.
        paddings = [(0, chunk_size - tf.shape(chunk)[0]), (0, 0)]
        return index + 1, outputs.write(index, tf.pad(function(chunk), paddings))

    def process_all_chunks() -> Tensor:
        shape = chunk_size, output_dim if isinstance(output_dim, int) else None
        outputs = tf.TensorArray(tf.float32, chunk_count, element_shape=shape)
        _, outputs = tf.while_loop(
            lambda index, _: index < chunk_count, process_chunk, (0, outputs), parallel_iterations=1
        )
        sorted_outputs = tf.reshape(outputs.stack(), (-1, output_dim))
        return tf.gather(sorted_outputs, tf.math.invert_permutation(order))

    return tf.cond(chunk_count > 0, process_all_chunks, lambda: tf.zeros((0, output_dim)))


@_register_layer
class Pack(keras.layers.Layer):
    """Removes padding: converts `(batch_size, num_rows, ...)` to `(num_valid_rows, ...)`.

    `valid_mask` is `(batch_size, num_rows)` booleans.
    """

    def call(self, padded: Tensor, valid_mask: Tensor) -> Tensor:
        return Packing(valid_mask).pack(padded)


@_register_layer
class Unpack(keras.layers.Layer):
    """The inverse of `Pack`. Padding rows are zero."""

    def call(self, packed: Tensor, valid_mask: Tensor) -> Tensor:
        return Packing(valid_mask).unpack(packed)


@_register_layer
class PairEndpoints(keras.layers.Layer):
    """Concatenates the features of the two boxes of each valid pair.

    Call arguments:
        box_features: `(batch_size, num_boxes, feature_dim)`.
        pairs: `(batch_size, num_pairs, 2)` box indices; -1 is padding.

    Returns:
        `(num_valid_pairs, 2 * feature_dim)`.
    """

    def call(self, box_features: Tensor, pairs: Tensor) -> Tensor:
        batch_size, num_boxes, feature_dim = ops.shape(box_features)
        flat_indices = Packing(pairs[..., 0] >= 0).pack(
            pairs + num_boxes * ops.arange(batch_size)[:, None, None]
        )
        flat_features = ops.reshape(box_features, (-1, feature_dim))
        return ops.reshape(ops.take(flat_features, flat_indices, 0), (-1, 2 * feature_dim))
