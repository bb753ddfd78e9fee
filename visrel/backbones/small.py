"""A backbone for synthetic scenes, small enough to train from scratch in a minute."""

import keras
from keras import ops

from visrel.backbones.ops import Shape, normalize_pixels, pad_spatially
from visrel.backbones.padding import compute_cell_mask, downsample_cell_mask, zero_padding_cells
from visrel.layers.core import Tensor, get_inherited_settings

_FILTERS_AND_STRIDES = ((16, 2), (32, 2), (48, 2), (64, 1))


@keras.saving.register_keras_serializable(package="visrel")
class SmallBackbone(keras.layers.Layer):
    """Four 3x3 convolutions with a receptive field of 31x31 pixels.

    Call arguments:
        pixels: `(batch_size, height, width, 3)` RGB from 0 to 255; -1 marks padding.

    Returns:
        `(batch_size, height / 8, width / 8, 64)` float32; the sizes are rounded up.
    """

    def build(self, pixels_shape: Shape) -> None:
        self._pixels_shape = tuple(pixels_shape)
        self.convs = []
        in_channels = 3
        for number, (filters, stride) in enumerate(_FILTERS_AND_STRIDES, start=1):
            conv = keras.layers.Conv2D(
                filters,
                3,
                stride,
                kernel_initializer="he_uniform",
                name=f"conv{number}",
                **get_inherited_settings(self),
            )
            conv.build((None, None, None, in_channels))
            self.convs.append(conv)
            in_channels = filters

    def call(self, pixels: Tensor) -> Tensor:
        cell_mask = compute_cell_mask(pixels, self._pixels_shape)
        feature_maps = normalize_pixels(pixels, self.compute_dtype)
        for conv in self.convs:
            feature_maps = zero_padding_cells(feature_maps, cell_mask)
            feature_maps = ops.relu(conv(pad_spatially(feature_maps, 1)))
            cell_mask = downsample_cell_mask(cell_mask, conv.strides[0])
        return ops.cast(zero_padding_cells(feature_maps, cell_mask), "float32")
