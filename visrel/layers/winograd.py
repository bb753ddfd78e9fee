"""Winograd's algorithm, which computes a 3x3 convolution with fewer multiplications.

Each input tile and the kernel are evaluated as polynomials at a few points along each axis. The
products at those points determine an output tile, so the convolution is one matmul per point.
"""

import keras
import numpy as np
import tensorflow as tf

from visrel.layers.core import Tensor

# Infinity is an additional point. 4x4 tiles need a quarter of the multiplications, and these points
# cause less rounding error than integers. bfloat16 is precise enough only for 2x2, which need 4/9.
_INTERPOLATION_POINTS = {tf.float32: (0, 0.625, -0.625, 1.5, -1.5), tf.bfloat16: (0, 1, -1)}


def convolve_winograd(feature_maps: Tensor, kernel: Tensor) -> Tensor:
    """Like `fast_ops.convolve_same`, for a `(3, 3, in_channels, out_channels)` kernel."""
    points = _INTERPOLATION_POINTS[kernel.dtype]
    tile_size = len(points) - 1
    batch_size, height, width, in_channels = keras.ops.shape(feature_maps)
    out_channels = kernel.shape[3]
    tile_rows, tile_columns = -(-height // tile_size), -(-width // tile_size)
    bottom_padding = tile_rows * tile_size + 1 - height
    right_padding = tile_columns * tile_size + 1 - width
    padded = tf.pad(feature_maps, [(0, 0), (1, bottom_padding), (1, right_padding), (0, 0)])
    cell_indices = tf.reshape(tf.range(tf.size(padded) // in_channels), tf.shape(padded)[:3])
    tile_origins = tf.reshape(cell_indices[:, :-2:tile_size, :-2:tile_size], (-1,))
    offsets = tf.range(tile_size + 2)[:, None] * tf.shape(padded)[2] + tf.range(tile_size + 2)
    tiles = tf.gather(
        tf.reshape(padded, (-1, in_channels)), tf.reshape(offsets, (-1, 1)) + tile_origins
    )

    products = tf.matmul(
        _transform_both_axes(np.linalg.inv(_build_vandermonde(points, tile_size + 2)).T, tiles),
        _transform_both_axes(_build_vandermonde(points, 3), kernel),
    )
    outputs = _transform_both_axes(_build_vandermonde(points, tile_size).T, products)
    outputs = tf.reshape(
        outputs, (tile_size, tile_size, batch_size, tile_rows, tile_columns, out_channels)
    )
    outputs = tf.reshape(
        tf.transpose(outputs, (2, 3, 0, 4, 1, 5)),
        (batch_size, tile_rows * tile_size, tile_columns * tile_size, out_channels),
    )
    return slice_from_origin(outputs, (batch_size, height, width, out_channels))


def slice_from_origin(values: Tensor, shape: tuple[Tensor | int, ...]) -> Tensor:
    """Equals `values[:shape[0], :shape[1], ...]`, whose gradient is many times slower."""
    return tf.slice(values, [0] * len(shape), shape)


def _build_vandermonde(points: tuple[float, ...], num_terms: int) -> np.ndarray:
    """The `(len(points) + 1, num_terms)` result evaluates a polynomial at `points` and infinity."""
    return np.vstack([np.vander(points, num_terms, increasing=True), np.eye(num_terms)[-1]])


def _transform_both_axes(matrix: np.ndarray, values: Tensor) -> Tensor:
    """Applies an `(m, n)` matrix to the rows and the columns of `n` by `n` tiles.

    Converts `(n * n, ..., channels)` values to `(m * m, -1, channels)`.
    """
    kronecker_product = tf.cast(np.kron(matrix, matrix), values.dtype)
    flat_outputs = tf.matmul(
        kronecker_product, tf.reshape(values, (kronecker_product.shape[1], -1))
    )
    return tf.reshape(flat_outputs, (kronecker_product.shape[0], -1, values.shape[-1]))
