"""Features of the relative position of two boxes.

`pair_boxes` has shape `(num_pairs, 2, 4)`, with the subject first. `image_size` has shape
`(num_pairs, 2)`: the width and height, in the same unit.
"""

import keras
import tensorflow as tf

from visrel.layers.core import Packing, Tensor
from visrel.layers.pairs import compute_union_boxes, gather_endpoints

EXTENDED_GEOMETRY_DIM = 45

_MIN_BOX_SIZE = 1e-2


def _compute_box_sizes(boxes: Tensor) -> Tensor:
    return tf.maximum(boxes[..., 2:] - boxes[..., :2], _MIN_BOX_SIZE)


def _normalize_boxes(boxes: Tensor, reference_boxes: Tensor) -> Tensor:
    """Converts `boxes` to coordinates in which `reference_boxes` span -1 to 1."""
    origins = tf.tile(reference_boxes[:, :2], (1, 2))
    return 2 * (boxes - origins) / tf.tile(_compute_box_sizes(reference_boxes), (1, 2)) - 1


def compute_relative_location(pair_boxes: Tensor, image_size: Tensor) -> Tensor:
    """Returns `(num_pairs, 8)`: each box's offset over the other's size, and log size ratios."""
    offsets = pair_boxes[:, 0, :2] - pair_boxes[:, 1, :2]
    subject_sizes, object_sizes = tf.unstack(_compute_box_sizes(pair_boxes), axis=1)
    log_ratios = tf.math.log(subject_sizes / object_sizes)
    features = [offsets / object_sizes, -offsets / subject_sizes, log_ratios, -log_ratios]
    return tf.concat(features, axis=1)


def compute_extended_geometry(pair_boxes: Tensor, image_size: Tensor) -> Tensor:
    """Returns `(num_pairs, 45)` features of the boxes' positions, sizes and overlap.

    Positions are relative to the image, to the union box and to the other box.
    """
    box_sizes = _compute_box_sizes(pair_boxes)
    subject_boxes, object_boxes = tf.unstack(pair_boxes, axis=1)
    union_boxes = compute_union_boxes(pair_boxes)
    overlap_min = tf.reduce_max(pair_boxes[..., :2], axis=1)
    overlap_sizes = tf.reduce_min(pair_boxes[..., 2:], axis=1) - overlap_min
    overlap_areas = tf.reduce_prod(tf.nn.relu(overlap_sizes), axis=1, keepdims=True)
    areas = tf.reduce_prod(box_sizes, axis=2)
    image_boxes = tf.concat([0 * image_size, image_size], axis=1)
    features = [
        *(
            _normalize_boxes(boxes, reference_boxes)
            for boxes in (subject_boxes, object_boxes)
            for reference_boxes in (image_boxes, union_boxes)
        ),
        tf.asinh(_normalize_boxes(subject_boxes, object_boxes)),
        tf.asinh(_normalize_boxes(object_boxes, subject_boxes)),
        tf.asinh(compute_relative_location(pair_boxes, image_size)[:, :6]),
        *tf.unstack(tf.math.log(box_sizes / image_size[:, None]) / 2 + 1, axis=1),
        tf.math.log(box_sizes[..., 0] / box_sizes[..., 1]),
        *tf.unstack(tf.asinh(overlap_sizes[:, None] / box_sizes), axis=1),
        2 * overlap_areas / areas - 1,
        2 * overlap_areas / (tf.reduce_sum(areas, axis=1, keepdims=True) - overlap_areas),
        tf.asinh(10 * overlap_sizes / image_size),
    ]
    return tf.concat(features, axis=1)


def pack_pair_boxes(boxes: Tensor, pairs: Tensor, image_size: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `pair_boxes` and `image_size` for the valid pairs of a batch.

    Args:
        boxes: `(batch_size, num_boxes, 4)`.
        pairs: `(batch_size, num_pairs, 2)` box indices; -1 marks padding.
        image_size: `(batch_size, 2)` width and height.
    """
    packing = Packing(pairs[..., 0] >= 0)
    image_sizes = packing.pack(tf.broadcast_to(image_size[:, None], tf.shape(pairs)))
    return packing.pack(gather_endpoints(boxes, pairs)), tf.ensure_shape(image_sizes, (None, 2))


@keras.saving.register_keras_serializable(package="visrel")
class ExtendedGeometry(keras.layers.Layer):
    """Applies `compute_extended_geometry` to the result of `pack_pair_boxes`."""

    def call(self, boxes: Tensor, pairs: Tensor, image_size: Tensor) -> Tensor:
        return compute_extended_geometry(*pack_pair_boxes(boxes, pairs, image_size))

    def compute_output_spec(self, *_: Tensor) -> keras.KerasTensor:
        return keras.KerasTensor((None, EXTENDED_GEOMETRY_DIM))
