"""The local module: a spatial memory that regions update in parallel and convolutions read."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import layers, ops

from reasoning.config import Options
from reasoning.module import ReasoningModule, create_normal_initializer
from reasoning.regions import Regions
from visrel.layers.core import Tensor
from visrel.layers.fast_ops import Conv, apply_linear, apply_with_nonempty_batch, convolve_same


class LocalModule(ReasoningModule):
    """Has a `(batch_size, height, width, memory_dim)` memory. Region tensors have no padding.

    Args:
        cross_dim: the size of the cross-fed features, or 0 if there are none.
    """

    def __init__(self, options: Options, crop_channels: int, cross_dim: int, **kwargs: Any) -> None:
        super().__init__(options, **kwargs)
        dim = options.memory_dim
        memory_shape = options.init_height, options.init_width, dim
        self.memory_init = self.add_weight(memory_shape, "zeros", name="memory_init")
        kernel_sizes = [options.context_first_kernel]
        kernel_sizes += [options.context_kernel] * (options.context_layers - 1)
        self.context_convs = [
            self._build_conv(f"context{depth}", kernel_size, dim, dim, "he_normal")
            for depth, kernel_size in enumerate(kernel_sizes, start=1)
        ]
        input_dims = [options.crop_size**2 * dim] + [options.fc_dim] * (options.fc_layers - 1)
        self.fc_layers = [
            self.build_dense(f"fc{depth}", input_dim, options.fc_dim, "he_normal")
            for depth, input_dim in enumerate(input_dims, start=1)
        ]
        self.add_readout(options.fc_dim)

        class_count = options.num_objects + 1
        self.fuse_features = self._build_conv("fuse_features", 1, crop_channels, dim)
        self.fuse_logits = self.build_dense("fuse_logits", class_count, dim, use_bias=False)
        self.fuse_cross_features = (
            self.build_dense("fuse_fed", cross_dim, dim, use_bias=False) if cross_dim else None
        )
        self.input_convs = [
            self._build_conv(f"input{depth}", options.input_kernel or 1, dim, dim, "he_normal")
            for depth in range(2, options.input_layers + 1)
        ]
        gate_filters = {"reset": 1, "update": 1, "candidate": dim}
        # The suffix "x" marks a convolution of the GRU's input, and "s" one of its state.
        self.gru_input_convs, self.gru_state_convs = (
            [
                self._build_conv(
                    f"{gate}_{suffix}", options.gate_kernel, dim, filters, use_bias=suffix == "x"
                )
                for gate, filters in gate_filters.items()
            ]
            for suffix in "xs"
        )

    def _build_conv(
        self,
        name: str,
        kernel_size: int,
        input_channels: int,
        filters: int,
        initializer: str | None = None,
        use_bias: bool = True,
    ) -> layers.Conv2D:
        layer = Conv(
            filters,
            kernel_size,
            use_bias=use_bias,
            kernel_initializer=initializer or create_normal_initializer(),
            name=name,
            dtype=self.dtype_policy,
        )
        with keras.name_scope(self.name):
            layer.build((None, None, None, input_channels))
        return layer

    def create_initial_memory(self, regions: Regions) -> Tensor:
        return regions.resize_to_grid(ops.cast(self.memory_init, self.compute_dtype))

    def read_context(self, memory: Tensor, regions: Regions) -> Tensor:
        """Convolves `memory`, and returns `(num_regions, crop_size**2 * memory_dim)` crops."""
        mask = ops.cast(regions.cell_mask, memory.dtype)
        first_conv, *residual_convs = self.context_convs
        context = first_conv(memory * mask)
        for inner, outer in zip(residual_convs[::2], residual_convs[1::2], strict=True):
            context += outer(ops.relu(inner(ops.relu(context) * mask)) * mask)
        return ops.reshape(regions.crop_features(context), (-1, self.fc_layers[0].kernel.shape[0]))

    def create_context_encoder(self) -> Callable[[Tensor], Tensor]:
        """Returns a function from `read_context`'s result to `(num_regions, fc_dim)` features.

        The large kernels are cast once here, for all iterations.
        """
        kernels = [
            tf.identity(ops.cast(layer.kernel, self.compute_dtype)) for layer in self.fc_layers
        ]

        def encode_context(features: Tensor) -> Tensor:
            for layer, kernel in zip(self.fc_layers, kernels, strict=True):
                features = ops.relu(ops.add(apply_linear(features, kernel), layer.bias))
            return features

        return encode_context

    def update_memory(
        self,
        memory: Tensor,
        regions: Regions,
        features: Tensor,
        logits: Tensor,
        cross_features: Tensor | None = None,
    ) -> Tensor:
        """Applies one GRU step. `features` is `fuse_features` of the crops, in every iteration."""
        feedback = self.fuse_logits(logits)
        if self.fuse_cross_features and cross_features is not None:
            feedback += self.fuse_cross_features(cross_features)
        inputs = ops.relu(features + feedback[:, None, None])
        for layer in self.input_convs:
            inputs = ops.relu(layer(inputs))
        state = regions.crop_features(memory)
        *input_terms, candidate = _apply_merged_convs(self.gru_input_convs, inputs)
        state_terms = _apply_merged_convs(self.gru_state_convs[:2], state)
        reset, update = (
            ops.sigmoid(input_term + state_term)
            for input_term, state_term in zip(input_terms, state_terms, strict=True)
        )
        candidate = ops.relu(candidate + self.gru_state_convs[2](reset * state))
        # The update gate weights the old state in the paper, and the candidate in the release.
        candidate_weight = update if self.options.is_released_form else 1 - update
        return memory + regions.paste_mean(candidate_weight * (candidate - state))


def _apply_merged_convs(convs: list[layers.Conv2D], inputs: Tensor) -> list[Tensor]:
    """Runs `convs` as one convolution, because a single filter is nearly as slow as many.

    Every layer except the last must have one filter.
    """
    kernel = ops.concatenate([ops.cast(conv.kernel, inputs.dtype) for conv in convs], axis=3)
    outputs = apply_with_nonempty_batch(lambda batch: convolve_same(batch, kernel), inputs)
    if convs[0].use_bias:
        outputs += ops.concatenate([ops.cast(conv.bias, inputs.dtype) for conv in convs])
    return ops.split(outputs, list(range(1, len(convs))), axis=3)
