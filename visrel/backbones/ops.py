"""Operations that the backbones share: ImageNet normalization and PyTorch's conventions."""

import numpy as np
from keras import ops

from visrel.layers.core import Tensor
from visrel.layers.fast_ops import convolve_same

type Shape = tuple[int | None, ...]
"""A static tensor shape, with None for a dimension of unknown size."""

_IMAGENET_MEAN = 255 * np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STDDEV = 255 * np.array([0.229, 0.224, 0.225], np.float32)


def normalize_pixels(pixels: Tensor, dtype: str) -> Tensor:
    """Standardizes `(..., 3)` RGB values from 0 to 255 with ImageNet's channel statistics."""
    return ops.cast((ops.cast(pixels, "float32") - _IMAGENET_MEAN) / _IMAGENET_STDDEV, dtype)


def apply_convolution(feature_maps: Tensor, kernel: Tensor, stride: int = 1) -> Tensor:
    """Convolves with symmetric padding. TensorFlow's "same" padding is asymmetric at stride 2."""
    padding = kernel.shape[0] // 2
    if stride == 1:
        return convolve_same(feature_maps, kernel)
    if not padding:
        return convolve_same(ops.average_pool(feature_maps, 1, stride), kernel)
    return ops.conv(pad_spatially(feature_maps, padding), kernel, stride, "valid")


def pad_spatially(feature_maps: Tensor, padding: int) -> Tensor:
    """Zero-pads all four edges of `(batch_size, height, width, channels)` by `padding` cells."""
    return ops.pad(feature_maps, [(0, 0), (padding, padding), (padding, padding), (0, 0)])


def convert_torch_kernel(kernel: np.ndarray) -> np.ndarray:
    """Transposes `(out_channels, in_channels, height, width)` to Keras's kernel layout."""
    return kernel.transpose(2, 3, 1, 0)
