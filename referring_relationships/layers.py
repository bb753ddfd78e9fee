"""Symmetric stacked attention shifts (SSAS), computed only for each query's own predicate."""

import itertools
import math
from typing import Any

import keras
import numpy as np
from keras import ops

from visrel.layers.core import Packing, Tensor, gather_rows

_register = keras.saving.register_keras_serializable(package="referring_relationships")


@_register
class QueryAttention(keras.layers.Layer):
    """Computes the rectified dot product of each query with every cell of its image.

    Call arguments:
        features: `(batch_size, size, size, channels)`.
        queries: `(batch_size, num_queries, channels)`.

    Returns:
        `(batch_size, num_queries, size, size)` non-negative attention.
    """

    def call(self, features: Tensor, queries: Tensor) -> Tensor:
        return ops.relu(ops.einsum("iyxc,iqc->iqyx", features, queries))


def convolve_per_sample(inputs: Tensor, kernels: Tensor) -> Tensor:
    """Convolves each sample with its own kernel, with 'same' zero padding.

    Unfolding both axes would copy the input k² times. Instead, a constant 0/1 matrix unfolds the
    columns, one batched product applies the kernels, and a second constant matrix sums the k rows.

    Args:
        inputs: `(n, size, size, in_channels)`.
        kernels: `(n, out_channels, k, k, in_channels)`.

    Returns:
        `(n, size, size, out_channels)`.
    """
    size = inputs.shape[1]
    _, out_channels, kernel_size, _, in_channels = kernels.shape
    # selector[output, offset, input] is 1 if that kernel offset reads that input position.
    padding = (kernel_size - 1) // 2
    selector = np.stack([np.eye(size, k=offset - padding) for offset in range(kernel_size)], axis=1)
    selector = selector.astype(np.float32)

    unfolded = ops.matmul(
        selector.reshape(1, size * kernel_size, size), ops.reshape(inputs, (-1, size, in_channels))
    )
    row_products = ops.einsum(
        "nok,nck->noc",
        ops.reshape(kernels, (-1, out_channels * kernel_size, kernel_size * in_channels)),
        ops.reshape(unfolded, (-1, size * size, kernel_size * in_channels)),
    )
    outputs = ops.matmul(
        selector.reshape(1, size, kernel_size * size),
        ops.reshape(row_products, (-1, kernel_size * size, size)),
    )
    return ops.transpose(ops.reshape(outputs, (-1, out_channels, size, size)), (0, 2, 3, 1))


@_register
class AttentionShifts(keras.layers.Layer):
    """Iteratively shifts attention along the predicate, from subject to object and back.

    Each predicate has two stacks of convolutions: a shift and its inverse. A shift is non-negative,
    so attending to shifted features equals multiplying the initial attention by the shift, and this
    layer does not need the features.

    Call arguments:
        subject_attention, object_attention: `(batch_size, num_queries, size, size)`.
        predicate: `(batch_size, num_queries)` ids; -1 marks padding, whose outputs are zero.

    Returns:
        attention: `(batch_size, num_queries, iterations + 1, 2, size, size)`, subject then object.
        shifts: `(batch_size, num_queries, iterations, 2, size, size)`, the factor that each
            iteration applies to the initial attention.
    """

    def __init__(
        self,
        num_predicates: int,
        iterations: int,
        depth: int,
        kernel_size: int,
        channels: int,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_predicates = num_predicates
        self.iterations = iterations
        self.depth = depth
        self.kernel_size = kernel_size
        self.channels = channels

    def build(self, subject_attention_shape: tuple[int | None, ...]) -> None:
        channel_counts = [1, *[self.channels] * (self.depth - 1), 1]
        kernel_size = self.kernel_size
        self.kernels = []
        for index, (in_channels, out_channels) in enumerate(itertools.pairwise(channel_counts)):
            glorot_limit = math.sqrt(6 / (kernel_size**2 * (in_channels + out_channels)))
            self.kernels.append(
                self.add_weight(
                    (self.num_predicates, 2, out_channels, kernel_size, kernel_size, in_channels),
                    keras.initializers.RandomUniform(-glorot_limit, glorot_limit),
                    name=f"kernel{index}",
                )
            )

    def call(
        self, subject_attention: Tensor, object_attention: Tensor, predicate: Tensor
    ) -> tuple[Tensor, ...]:
        packing = Packing(predicate >= 0)
        initial_attention = packing.pack(ops.stack([subject_attention, object_attention], axis=2))
        kernels = self.gather_kernels(packing.pack(predicate))
        attention, shifts = [initial_attention], []
        for _ in range(self.iterations):
            # The flip swaps the roles: the shifted subject attention applies to the object.
            shifts.append(ops.flip(ops.tanh(self.apply_shifts(attention[-1], kernels)), axis=1))
            attention.append(shifts[-1] * initial_attention)
        return tuple(packing.unpack(ops.stack(outputs, axis=1)) for outputs in (attention, shifts))

    def gather_kernels(self, predicate_ids: Tensor) -> list[Tensor]:
        """Returns each convolution's `(2n, out_channels, k, k, in_channels)` kernels.

        For each of the `(n,)` ids, the row of the shift is followed by that of its inverse.
        """
        return [
            ops.reshape(gather_rows(kernel, predicate_ids), (-1, *kernel.shape[2:]))
            for kernel in self.kernels
        ]

    @staticmethod
    def apply_shifts(attention: Tensor, kernels: list[Tensor]) -> Tensor:
        """Applies the shift and its inverse to `(n, 2, size, size)` attention, without the tanh."""
        size = attention.shape[-1]
        shifted = ops.reshape(attention, (-1, size, size, 1))
        for kernel in kernels:
            shifted = ops.relu(convolve_per_sample(shifted, kernel))
        return ops.reshape(shifted, (-1, 2, size, size))


@_register
class WeightedIterationSum(keras.layers.Layer):
    """Reduces `(batch_size, num_queries, iterations + 1, 2, size, size)` attention over axis 2."""

    def __init__(self, coefficients: list[float], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.coefficients = coefficients

    def call(self, attention: Tensor) -> Tensor:
        coefficients = np.array(self.coefficients, np.float32)[:, None, None, None]
        return ops.sum(attention * coefficients, axis=2)
