"""Converts heatmaps to boxes, in TensorFlow so that `predict` and the exports share the code."""

import tensorflow as tf

from visrel.layers.core import Tensor

# If no cell exceeds the threshold, this fraction of the peak replaces it, so there is still a box.
_FALLBACK_PEAK_FRACTION = 0.7


def convert_heatmaps_to_boxes(heatmaps: Tensor, threshold: Tensor) -> tuple[Tensor, Tensor]:
    """Computes the bounding box of each 8-connected component of cells above `threshold`.

    Args:
        heatmaps: `(num_queries, size, size)`.

    Returns:
        boxes: `(num_queries, max_components, 4)`, as fractions of the image's width and height.
        scores: `(num_queries, max_components)` component maxima in descending order; 0 is padding.
    """
    size = heatmaps.shape[-1]
    peak = tf.reduce_max(heatmaps, axis=(1, 2), keepdims=True)
    foreground = heatmaps > tf.where(peak > threshold, threshold, _FALLBACK_PEAK_FRACTION * peak)
    cell_ids = tf.range(1, size * size + 1, dtype=tf.float32)
    initial_labels = tf.where(foreground, tf.reshape(cell_ids, (size, size)), 0)
    labels = tf.reshape(_propagate_max_labels(initial_labels), (-1, size**2))

    root_ids = tf.where(labels == cell_ids, cell_ids, -1)
    max_components = tf.reduce_max(tf.math.count_nonzero(root_ids > 0, axis=1, dtype=tf.int32))
    component_ids = tf.math.top_k(root_ids, tf.maximum(max_components, 1)).values
    component_masks = component_ids[:, :, None] == labels[:, None]

    def reduce_component_max(values: Tensor) -> Tensor:
        return tf.reduce_max(tf.where(component_masks, values, 0), axis=2)

    x, y = (cell_ids - 1) % size, (cell_ids - 1) // size
    corners = [
        size - reduce_component_max(size - x),
        size - reduce_component_max(size - y),
        reduce_component_max(x + 1),
        reduce_component_max(y + 1),
    ]
    scores = reduce_component_max(tf.reshape(heatmaps, (-1, 1, size**2)))
    boxes = tf.where(scores[..., None] > 0, tf.stack(corners, axis=2) / size, 0)
    order = tf.argsort(scores, direction="DESCENDING", stable=True)
    return tf.gather(boxes, order, batch_dims=1), tf.gather(scores, order, batch_dims=1)


def _propagate_max_labels(initial_labels: Tensor) -> Tensor:
    """Assigns to each nonzero cell the maximum label in its connected component."""

    def propagate_once(labels: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        neighbor_max = tf.nn.max_pool2d(labels[..., None], 3, 1, "SAME")[..., 0]
        new_labels = tf.where(initial_labels > 0, neighbor_max, 0)
        has_changed = tf.reduce_any(new_labels != labels)
        return tf.ensure_shape(new_labels, initial_labels.shape), has_changed

    return tf.while_loop(lambda _, changed: changed, propagate_once, (initial_labels, True))[0]
