"""Crops boxes from feature maps by bilinear sampling."""

from typing import Any

import keras
import tensorflow as tf

from visrel.layers.core import Packing, Tensor
from visrel.layers.roi_pool import POOLED_SIZE

SAMPLING_OP_NAME = "bilinear_sampling"
"""Identifies the sparse product in `crop_and_resize` for the conversion to ONNX."""


def crop_and_resize(
    feature_maps: Tensor,
    boxes: Tensor,
    image_indices: Tensor,
    crop_size: int,
    valid_sizes: Tensor | None = None,
    clamp: bool = False,
) -> Tensor:
    """Samples a grid of points in each box, from edge to edge. A point outside the map is 0.

    The sampling is one product with a sparse matrix. On a CPU, its gradient is summed in a
    deterministic order, unlike that of `tf.image.crop_and_resize`. The GPU kernel uses atomic
    additions, and requires `4 * num_boxes * crop_size**2 * channels` to be less than `2**31`.

    Args:
        feature_maps: `(batch_size, height, width, channels)`.
        boxes: `(num_boxes, 4)` float32 in cells, with cell centers at integer coordinates.
        image_indices: `(num_boxes,)`, the batch index of each box.
        valid_sizes: `(num_boxes, 2)`, the height and width of each box's map without padding.
        clamp: if True, a point outside the map reads the nearest edge cell instead.

    Returns:
        `(num_boxes, crop_size, crop_size, channels)` float32.
    """
    batch_size, height, width, channels = keras.ops.shape(feature_maps)
    valid_sizes = tf.stack([height, width])[None] if valid_sizes is None else valid_sizes
    rows, row_weights = _compute_interpolation_weights(
        boxes[:, 1], boxes[:, 3], crop_size, valid_sizes[:, :1], clamp
    )
    columns, column_weights = _compute_interpolation_weights(
        boxes[:, 0], boxes[:, 2], crop_size, valid_sizes[:, 1:], clamp
    )
    rows += tf.cast(image_indices, tf.int32)[:, None, None] * height
    cells = tf.reshape(rows[:, :, None, :, None] * width + columns[:, None, :, None], (-1,))
    weights = tf.reshape(row_weights[:, :, None, :, None] * column_weights[:, None, :, None], (-1,))
    sampling_matrix = tf.SparseTensor(
        tf.cast(tf.stack([tf.range(tf.size(cells)) // 4, cells], axis=1), tf.int64),
        weights,
        tf.cast([tf.size(cells) // 4, batch_size * height * width], tf.int64),
    )
    flat_features = tf.reshape(tf.cast(feature_maps, tf.float32), (-1, channels))
    samples = tf.sparse.sparse_dense_matmul(sampling_matrix, flat_features, name=SAMPLING_OP_NAME)
    return tf.reshape(samples, (-1, crop_size, crop_size, channels))


def _compute_interpolation_weights(
    start: Tensor, end: Tensor, crop_size: int, axis_length: Tensor, clamp: bool
) -> tuple[Tensor, Tensor]:
    """Returns each point's two neighboring cells along one axis, and their weights.

    Both results are `(num_boxes, crop_size, 2)`.
    """
    steps = tf.range(crop_size, dtype=tf.float32) / max(crop_size - 1, 1)
    # In this form the last point is exactly `end`, which may be exactly the last cell.
    points = tf.minimum(start[:, None] * (1 - steps) + end[:, None] * steps, end[:, None])
    is_inside = (points >= 0) & (points <= tf.cast(axis_length - 1, tf.float32))
    valid_mask = tf.cast(is_inside | clamp, tf.float32)
    lower = tf.floor(points)
    cells = tf.cast(lower, tf.int32)[..., None] + [0, 1]
    weights = tf.stack([1 - (points - lower), points - lower], axis=-1) * valid_mask[..., None]
    return tf.maximum(tf.minimum(cells, axis_length[..., None] - 1), 0), weights


@keras.saving.register_keras_serializable(package="visrel")
class RoiAlign(keras.layers.Layer):
    """Crops the valid boxes of a padded batch.

    Call arguments:
        feature_maps: `(batch_size, height, width, channels)`.
        boxes: `(batch_size, num_boxes, 4)` in the pixels of the backbone's input.
        valid_mask: `(batch_size, num_boxes)` booleans.

    Returns:
        `(num_valid_boxes, 7, 7, channels)`.
    """

    def __init__(self, stride: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.stride = stride

    def call(self, feature_maps: Tensor, boxes: Tensor, valid_mask: Tensor) -> Tensor:
        packing = Packing(valid_mask)
        return crop_and_resize(
            feature_maps, packing.pack(boxes) / self.stride, packing.image_indices, POOLED_SIZE
        )

    def compute_output_spec(self, feature_maps: Tensor, *_: Tensor) -> keras.KerasTensor:
        return keras.KerasTensor((None, POOLED_SIZE, POOLED_SIZE, feature_maps.shape[-1]))
