"""RoI max pooling of boxes from a feature map."""

import math
from typing import Any

import keras
import tensorflow as tf

from visrel.layers.core import Tensor

POOLED_SIZE = 7


@keras.saving.register_keras_serializable(package="visrel")
class WindowMaxima(keras.layers.Layer):
    """Computes the maximum of every window whose height and width are powers of two.

    Any rectangle is the union of four such windows, so `RoiMaxPool` reads four cells per bin,
    regardless of the bin's size.

    Args:
        max_box_size: the maximum height or width of a pooled box, in cells.

    Call arguments:
        feature_maps: `(batch_size, height, width, channels)`.

    Returns:
        `(batch_size, num_levels, num_levels, height, width, channels)`, indexed by the log2 of
        the window's height and width and by its top-left cell.
    """

    def __init__(self, max_box_size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.max_box_size = max_box_size

    def call(self, feature_maps: Tensor) -> Tensor:
        max_bin_size = self.max_box_size // POOLED_SIZE + 3
        num_levels = math.ceil(math.log2(max_bin_size))

        def compute_axis_maxima(values: Tensor, axis: int) -> list[Tensor]:
            maxima = [values]
            for level in range(num_levels - 1):
                # Values wrap around only into windows that cross the edge, which are never read.
                maxima.append(tf.maximum(maxima[-1], tf.roll(maxima[-1], -(2**level), axis)))
            return maxima

        window_maxima = tf.stack(
            [
                maxima
                for vertical_maxima in compute_axis_maxima(feature_maps, 1)
                for maxima in compute_axis_maxima(vertical_maxima, 2)
            ],
            axis=1,
        )
        batch_size, height, width, channels = keras.ops.shape(feature_maps)
        return tf.reshape(
            window_maxima, (batch_size, num_levels, num_levels, height, width, channels)
        )


@keras.saving.register_keras_serializable(package="visrel")
class RoiMaxPool(keras.layers.Layer):
    """The RoI pooling of Fast R-CNN, including its rounding of coordinates.

    Call arguments:
        maxima: the output of `WindowMaxima`.
        boxes: `(batch_size, num_boxes, 4)` float32 in the pixels of the backbone's input.

    Returns:
        `(batch_size, num_boxes, 7, 7, channels)`; a bin outside the feature map is 0.
    """

    def __init__(self, stride: int, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False})
        self.stride = stride

    def call(self, maxima: Tensor, boxes: Tensor) -> Tensor:
        batch_size, num_levels, _, height, width, channels = keras.ops.shape(maxima)
        cells = boxes / self.stride
        x1, y1, x2, y2 = tf.unstack(tf.sign(cells) * tf.floor(tf.abs(cells) + 0.5), axis=-1)
        row_level, row_starts, has_rows = _compute_bin_windows(y1, y2, height, num_levels)
        column_level, column_starts, has_columns = _compute_bin_windows(x1, x2, width, num_levels)
        image_index = tf.range(batch_size)[:, None, None, None]
        row_map_index = image_index * num_levels + row_level[..., None]
        map_index = row_map_index * num_levels + column_level[..., None, :]
        flat_maxima = tf.reshape(maxima, (-1, channels))
        top_left, top_right, bottom_left, bottom_right = (
            tf.gather(
                flat_maxima, (map_index * height + row[..., None]) * width + column[..., None, :]
            )
            for row in row_starts
            for column in column_starts
        )
        nonempty_mask = tf.cast(has_rows[..., None] & has_columns[..., None, :], maxima.dtype)
        pooled = tf.maximum(tf.maximum(top_left, top_right), tf.maximum(bottom_left, bottom_right))
        return pooled * nonempty_mask[..., None]


def _compute_bin_windows(
    first_cell: Tensor, last_cell: Tensor, axis_length: Tensor | int, num_levels: int
) -> tuple[Tensor, tuple[Tensor, Tensor], Tensor]:
    """Covers each bin with two windows along one axis.

    Returns:
        The windows' level, their two start indices, and whether the bin contains any cell. Each
        tensor is `(batch_size, num_boxes, 7)`.
    """
    # Dividing in float64 prevents the graph optimizer from multiplying by a rounded 1/7 instead.
    extent = tf.cast(tf.maximum(last_cell - first_cell + 1, 1), tf.float64)
    bin_size = tf.cast(extent / POOLED_SIZE, tf.float32)[..., None]
    edges = bin_size * tf.range(POOLED_SIZE + 1, dtype=tf.float32)
    start, stop = (
        tf.clip_by_value(tf.cast(first_cell[..., None] + offset, tf.int32), 0, axis_length)
        for offset in (tf.floor(edges[..., :-1]), tf.math.ceil(edges[..., 1:]))
    )
    window_sizes = 2 ** tf.range(num_levels)
    level = tf.reduce_sum(tf.cast((stop - start)[..., None] >= window_sizes[1:], tf.int32), axis=-1)
    window_starts = (
        tf.minimum(start, axis_length - 1),
        tf.maximum(stop - tf.gather(window_sizes, level), 0),
    )
    return level, window_starts, stop > start
