"""ResNet-50 and VGG19 as Keras 2.0 defined them, for the weights in a released checkpoint."""

import itertools
from typing import Any, cast

import keras
import numpy as np
from keras import ops

from referring_relationships.config import Options
from visrel.backbones.ops import pad_spatially
from visrel.backbones.resnet import ConvBatchNorm
from visrel.hub import ReadTensor
from visrel.layers.core import Tensor, get_dtype_policy, get_inherited_settings

BGR_MEAN = np.array([103.939, 116.779, 123.68], np.float32)

_RESNET_STAGE_BLOCKS = {2: "abc", 3: "abcd", 4: "abcdef", 5: "abc"}
_VGG_CONV_COUNTS = {1: 2, 2: 2, 3: 4, 4: 4, 5: 4}
_NORM_EPSILON = 1e-3


@keras.saving.register_keras_serializable(package="referring_relationships")
class ReleasedBackbone(keras.layers.Layer):
    """Maps RGB pixels to features, like the other backbones. Sublayers have their Keras 2.0 names.

    Args:
        architecture: the value of `--released-backbone`.
        base_channels: the value of `--released-width`.
        endpoint: the number of stages for ResNet, or the name of the last convolution for VGG.
    """

    def __init__(
        self, architecture: str, base_channels: int, endpoint: int | str | None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.architecture = architecture
        self.base_channels = base_channels
        self.endpoint = endpoint

    @classmethod
    def from_options(cls, args: Options) -> ReleasedBackbone:
        architecture = str(args.released_backbone)
        endpoint = args.feat_map_layer if args.cnn == "vgg" else args.feature_layer.depth
        settings = {"trainable": args.finetune_cnn, "dtype": get_dtype_policy(args.precision)}
        return cls(architecture, args.released_width, endpoint, name="old", **settings)

    def build(self, pixels_shape: tuple[int | None, ...] | None) -> None:
        self.convs: dict[str, ConvBatchNorm] = {}
        if self.architecture == "vgg19":
            self._build_vgg()
        else:
            self._build_resnet()

    def _add_conv(
        self, name: str, kernel_size: int, in_channels: int, out_channels: int, stride: int = 1
    ) -> int:
        settings = get_inherited_settings(self)
        self.convs[name] = ConvBatchNorm(
            kernel_size, in_channels, out_channels, stride, name=name, **settings
        )
        return out_channels

    def _build_vgg(self) -> None:
        channels = 3
        for block, conv_count in _VGG_CONV_COUNTS.items():
            out_channels = self.base_channels * min(2 ** (block - 1), 8)
            for name in (f"block{block}_conv{index + 1}" for index in range(conv_count)):
                channels = self._add_conv(name, 3, channels, out_channels)
                if name == self.endpoint:
                    return

    def _build_resnet(self) -> None:
        # The stem's padding differs between Keras versions, so `_call_resnet` applies it.
        channels = self._add_conv("conv1", 7, 3, self.base_channels)
        stage_count = cast(int, self.endpoint)
        for stage, blocks in itertools.islice(_RESNET_STAGE_BLOCKS.items(), stage_count):
            inner_channels = self.base_channels << (stage - 2)
            for block in blocks:
                prefix, stride = f"res{stage}{block}_branch", 1 + (block == "a" and stage > 2)
                if block == "a":
                    self._add_conv(f"{prefix}1", 1, channels, 4 * inner_channels, stride)
                self._add_conv(f"{prefix}2a", 1, channels, inner_channels, stride)
                self._add_conv(f"{prefix}2b", 3, inner_channels, inner_channels)
                channels = self._add_conv(f"{prefix}2c", 1, inner_channels, 4 * inner_channels)

    def call(self, pixels: Tensor) -> Tensor:
        inputs = ops.cast(ops.cast(pixels, "float32")[..., ::-1] - BGR_MEAN, self.compute_dtype)
        call_network = self._call_vgg if self.architecture == "vgg19" else self._call_resnet
        return ops.cast(call_network(inputs), "float32")

    def _call_vgg(self, features: Tensor) -> Tensor:
        for index, (name, conv) in enumerate(self.convs.items()):
            if index and name[-1] == "1":
                features = ops.max_pool(features, 2)
            features = ops.relu(conv(features))
        return features

    def _call_resnet(self, features: Tensor) -> Tensor:
        convs, stem = self.convs, self.convs["conv1"]
        padding = "same"
        if self.architecture == "resnet-2.0.6":
            features, padding = pad_spatially(features, 3), "valid"
        features = ops.add(ops.conv(features, stem.kernel * stem.scale, 2, padding), stem.offset)
        features = ops.max_pool(ops.relu(features), 3, 2)
        for prefix in (name.removesuffix("2a") for name in convs if name.endswith("2a")):
            hidden = ops.relu(convs[f"{prefix}2b"](ops.relu(convs[f"{prefix}2a"](features))))
            shortcut = convs[f"{prefix}1"](features) if f"{prefix}1" in convs else features
            features = ops.relu(convs[f"{prefix}2c"](hidden) + shortcut)
        return features

    def assign_weights(self, read_tensor: ReadTensor) -> None:
        """`read_tensor` takes Keras 2.0 weight names, such as `bn2a_branch1/gamma`."""
        for name, conv in self.convs.items():
            conv.kernel.assign(read_tensor(f"{name}/kernel"))
            if self.architecture == "vgg19":
                conv.offset.assign(read_tensor(f"{name}/bias"))
                continue
            norm_name = "bn_conv1" if name == "conv1" else name.replace("res", "bn")
            variance = read_tensor(f"{norm_name}/moving_variance")
            scale = read_tensor(f"{norm_name}/gamma") / np.sqrt(variance + _NORM_EPSILON)
            mean = read_tensor(f"{norm_name}/moving_mean") - read_tensor(f"{name}/bias")
            conv.scale.assign(scale)
            conv.offset.assign(read_tensor(f"{norm_name}/beta") - mean * scale)
