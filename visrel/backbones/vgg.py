"""VGG16's convolutional and fully connected layers."""

import math
from typing import Any

import keras
from keras import ops

from visrel.backbones.ops import Shape, convert_torch_kernel, normalize_pixels
from visrel.backbones.padding import compute_cell_mask, downsample_cell_mask, zero_padding_cells
from visrel.hub import HubLayer, HubSource, ReadTensor
from visrel.layers.core import Tensor, get_inherited_settings
from visrel.layers.fast_ops import Conv, apply_linear

SOURCE = HubSource("timm/vgg16.tv_in1k", "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f")

_FILTERS = (64, 64, 128, 128, 256, 256, 256, 512, 512, 512, 512, 512, 512)
_POOLING_INDICES = (2, 4, 7, 10)  # The convolutions that max pooling precedes.


@keras.saving.register_keras_serializable(package="visrel")
class VGG16(HubLayer):
    """The first `depth` convolutions, each with its ReLU.

    Call arguments:
        pixels: `(batch_size, height, width, 3)` RGB from 0 to 255; -1 marks padding.

    Returns:
        `(batch_size, height / stride, width / stride, channels)` float32; the sizes are rounded
        down.
    """

    source = SOURCE

    def __init__(self, depth: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.depth = depth

    def build(self, pixels_shape: Shape) -> None:
        self._pixels_shape = tuple(pixels_shape)
        self.convs = []
        in_channels = 3
        for number, filters in enumerate(_FILTERS[: self.depth], start=1):
            conv = Conv(filters, 3, name=f"conv{number}", **get_inherited_settings(self))
            conv.build((None, None, None, in_channels))
            self.convs.append(conv)
            in_channels = filters

    def call(self, pixels: Tensor) -> Tensor:
        cell_mask = compute_cell_mask(pixels, self._pixels_shape)
        feature_maps = normalize_pixels(pixels, self.compute_dtype)
        for index, conv in enumerate(self.convs):
            if index in _POOLING_INDICES:
                feature_maps = ops.max_pool(feature_maps, 2)
                cell_mask = downsample_cell_mask(cell_mask, 2, offset=1)
            feature_maps = ops.relu(conv(zero_padding_cells(feature_maps, cell_mask)))
        return ops.cast(zero_padding_cells(feature_maps, cell_mask), "float32")

    def assign_pretrained(self, read_tensor: ReadTensor) -> None:
        for index, conv in enumerate(self.convs):
            # The indices in the hub file also count the ReLU and pooling layers.
            pooling_count = sum(index >= pooling_index for pooling_index in _POOLING_INDICES)
            hub_name = f"features.{2 * index + pooling_count}"
            conv.kernel.assign(convert_torch_kernel(read_tensor(f"{hub_name}.weight")))
            conv.bias.assign(read_tensor(f"{hub_name}.bias"))


@keras.saving.register_keras_serializable(package="visrel")
class VGGDense(HubLayer):
    """One of VGG16's fully connected layers, without its ReLU.

    Args:
        fc_name: `fc6` or `fc7`.
        units: the output dimension. Below 4096, the layer loads only the first `units` units.

    Call arguments:
        inputs: `(..., 7, 7, channels)` for `fc6`, and `(..., input_dim)` for `fc7`.

    Returns:
        `(..., units)` float32.
    """

    source = SOURCE

    def __init__(self, fc_name: str, units: int = 4096, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.fc_name = fc_name
        self.units = units
        self._feature_axis_count = 3 if fc_name == "fc6" else 1

    def build(self, inputs_shape: tuple[int, ...]) -> None:
        input_dim = math.prod(inputs_shape[-self._feature_axis_count :])
        # Random initialization of 100 million weights, which are then overwritten, takes seconds.
        self.kernel = self.add_weight((input_dim, self.units), "zeros", name="kernel")
        self.bias = self.add_weight((self.units,), "zeros", name="bias")

    def call(self, inputs: Tensor) -> Tensor:
        outputs = apply_linear(ops.reshape(inputs, (-1, self.kernel.shape[0])), self.kernel)
        outputs = ops.cast(ops.add(outputs, self.bias), "float32")
        return ops.reshape(outputs, (*ops.shape(inputs)[: -self._feature_axis_count], self.units))

    def assign_pretrained(self, read_tensor: ReadTensor) -> None:
        hub_name = {"fc6": "pre_logits.fc1", "fc7": "pre_logits.fc2"}[self.fc_name]
        # TensorFlow's transpose is multithreaded, and several times faster than NumPy's.
        kernel = ops.transpose(read_tensor(f"{hub_name}.weight"), (2, 3, 1, 0))
        input_dim, units = self.kernel.shape
        self.kernel.assign(ops.reshape(kernel, (-1, kernel.shape[-1]))[:input_dim, :units])
        self.bias.assign(read_tensor(f"{hub_name}.bias")[:units])
