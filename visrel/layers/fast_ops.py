"""Convolutions and matrix products, in the forms that are fastest on a CPU."""

import functools
import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from visrel.layers.core import Tensor
from visrel.layers.winograd import convolve_winograd, slice_from_origin

type _GradientFunction = Callable[[Tensor], tuple[Tensor, Tensor]]

_MIN_WINOGRAD_CHANNELS = {tf.float32: 128, tf.bfloat16: 256}
_MIN_LARGE_KERNEL_ELEMENTS = 1 << 22
_IS_PORTABLE = ContextVar("is_portable", default=False)


def use_portable_operations() -> AbstractContextManager[object]:
    """Returns a context in which a traced graph does not depend on the host's hardware.

    It excludes Winograd's algorithm, which amplifies the rounding of TensorFloat-32 on a GPU.
    """
    return _IS_PORTABLE.set(True)


@functools.cache
def _is_winograd_suitable(dtype: tf.DType) -> bool:
    """False with a GPU or Intel's AMX, where multiplying is cheaper than rearranging tiles.

    Also false for bfloat16 unless oneDNN computes it, which requires AVX-512. TensorFlow's own
    matrix product truncates its result, and that bias accumulates over the three transforms.
    """
    if tf.config.get_visible_devices("GPU"):
        return False
    cpu_info = "".join(map(Path.read_text, Path("/proc").glob("cpuinfo")))
    uses_onednn = os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1" and "avx512vl" in cpu_info
    return dtype != tf.bfloat16 or (uses_onednn and "amx_bf16" not in cpu_info)


def convolve_same(feature_maps: Tensor, kernel: Tensor) -> Tensor:
    """Convolves at stride 1 with zero padding, which preserves the height and width.

    Args:
        feature_maps: `(batch_size, height, width, in_channels)`.
        kernel: `(kernel_size, kernel_size, in_channels, out_channels)`.
    """
    kernel = tf.identity(keras.ops.cast(kernel, feature_maps.dtype))
    if kernel.shape[:2] == (1, 1):
        return _convolve_pointwise(feature_maps, kernel)
    has_min_channels = min(kernel.shape[2:]) >= _MIN_WINOGRAD_CHANNELS[kernel.dtype]
    is_winograd_allowed = not _IS_PORTABLE.get() and _is_winograd_suitable(kernel.dtype)
    if kernel.shape[:2] == (3, 3) and has_min_channels and is_winograd_allowed:
        return convolve_winograd(feature_maps, kernel)
    return keras.ops.conv(feature_maps, kernel, padding="same")


@tf.custom_gradient
def _convolve_pointwise(feature_maps: Tensor, kernel: Tensor) -> tuple[Tensor, _GradientFunction]:
    """A 1x1 convolution fuses with the next operation, but its gradients are faster as matmuls."""

    def compute_gradients(upstream: Tensor) -> tuple[Tensor, Tensor]:
        in_channels, out_channels = kernel.shape[2:]
        flat_inputs = tf.reshape(feature_maps, (-1, in_channels))
        flat_upstream = tf.reshape(upstream, (-1, out_channels))
        input_gradient = tf.matmul(
            flat_upstream, tf.reshape(kernel, (in_channels, out_channels)), transpose_b=True
        )
        kernel_gradient = tf.matmul(flat_inputs, flat_upstream, transpose_a=True)
        return (
            tf.reshape(input_gradient, tf.shape(feature_maps)),
            tf.reshape(kernel_gradient, kernel.shape),
        )

    return tf.nn.conv2d(feature_maps, kernel, 1, "VALID"), compute_gradients


@tf.custom_gradient
def _matmul_large_kernel(inputs: Tensor, kernel: Tensor) -> tuple[Tensor, _GradientFunction]:
    def compute_gradients(upstream: Tensor) -> tuple[Tensor, Tensor]:
        # TensorFlow's gradient transposes the kernel, which takes four times as long as the matmul.
        input_gradient = tf.transpose(tf.matmul(kernel, upstream, transpose_b=True))
        return input_gradient, tf.matmul(inputs, upstream, transpose_a=True)

    # `ensure_shape` prevents fusing the matmul with a bias, which would copy the kernel.
    return tf.ensure_shape(tf.matmul(inputs, kernel), (None, kernel.shape[1])), compute_gradients


def apply_linear(values: Tensor, kernel: Tensor) -> Tensor:
    """Returns `values @ kernel` over any leading axes, as one matmul instead of a batched one."""
    kernel = keras.ops.cast(kernel, values.dtype)
    is_large = math.prod(kernel.shape) >= _MIN_LARGE_KERNEL_ELEMENTS
    matmul = _matmul_large_kernel if is_large else tf.matmul
    flat_outputs = matmul(tf.reshape(values, (-1, kernel.shape[0])), tf.identity(kernel))
    return keras.ops.reshape(flat_outputs, (*keras.ops.shape(values)[:-1], kernel.shape[1]))


def apply_with_nonempty_batch(function: Callable[[Tensor], Tensor], feature_maps: Tensor) -> Tensor:
    """Returns `function(feature_maps)`, even for an empty batch, where oneDNN's shape is wrong.

    A replica that receives only padding has an empty batch of regions.
    """
    if feature_maps.shape[0]:
        return function(feature_maps)
    batch_size, *example_shape = keras.ops.shape(feature_maps)
    # `tf.pad` would be fused into the convolution, which then ignores it on the batch axis.
    padding = tf.zeros((tf.maximum(1 - batch_size, 0), *example_shape), feature_maps.dtype)
    outputs = function(tf.concat([feature_maps, padding], axis=0))
    return slice_from_origin(outputs, (batch_size, *keras.ops.shape(outputs)[1:]))


@keras.saving.register_keras_serializable(package="visrel")
class Conv(keras.layers.Conv2D):
    """A `Conv2D` that uses `convolve_same`, accepts empty batches and pads 'same' by default."""

    def __init__(self, filters: int, kernel_size: int, **kwargs: Any) -> None:
        super().__init__(filters, kernel_size, **{"padding": "same"} | kwargs)

    def call(self, inputs: Tensor) -> Tensor:
        return apply_with_nonempty_batch(super().call, inputs)

    def convolution_op(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        is_size_preserving = self.padding == "same" and self.strides == (1, 1)
        return (convolve_same if is_size_preserving else super().convolution_op)(inputs, kernel)


@keras.saving.register_keras_serializable(package="visrel")
class WideDense(keras.layers.Dense):
    """A `Dense` layer that multiplies with `apply_linear`."""

    def call(self, inputs: Tensor) -> Tensor:
        products = apply_linear(inputs, self.kernel)
        return self.activation(keras.ops.add(products, self.bias) if self.use_bias else products)
