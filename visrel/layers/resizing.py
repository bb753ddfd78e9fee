"""Resizes images and boxes for a backbone."""

import tensorflow as tf

from visrel.layers.core import Tensor

# Pillow resamples 8-bit images with fixed-point weights, in which this value represents 1.
_FIXED_POINT_ONE = 1 << 22


def compute_resize_scale(image_size: Tensor, short_side: int, long_side: int) -> Tensor:
    """Returns the float64 scale that resizes the shorter edge to `short_side`.

    The scale is reduced if the longer edge would exceed `long_side`. `image_size` is `(..., 2)`.
    """
    image_size = tf.cast(image_size, tf.float64)
    scale = short_side / tf.reduce_min(image_size, axis=-1)
    max_size = tf.reduce_max(image_size, axis=-1)
    return tf.where(tf.round(scale * max_size) > long_side, long_side / max_size, scale)


def resize_image(pixels: Tensor, scale: Tensor) -> Tensor:
    """Resizes `(height, width, 3)` bilinearly to float32, without antialiasing, as OpenCV does."""
    output_size = tf.cast(tf.round(tf.cast(tf.shape(pixels)[:2], tf.float64) * scale), tf.int32)
    # A backbone cannot compute a feature map from an image that is smaller than its stride.
    return tf.image.resize(pixels, tf.maximum(output_size, 32))


def scale_boxes(boxes: Tensor, scale: Tensor) -> Tensor:
    """Multiplies in float64 and rounds once, which decides the cell of an edge at a half-cell."""
    return tf.cast(tf.cast(boxes, tf.float64) * scale, tf.float32)


def _compute_step(input_size: Tensor, size: int) -> Tensor:
    # The graph optimizer would replace a plain division with a product by the rounded reciprocal.
    return tf.math.divide_no_nan(tf.cast(input_size, tf.float64), size)


def resize_nearest_like_pillow(pixels: Tensor, size: int) -> Tensor:
    """Resizes to `(size, size, 3)`, sampling exactly the same pixels as Pillow's NEAREST."""
    for axis in (0, 1):
        step = _compute_step(tf.shape(pixels)[axis], size)
        # Pillow accumulates its steps, and the rounding of that sum decides ties.
        centers = tf.cumsum(tf.concat([[step / 2], tf.fill([size - 1], step)], axis=0))
        pixels = tf.gather(pixels, tf.cast(centers, tf.int32), axis=axis)
    return tf.ensure_shape(pixels, (size, size, 3))


def resize_bicubic_like_pillow(pixels: Tensor, size: int) -> Tensor:
    """Resizes uint8 pixels to `(size, size, 3)`, with exactly the values of Pillow's BICUBIC.

    `tf.image.resize` rounds differently, which changes OWL-ViT's scores by several hundredths.
    """

    def transpose_if(image: Tensor, is_required: Tensor) -> Tensor:
        return tf.cond(is_required, lambda: tf.transpose(image, (1, 0, 2)), lambda: image)

    # Pillow rounds to 8 bits after each axis, so their order matters. This is its rule in 13.1.
    excess_height, excess_width, _ = tf.unstack(tf.shape(pixels) - size)
    is_height_first = excess_height > tf.maximum(2 * excess_width, 0)
    pixels = _resample_rows(transpose_if(pixels, ~is_height_first), size)
    pixels = _resample_rows(tf.transpose(pixels, (1, 0, 2)), size)
    return tf.ensure_shape(transpose_if(pixels, is_height_first), (size, size, 3))


def _resample_rows(pixels: Tensor, size: int) -> Tensor:
    """Resamples `(height, width, 3)` uint8 pixels to `(size, width, 3)`."""
    rows, weights = _compute_bicubic_taps(tf.shape(pixels)[0], size)

    def add_tap(tap: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
        values = tf.cast(tf.gather(pixels, tf.gather(rows, tap)), tf.int32)
        return tap + 1, total + values * tf.reshape(tf.gather(weights, tap), (size, 1, 1))

    initial_total = tf.fill((size, tf.shape(pixels)[1], 3), _FIXED_POINT_ONE // 2)
    tap_count = tf.shape(rows)[0]
    _, total = tf.while_loop(
        lambda tap, _: tap < tap_count, add_tap, (0, initial_total), parallel_iterations=1
    )
    levels = tf.truncatediv(tf.maximum(total, 0), _FIXED_POINT_ONE)
    return tf.cast(tf.minimum(levels, 255), tf.uint8)


def _compute_bicubic_taps(input_size: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Returns `(num_taps, size)` int32 input indices and fixed-point weights."""
    length, step = tf.cast(input_size, tf.float64), _compute_step(input_size, size)
    # The kernel widens when it downsamples, which is the antialiasing.
    kernel_scale = tf.maximum(step, 1)
    centers = (tf.range(size, dtype=tf.float64) + 0.5) * step
    taps = tf.range(tf.cast(4 * kernel_scale, tf.int32) + 1)
    indices = tf.floor(centers - 2 * kernel_scale + 0.5) + tf.cast(taps, tf.float64)[:, None]
    distances = tf.abs((indices - centers + 0.5) * (1 / kernel_scale))
    inner_weights = (1.5 * distances - 2.5) * distances * distances + 1
    outer_weights = (((distances - 5) * distances + 8) * distances - 4) * -0.5
    is_read = (distances < 2) & (indices >= 0) & (indices < length)
    weights = tf.where(distances < 1, inner_weights, outer_weights) * tf.cast(is_read, tf.float64)
    weights = weights / tf.reduce_sum(weights, axis=0) * _FIXED_POINT_ONE
    return (
        tf.clip_by_value(tf.cast(indices, tf.int32), 0, input_size - 1),
        tf.cast(weights + 0.5 * tf.sign(weights), tf.int32),
    )
