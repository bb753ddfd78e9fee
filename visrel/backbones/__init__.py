"""Networks that compute a feature map from RGB pixels (0 to 255).

This module describes them without importing TensorFlow, so that flags are validated early.
"""

from typing import Literal, NamedTuple

from data.errors import InputError

BackboneName = Literal["resnet", "vgg", "dinov2", "small"]


class FeatureLayerSpec(NamedTuple):
    """The layer that outputs the feature map, after `depth` stages, convolutions or blocks."""

    depth: int
    stride: int
    channels: int


# The first entry of each backbone is its default. ResNet's names are those of Keras 2.0. The
# name of VGG19's last convolution in a block is an alias for that of VGG16.
FEATURE_LAYERS: dict[str, dict[str, FeatureLayerSpec]] = {
    "resnet": {
        "activation_40": FeatureLayerSpec(3, 16, 1024),
        "activation_22": FeatureLayerSpec(2, 8, 512),
        "activation_49": FeatureLayerSpec(4, 32, 2048),
    },
    "vgg": {
        "block5_conv3": FeatureLayerSpec(13, 16, 512),
        "block5_conv4": FeatureLayerSpec(13, 16, 512),
        "block4_conv3": FeatureLayerSpec(10, 8, 512),
        "block4_conv4": FeatureLayerSpec(10, 8, 512),
        "block3_conv3": FeatureLayerSpec(7, 4, 256),
        "block3_conv4": FeatureLayerSpec(7, 4, 256),
    },
    "dinov2": {
        "block12": FeatureLayerSpec(12, 14, 384),
        "block9": FeatureLayerSpec(9, 14, 384),
        "block6": FeatureLayerSpec(6, 14, 384),
    },
    "small": {"conv4": FeatureLayerSpec(4, 8, 64)},
}


def find_feature_layer(backbone: str, layer: str | None = None) -> FeatureLayerSpec:
    """Returns the spec of `layer`, or of the backbone's default layer if `layer` is None."""
    specs = FEATURE_LAYERS[backbone]
    if layer is not None and layer not in specs:
        raise InputError(
            f"--cnn {backbone} has no layer {layer}. Expected one of {', '.join(specs)}."
        )
    return specs[layer or next(iter(specs))]
