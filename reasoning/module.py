"""The base class of the local and the global module."""

from typing import Any

import keras
from keras import layers, ops

from reasoning.config import Options
from visrel.layers.core import Tensor
from visrel.layers.fast_ops import WideDense


def create_normal_initializer() -> keras.Initializer:
    return keras.initializers.RandomNormal(stddev=0.01)


class ReasoningModule(layers.Layer):
    """Builds its weights in the constructor: `Reasoner` calls its methods, never `__call__`."""

    def __init__(self, options: Options, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.options = options
        self.built = True

    def build_dense(
        self,
        name: str,
        input_dim: int,
        output_dim: int,
        initializer: str | None = None,
        use_bias: bool = True,
    ) -> layers.Dense:
        kernel_initializer = initializer or create_normal_initializer()
        layer = WideDense(
            output_dim, None, use_bias, kernel_initializer, name=name, dtype=self.dtype_policy
        )
        with keras.name_scope(self.name):
            layer.build((None, input_dim))
        return layer

    def add_readout(self, feature_dim: int) -> None:
        self.classifier = self.build_dense("classifier", feature_dim, self.options.num_objects + 1)
        self.confidence = (
            self.build_dense("confidence", feature_dim, 1, use_bias=False)
            if self.options.attention
            else None
        )

    def apply_readout(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the float32 logits of each region, and their `(num_regions, 1)` confidence."""
        logits = ops.cast(self.classifier(features), "float32")
        if not self.confidence:
            return logits, ops.zeros_like(logits[:, :1])
        return logits, ops.cast(self.confidence(features), "float32")
