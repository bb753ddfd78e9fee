"""Computes the union box and the spatial cues of a pair of boxes.

Boxes are in the pixels of the original image. `pair_boxes` has shape `(num_pairs, 2, 4)`, with the
subject first, and `image_size` has shape `(num_pairs, 2)`: width and height.
"""

from typing import Any

import keras
import tensorflow as tf

from visrel.layers.core import Tensor
from visrel.layers.pair_geometry import (
    EXTENDED_GEOMETRY_DIM,
    compute_extended_geometry,
    compute_relative_location,
    pack_pair_boxes,
)
from visrel.layers.pairs import compute_union_boxes, gather_endpoints
from visrel.layers.resizing import compute_resize_scale, scale_boxes

MASK_SIZE = 32
_UNION_MARGIN = 10


def compute_expanded_unions(pair_boxes: Tensor, image_size: Tensor) -> Tensor:
    """Returns the `(..., 4)` unions of `(..., 2, 4)` boxes, with a margin, clipped to the image."""
    unions = compute_union_boxes(pair_boxes) + _UNION_MARGIN * tf.constant([-1.0, -1.0, 1.0, 1.0])
    return tf.clip_by_value(unions, 0, tf.concat([image_size, image_size], axis=-1) + 0 * unions)


def compute_dual_masks(pair_boxes: Tensor, image_size: Tensor) -> Tensor:
    """Returns `(num_pairs, 32, 32, 2)` masks of the image cells that each box overlaps."""
    cells_per_pixel = MASK_SIZE / tf.cast(tf.tile(image_size, (1, 2))[:, None], tf.float64)
    cell_boxes = tf.cast(pair_boxes, tf.float64) * cells_per_pixel
    x1, y1, x2, y2 = tf.unstack(cell_boxes[:, None], axis=-1)
    cells = tf.range(MASK_SIZE, dtype=tf.float64)[:, None]
    row_mask = (tf.floor(y1) <= cells) & (cells < tf.math.ceil(y2))
    column_mask = (tf.floor(x1) <= cells) & (cells < tf.math.ceil(x2))
    return tf.cast(row_mask[:, :, None] & column_mask[:, None], tf.float32)


_SPATIAL_CUES = {1: compute_relative_location, 2: compute_dual_masks, 3: compute_extended_geometry}
_SPATIAL_CUE_SHAPES = {1: (8,), 2: (MASK_SIZE, MASK_SIZE, 2), 3: (EXTENDED_GEOMETRY_DIM,)}


@keras.saving.register_keras_serializable(package="dsr")
class SpatialCue(keras.layers.Layer):
    """Computes the spatial cue that `loc_type` selects, with one row per valid pair.

    Call arguments:
        boxes: `(batch_size, num_boxes, 4)`.
        pairs: `(batch_size, num_pairs, 2)` box indices; -1 marks padding.
        image_size: `(batch_size, 2)` width and height.
    """

    def __init__(self, loc_type: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.loc_type = loc_type

    def call(self, boxes: Tensor, pairs: Tensor, image_size: Tensor) -> Tensor:
        return _SPATIAL_CUES[self.loc_type](*pack_pair_boxes(boxes, pairs, image_size))

    def compute_output_spec(self, *_: Tensor) -> keras.KerasTensor:
        return keras.KerasTensor((None, *_SPATIAL_CUE_SHAPES[self.loc_type]))


@keras.saving.register_keras_serializable(package="dsr")
class ScaledRegions(keras.layers.Layer):
    """Returns the boxes and the pairs' union boxes in the pixels of the resized image."""

    def __init__(self, short_side: int, long_side: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.short_side = short_side
        self.long_side = long_side

    def call(self, boxes: Tensor, pairs: Tensor, image_size: Tensor) -> tuple[Tensor, Tensor]:
        scale = compute_resize_scale(tf.maximum(image_size, 1), self.short_side, self.long_side)
        scale = scale[:, None, None]
        union_boxes = compute_expanded_unions(gather_endpoints(boxes, pairs), image_size[:, None])
        return scale_boxes(boxes, scale), scale_boxes(union_boxes, scale)


@keras.saving.register_keras_serializable(package="dsr")
class RowConcatenation(keras.layers.Layer):
    """Appends flattened `(batch_size, num_boxes, dim)` box features to `(num_rows, dim)` rows."""

    def call(self, rows: Tensor, box_features: Tensor) -> Tensor:
        return tf.concat([rows, tf.reshape(box_features, (-1, box_features.shape[-1]))], axis=0)


@keras.saving.register_keras_serializable(package="dsr")
class RowSplit(keras.layers.Layer):
    """Inverts `RowConcatenation` for rows of any width. `box_features` supplies only a shape."""

    def call(self, rows: Tensor, box_features: Tensor) -> tuple[Tensor, Tensor]:
        batch_size, box_count, _ = keras.ops.shape(box_features)
        split_index = tf.shape(rows)[0] - batch_size * box_count
        box_shape = batch_size, box_count, rows.shape[-1]
        return rows[:split_index], tf.reshape(rows[split_index:], box_shape)
