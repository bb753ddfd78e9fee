"""Region geometry, and cropping and pasting between a batch's regions and its feature maps."""

import functools

import tensorflow as tf

from visrel.layers.core import Packing, Tensor
from visrel.layers.roi_align import crop_and_resize

_EPSILON = 1e-14


def compute_relative_offsets(receivers: Tensor, senders: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `dx` and `dy` between the centers of `(..., 4)` boxes, and whether `|dx| >= |dy|`."""
    receiver_centers, sender_centers = (
        (boxes[..., :2] + boxes[..., 2:]) / 2 for boxes in (receivers, senders)
    )
    dx, dy = tf.unstack(sender_centers - receiver_centers, 2, axis=-1)
    return dx, dy, tf.abs(dx) >= tf.abs(dy)


def compute_neighbor_mask(valid_mask: Tensor) -> Tensor:
    """Returns `(batch_size, num_boxes, num_boxes)` booleans: for each box, the other valid ones."""
    return valid_mask[:, None] & ~tf.eye(tf.shape(valid_mask)[1], dtype=tf.bool)


class Regions:
    """The `num_regions` valid boxes of a padded batch, on feature maps that are padded to one size.

    Args:
        boxes: `(batch_size, num_boxes, 4)` in feature map cells, with cell centers at integers.
        valid_mask: `(batch_size, num_boxes)` booleans; False marks padding.
        grid: `(batch_size, 2)` int32 height and width of each feature map, without its padding.
        fractional: selects the paper's form, in which a crop clamps points outside the feature map
            to its border, and a paste weights each cell by the fraction that the box covers.
    """

    def __init__(
        self, boxes: Tensor, valid_mask: Tensor, grid: Tensor, crop_size: int, fractional: bool
    ) -> None:
        self.packing = Packing(valid_mask)
        self._boxes = boxes
        self._valid_mask = tf.cast(valid_mask, tf.float32)
        self._grid = tf.maximum(grid, 1)
        self._crop_size = crop_size
        self._fractional = fractional

    def crop_features(self, feature_maps: Tensor) -> Tensor:
        """Returns `(num_regions, crop_size, crop_size, channels)` patches."""
        boxes, image_indices = self.packing.pack(self._boxes), self.packing.image_indices
        map_sizes = tf.gather(self._grid, image_indices)
        patches = crop_and_resize(
            feature_maps, boxes, image_indices, self._crop_size, map_sizes, clamp=self._fractional
        )
        return tf.cast(patches, feature_maps.dtype)

    def paste_mean(self, patches: Tensor) -> Tensor:
        """Returns `(batch_size, height, width, channels)`: the mean of the patches on each cell.

        Pasting is separable, so two matrix products replace one feature map per region.
        """
        row_weights, column_weights, coverage = (
            tf.cast(weights, patches.dtype) for weights in self._paste_weights
        )
        batch_size, height, _ = tf.unstack(tf.shape(row_weights))
        channels = patches.shape[-1]
        pasted_rows = tf.matmul(column_weights[:, :, None], self.packing.unpack(patches))
        width = tf.shape(pasted_rows)[3]
        total = tf.matmul(row_weights, tf.reshape(pasted_rows, (batch_size, -1, width * channels)))
        return tf.reshape(total, (batch_size, height, width, channels)) / coverage[..., None]

    @functools.cached_property
    def _paste_weights(self) -> tuple[Tensor, Tensor, Tensor]:
        """The row weights, the column weights, and the total weight of each cell.

        Their shapes are `(batch_size, height, num_boxes * crop_size)`,
        `(batch_size, num_boxes, width, crop_size)` and `(batch_size, height, width)`.
        """
        x1, y1, x2, y2 = tf.unstack(self._boxes[..., None], 4, axis=2)
        row_weights = self._compute_axis_weights(y1, y2, 0) * self._valid_mask[..., None, None]
        column_weights = self._compute_axis_weights(x1, x2, 1)
        axis_sums = (tf.reduce_sum(weights, axis=3) for weights in (row_weights, column_weights))
        coverage = tf.matmul(*axis_sums, transpose_a=True)
        row_weights = tf.reshape(
            tf.transpose(row_weights, (0, 2, 1, 3)), (*tf.unstack(tf.shape(coverage))[:2], -1)
        )
        return row_weights, column_weights, tf.maximum(coverage, _EPSILON)

    def _compute_axis_weights(self, start: Tensor, end: Tensor, axis: int) -> Tensor:
        """Returns `(batch_size, num_boxes, num_cells, crop_size)` weights of patch positions."""
        cells = self._list_cell_centers(axis)
        if self._fractional:
            coverage = tf.nn.relu(tf.minimum(end, cells + 0.5) - tf.maximum(start, cells - 0.5))
        else:
            coverage = tf.cast((start <= cells) & (cells <= tf.maximum(end, start)), tf.float32)
        fraction = tf.clip_by_value((cells - start) / tf.maximum(end - start, _EPSILON), 0, 1)
        points = fraction * (self._crop_size - 1)
        return _compute_interpolation_weights(points, self._crop_size) * coverage[..., None]

    def _list_cell_centers(self, axis: int) -> Tensor:
        return tf.range(tf.reduce_max(self._grid[:, axis]), dtype=tf.float32)

    @functools.cached_property
    def cell_mask(self) -> Tensor:
        """`(batch_size, height, width, 1)`: 1 on each image's feature map, and 0 on its padding."""
        grid = tf.cast(self._grid, tf.float32)
        rows, columns = (self._list_cell_centers(axis) < grid[:, axis, None] for axis in (0, 1))
        return tf.cast(rows[:, :, None] & columns[:, None], tf.float32)[..., None]

    def resize_to_grid(self, feature_map: Tensor) -> Tensor:
        """Resizes `(height, width, channels)` to each image's grid, as TensorFlow 1 did."""

        def compute_weights(axis: int) -> Tensor:
            source_size = feature_map.shape[axis]
            target_sizes = tf.cast(self._grid[:, axis, None], tf.float32)
            points = self._list_cell_centers(axis) * source_size / target_sizes
            points = tf.minimum(points, source_size - 1)
            return tf.cast(_compute_interpolation_weights(points, source_size), feature_map.dtype)

        return tf.matmul(
            compute_weights(1)[:, None], tf.einsum("iyr,rxc->iyxc", compute_weights(0), feature_map)
        )


def _compute_interpolation_weights(points: Tensor, length: int) -> Tensor:
    """Returns the `(..., length)` linear interpolation weights of `points` on one axis."""
    return tf.nn.relu(1 - tf.abs(points[..., None] - tf.range(length, dtype=tf.float32)))
