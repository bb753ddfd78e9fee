"""Represents the gradient of a very large dense kernel by the two matrices it is the product of."""

from typing import NamedTuple

import tensorflow as tf

from visrel.layers.core import Tensor

_MIN_KERNEL_ELEMENTS = 1 << 26


class FactoredGradient(NamedTuple):
    """`inputs` is `(num_rows, input_dim)`, and `upstream` is `(num_rows, output_dim)`.

    For VGG's fc6 and a hundred rows, they take 12 MB, and their product 411 MB.
    """

    inputs: Tensor
    upstream: Tensor

    def compute_squared_norm(self) -> Tensor:
        input_gram, upstream_gram = (tf.matmul(rows, rows, transpose_b=True) for rows in self)
        return tf.maximum(tf.reduce_sum(input_gram * upstream_gram), 0)

    def scale(self, factor: Tensor) -> FactoredGradient:
        return self._replace(upstream=self.upstream * factor)

    def compute_product(self) -> Tensor:
        return tf.matmul(self.inputs, self.upstream, transpose_a=True)


def factor_gradient(gradient: Tensor) -> FactoredGradient | None:
    """Returns the operands of the graph operation that computes `gradient`, if it is a product.

    If only they are used, the graph does not compute `gradient` itself.
    """
    if not tf.is_symbolic_tensor(gradient) or gradient.op.type != "MatMul":
        return None
    op, is_large = gradient.op, (gradient.shape.num_elements() or 0) >= _MIN_KERNEL_ELEMENTS
    is_kernel_gradient = op.get_attr("transpose_a") and not op.get_attr("transpose_b")
    return FactoredGradient(*op.inputs) if is_large and is_kernel_gradient else None
