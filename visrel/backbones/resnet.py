"""ResNet-50, with the stride on each stage's first 3x3 convolution."""

from typing import Any

import keras
import numpy as np
from keras import ops

from visrel.backbones.ops import (
    Shape,
    apply_convolution,
    convert_torch_kernel,
    normalize_pixels,
    pad_spatially,
)
from visrel.backbones.padding import compute_cell_mask, downsample_cell_mask, zero_padding_cells
from visrel.hub import HubLayer, HubSource, ReadTensor
from visrel.layers.core import Tensor, get_inherited_settings
from visrel.layers.fast_ops import apply_with_nonempty_batch

_BLOCKS_PER_STAGE = (3, 4, 6, 3)
_NORM_EPSILON = 1e-5


class ConvBatchNorm(keras.layers.Layer):
    """A convolution followed by frozen batch normalization.

    The normalization's scale is applied to the kernel, which is much smaller than the output.
    """

    def __init__(
        self, kernel_size: int, in_channels: int, out_channels: int, stride: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.stride = stride
        kernel_shape = (kernel_size, kernel_size, in_channels, out_channels)
        self.kernel = self.add_weight(kernel_shape, "he_uniform", name="kernel")
        self.scale = self.add_weight((out_channels,), "ones", trainable=False, name="scale")
        self.offset = self.add_weight((out_channels,), "zeros", trainable=False, name="offset")

    def call(self, feature_maps: Tensor) -> Tensor:
        outputs = apply_convolution(feature_maps, self.kernel * self.scale, self.stride)
        return ops.add(outputs, self.offset)

    def assign_pretrained(self, read_tensor: ReadTensor, conv_name: str, norm_name: str) -> None:
        variance = read_tensor(f"{norm_name}.running_var")
        mean = read_tensor(f"{norm_name}.running_mean")
        scale = read_tensor(f"{norm_name}.weight") / np.sqrt(variance + _NORM_EPSILON)
        self.kernel.assign(convert_torch_kernel(read_tensor(f"{conv_name}.weight")))
        self.scale.assign(scale)
        self.offset.assign(read_tensor(f"{norm_name}.bias") - mean * scale)


class Bottleneck(keras.layers.Layer):
    """A residual block of 1x1, 3x3 and 1x1 convolutions, with `4 * filters` output channels."""

    def __init__(self, in_channels: int, filters: int, stride: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.stride = stride
        out_channels = 4 * filters
        conv_arguments = [
            (1, in_channels, filters, 1),
            (3, filters, filters, stride),
            (1, filters, out_channels, 1),
        ]
        settings = get_inherited_settings(self)
        with keras.name_scope(self.name):
            self.convs = [
                ConvBatchNorm(*arguments, name=f"conv{number}", **settings)
                for number, arguments in enumerate(conv_arguments, start=1)
            ]
            self.shortcut = None
            if in_channels != out_channels:
                self.shortcut = ConvBatchNorm(
                    1, in_channels, out_channels, stride, name="shortcut", **settings
                )

    def call(self, feature_maps: Tensor, cell_mask: Tensor | None = None) -> Tensor:
        conv1, conv2, conv3 = self.convs
        hidden = zero_padding_cells(ops.relu(conv1(feature_maps)), cell_mask)
        residual = conv3(ops.relu(conv2(hidden)))
        shortcut = self.shortcut(feature_maps) if self.shortcut else feature_maps
        return ops.relu(residual + shortcut)

    def assign_pretrained(self, read_tensor: ReadTensor, prefix: str) -> None:
        for number, conv in enumerate(self.convs, start=1):
            conv.assign_pretrained(read_tensor, f"{prefix}.conv{number}", f"{prefix}.bn{number}")
        if self.shortcut:
            self.shortcut.assign_pretrained(
                read_tensor, f"{prefix}.downsample.0", f"{prefix}.downsample.1"
            )


@keras.saving.register_keras_serializable(package="visrel")
class ResNet50(HubLayer):
    """The stem and the first `depth` stages.

    Call arguments:
        pixels: `(batch_size, height, width, 3)` RGB from 0 to 255; -1 marks padding.

    Returns:
        `(batch_size, height / stride, width / stride, channels)` float32; the sizes are rounded up.
    """

    source = HubSource("timm/resnet50.tv_in1k", "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa")

    def __init__(self, depth: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.depth = depth

    def build(self, pixels_shape: Shape) -> None:
        self._pixels_shape = tuple(pixels_shape)
        settings = get_inherited_settings(self)
        self.stem = ConvBatchNorm(7, 3, 64, 2, name="stem", **settings)
        self.blocks = []
        in_channels = 64
        for stage_index, block_count in enumerate(_BLOCKS_PER_STAGE[: self.depth]):
            for block_index in range(block_count):
                filters = 64 << stage_index
                stride = 2 if stage_index and not block_index else 1
                name = f"layer{stage_index + 1}_{block_index}"
                self.blocks.append(Bottleneck(in_channels, filters, stride, name=name, **settings))
                in_channels = 4 * filters

    def call(self, pixels: Tensor) -> Tensor:
        cell_mask = compute_cell_mask(pixels, self._pixels_shape)
        pixels = zero_padding_cells(normalize_pixels(pixels, self.compute_dtype), cell_mask)
        cell_mask = downsample_cell_mask(cell_mask, 2)
        feature_maps = zero_padding_cells(ops.relu(self.stem(pixels)), cell_mask)
        feature_maps = ops.max_pool(pad_spatially(feature_maps, 1), 3, 2)
        cell_mask = downsample_cell_mask(cell_mask, 2)
        for block in self.blocks:
            feature_maps = block(feature_maps, cell_mask)
            cell_mask = downsample_cell_mask(cell_mask, block.stride)
        return ops.cast(zero_padding_cells(feature_maps, cell_mask), "float32")

    def freeze_first_stage(self) -> None:
        self.stem.trainable = False
        for block in self.blocks[: _BLOCKS_PER_STAGE[0]]:
            block.trainable = False

    def assign_pretrained(self, read_tensor: ReadTensor) -> None:
        self.stem.assign_pretrained(read_tensor, "conv1", "bn1")
        for block in self.blocks:
            block.assign_pretrained(read_tensor, block.name.replace("_", "."))


@keras.saving.register_keras_serializable(package="visrel")
class ResNetTop(HubLayer):
    """The fourth stage, at stride 1, for `(num_crops, size, size, 1024)` crops of the third."""

    source = ResNet50.source

    def build(self, crops_shape: Shape) -> None:
        settings = get_inherited_settings(self)
        self.blocks = [
            Bottleneck(2048 if index else 1024, 512, 1, name=f"layer4_{index}", **settings)
            for index in range(_BLOCKS_PER_STAGE[3])
        ]

    def call(self, crops: Tensor) -> Tensor:
        return ops.cast(apply_with_nonempty_batch(self._apply_blocks, crops), "float32")

    def _apply_blocks(self, crops: Tensor) -> Tensor:
        for block in self.blocks:
            crops = block(crops)
        return crops

    def assign_pretrained(self, read_tensor: ReadTensor) -> None:
        for block in self.blocks:
            block.assign_pretrained(read_tensor, block.name.replace("_", "."))
