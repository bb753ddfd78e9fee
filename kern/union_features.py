"""Computes a pair's union box, its two box masks, and the branch that encodes the masks."""

import keras
import tensorflow as tf
from keras import layers, ops

from kern.layers import create_pytorch_initializers
from visrel.layers.core import Packing, Tensor
from visrel.layers.fast_ops import Conv, apply_with_nonempty_batch
from visrel.layers.pairs import compute_union_boxes, gather_endpoints

_MASK_SIZE = 27
_MIN_BOX_SIZE = 1e-6


def compute_pair_masks(pair_boxes: Tensor) -> Tensor:
    """Maps `(num_pairs, 2, 4)` boxes to `(num_pairs, 27, 27, 2)` masks over their union box.

    Each value is the fraction of a cell that the subject or the object covers.
    """
    union_boxes = compute_union_boxes(pair_boxes)[:, None]
    union_sizes = tf.maximum(union_boxes[..., 2:] - union_boxes[..., :2], _MIN_BOX_SIZE)
    origins = tf.tile(union_boxes[..., :2], (1, 1, 2))
    cell_boxes = (pair_boxes - origins) * _MASK_SIZE / tf.tile(union_sizes, (1, 1, 2))
    x1, y1, x2, y2 = tf.unstack(cell_boxes[:, None], 4, axis=-1)
    cells = tf.range(_MASK_SIZE, dtype=tf.float32)[:, None]

    def compute_coverage(start: Tensor, end: Tensor) -> Tensor:
        return tf.clip_by_value(cells + 1 - start, 0, 1) * tf.clip_by_value(end - cells, 0, 1)

    return compute_coverage(y1, y2)[:, :, None] * compute_coverage(x1, x2)[:, None]


@keras.saving.register_keras_serializable(package="kern")
class PairGeometry(keras.layers.Layer):
    """Returns `(batch_size, num_pairs, 4)` union boxes and `(num_valid_pairs, 27, 27, 2)` masks."""

    def call(self, boxes: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
        pair_boxes = gather_endpoints(boxes, pairs)
        union_boxes = compute_union_boxes(pair_boxes)
        return union_boxes, compute_pair_masks(Packing(pairs[..., 0] >= 0).pack(pair_boxes))


@keras.saving.register_keras_serializable(package="kern")
class _PaddedMaxPool(keras.layers.Layer):
    """3x3 max pooling with stride 2 and PyTorch's padding. The inputs may be negative."""

    def call(self, feature_maps: Tensor) -> Tensor:
        padded = ops.pad(feature_maps, [(0, 0), (1, 0), (1, 0), (0, 0)], constant_values=-1e30)
        return apply_with_nonempty_batch(lambda batch: ops.max_pool(batch, 3, 2), padded)


def apply_mask_branch(masks: Tensor, channel_count: int, dtype: str) -> Tensor:
    """Maps `(num_pairs, 27, 27, 2)` masks to `(num_pairs, 7, 7, channel_count)` feature maps.

    The batch normalization statistics cover only valid pairs, and are synchronized across replicas.
    """

    def apply_block(
        inputs: Tensor, block_number: int, filters: int, kernel_size: int, stride: int
    ) -> Tensor:
        conv = Conv(
            filters,
            kernel_size,
            strides=stride,
            activation="relu",
            name=f"conv{block_number}",
            dtype=dtype,
            **create_pytorch_initializers(kernel_size * kernel_size * inputs.shape[-1]),
        )
        batch_norm = layers.BatchNormalization(
            epsilon=1e-5,
            gamma_initializer=keras.initializers.RandomUniform(0, 1),
            synchronized=True,
            name=f"bn{block_number}",
            dtype=dtype,
        )
        return batch_norm(conv(inputs))

    feature_maps = apply_block(masks - 0.5, 1, channel_count // 2, kernel_size=7, stride=2)
    feature_maps = _PaddedMaxPool(dtype=dtype)(feature_maps)
    return apply_block(feature_maps, 2, channel_count, kernel_size=3, stride=1)
