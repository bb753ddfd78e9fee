"""Adapts any Keras model to the interface of the built-in backbones."""

from typing import Any, Self

import keras
import tensorflow as tf
from keras import ops

from visrel.backbones.ops import Shape
from visrel.layers.core import Tensor


@keras.saving.register_keras_serializable(package="visrel")
class CustomBackbone(keras.layers.Layer):
    """Resizes the feature map of `network` to one cell per `stride` pixels.

    `network` runs in inference mode, because batch statistics would include the padding.

    Call arguments:
        pixels: `(batch_size, height, width, 3)` RGB from 0 to 255.

    Returns:
        `(batch_size, height / stride, width / stride, channels)` float32; the sizes are rounded up.
    """

    variant_part = "backbone network"

    def __init__(self, network: keras.Model, stride: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.network = network
        self.stride = stride

    def build(self, pixels_shape: Shape) -> None:
        self._channel_count = self.network(keras.KerasTensor(pixels_shape)).shape[-1]

    def call(self, pixels: Tensor) -> Tensor:
        feature_maps = self.network(ops.cast(pixels, "float32"), training=False)
        resized = tf.image.resize(feature_maps, -(-tf.shape(pixels)[1:3] // self.stride))
        return tf.ensure_shape(resized, self.compute_output_spec(pixels).shape)

    def compute_output_spec(self, pixels: Tensor) -> keras.KerasTensor:
        batch_size, *sizes, _ = pixels.shape
        cell_counts = (size and -(-size // self.stride) for size in sizes)
        return keras.KerasTensor((batch_size, *cell_counts, self._channel_count))

    def get_config(self) -> dict[str, Any]:
        network = keras.saving.serialize_keras_object(self.network)
        return super().get_config() | {"network": network, "stride": self.stride}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config | {"network": keras.saving.deserialize_keras_object(config["network"])})
