"""Builds the backbone that the flags select."""

from typing import Any

import keras

from data.errors import InputError
from visrel.backbones import find_feature_layer
from visrel.backbones.custom import CustomBackbone
from visrel.backbones.dinov2 import DINOv2
from visrel.backbones.resnet import ResNet50
from visrel.backbones.small import SmallBackbone
from visrel.backbones.vgg import VGG16
from visrel.layers.core import get_dtype_policy
from visrel.layers.precision import get_compute_dtype
from visrel.variants import get_variant, rename_weights

_PRETRAINED_BACKBONES = {"resnet": ResNet50, "vgg": VGG16, "dinov2": DINOv2}


def get_backbone_dtype_policy(precision: str, trainable: bool) -> str:
    """Trainable weights stay in float32. Frozen weights are cast once, not on every call."""
    return get_dtype_policy(precision) if trainable else get_compute_dtype(precision)


def build_backbone(
    name: str, layer: str | None = None, trainable: bool = False, precision: str = "float32"
) -> keras.layers.Layer:
    layer_kwargs = {
        "name": name,
        "trainable": trainable,
        "dtype": get_backbone_dtype_policy(precision, trainable),
    }
    if name == "small":
        return SmallBackbone(**layer_kwargs)
    return _PRETRAINED_BACKBONES[name](find_feature_layer(name, layer).depth, **layer_kwargs)


def build_selected_backbone(options: Any, layer: str | None, trainable: bool) -> keras.layers.Layer:
    """Builds the backbone of `options.variant` if it has one, and otherwise `options.cnn`."""
    build_network = get_variant(options).backbone
    if not build_network:
        return build_backbone(options.cnn, layer, trainable, options.precision)
    if options.cnn not in ("resnet", "small"):
        raise InputError(
            f"--variant {options.variant} replaces the backbone, which requires --cnn resnet or "
            "--cnn small to select its stride."
        )
    stride = find_feature_layer(options.cnn, layer).stride
    backbone = CustomBackbone(build_network(options), stride, name="custom")
    backbone.build((None, None, None, 3))
    rename_weights(backbone.weights, f"{options.variant}/backbone")
    if not trainable:
        backbone.trainable = False
    return backbone
