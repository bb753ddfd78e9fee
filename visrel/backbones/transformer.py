"""Layers of pretrained transformers, which load their weights by name from the hub file."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import keras
from keras import ops

from visrel.hub import HubLayer, ReadTensor
from visrel.layers.core import Tensor, get_inherited_settings


class Linear(keras.layers.Layer):
    """Projects `(..., input_dim)` to `(..., output_dim)`."""

    def __init__(self, input_dim: int, output_dim: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kernel = self.add_weight((input_dim, output_dim), "glorot_uniform", name="kernel")
        self.bias = self.add_weight((output_dim,), "zeros", name="bias")

    def call(self, inputs: Tensor) -> Tensor:
        outputs = ops.matmul(ops.reshape(inputs, (-1, self.kernel.shape[0])), self.kernel)
        outputs = ops.add(outputs, self.bias)
        return ops.reshape(outputs, (*ops.shape(inputs)[:-1], self.bias.shape[0]))

    def assign(self, read_tensor: ReadTensor, name: str) -> None:
        self.kernel.assign(read_tensor(f"{name}.weight").reshape(self.kernel.shape[::-1]).T)
        self.bias.assign(read_tensor(f"{name}.bias"))


class LayerNorm(keras.layers.Layer):
    """Layer normalization of `(..., hidden_dim)`, with its statistics in float32."""

    def __init__(self, hidden_dim: int, epsilon: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.epsilon = epsilon
        self.scale = self.add_weight((hidden_dim,), "ones", name="scale")
        self.offset = self.add_weight((hidden_dim,), "zeros", name="offset")

    def call(self, inputs: Tensor) -> Tensor:
        # ONNX Runtime fuses exactly this sequence of operations into one kernel.
        values = ops.cast(inputs, "float32")
        centered = values - ops.mean(values, axis=-1, keepdims=True)
        variance = ops.mean(ops.square(centered), axis=-1, keepdims=True)
        normalized = centered / ops.sqrt(variance + self.epsilon)
        return ops.cast(normalized, inputs.dtype) * self.scale + self.offset

    def assign(self, read_tensor: ReadTensor, name: str) -> None:
        self.scale.assign(read_tensor(f"{name}.weight"))
        self.offset.assign(read_tensor(f"{name}.bias"))


class Parameter(keras.layers.Layer):
    """Contains one weight, `value`, which the parent layer reads directly."""

    def __init__(self, shape: tuple[int, ...], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.value = self.add_weight(shape, "random_normal", name="value")
        self.built = True

    def assign(self, read_tensor: ReadTensor, name: str) -> None:
        self.value.assign(read_tensor(name).reshape(self.value.shape))


class Composite(keras.layers.Layer):
    """A layer that consists of `Linear` layers, whose names differ between pretrained models.

    Args:
        hub_names: the name of each `Linear` in the hub file, relative to this layer's name.
        kernel_shapes: the `(input_dim, output_dim)` of each `Linear`.
    """

    def __init__(
        self, hub_names: Sequence[str], kernel_shapes: Sequence[tuple[int, int]], **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.hub_names = tuple(hub_names)
        with keras.name_scope(self.name):
            self.linears = [
                Linear(*shape, name=_format_layer_name(hub_name), **get_inherited_settings(self))
                for hub_name, shape in zip(hub_names, kernel_shapes, strict=True)
            ]
        self.built = True

    def assign(self, read_tensor: ReadTensor, name: str) -> None:
        for hub_name, linear in zip(self.hub_names, self.linears, strict=True):
            linear.assign(read_tensor, f"{name}.{hub_name}")


class MLP(Composite):
    """Maps `(..., dims[0])` to `(..., dims[-1])`, with `activation` between its linear layers."""

    def __init__(
        self,
        hub_names: Sequence[str],
        dims: Sequence[int],
        activation: Callable[[Tensor], Tensor],
        **kwargs: Any,
    ) -> None:
        super().__init__(hub_names, list(pairwise(dims)), **kwargs)
        self.activation = activation

    def call(self, inputs: Tensor) -> Tensor:
        *hidden_layers, output_layer = self.linears
        hidden_states = inputs
        for layer in hidden_layers:
            hidden_states = self.activation(layer(hidden_states))
        return output_layer(hidden_states)


class Attention(Composite):
    """Multi-head attention.

    Args:
        hub_names: the names of the query, key, value and output projections.

    Call arguments:
        queries: `(batch_size, num_queries, hidden_dim)`.
        keys, values: `(batch_size, num_tokens, hidden_dim)`.
        bias: optional `(num_queries, num_tokens)`, added to the attention logits.

    Returns:
        `(batch_size, num_queries, hidden_dim)`.
    """

    def __init__(
        self, hub_names: Sequence[str], hidden_dim: int, num_heads: int, **kwargs: Any
    ) -> None:
        super().__init__(hub_names, [(hidden_dim, hidden_dim)] * 4, **kwargs)
        self.num_heads = num_heads
        self.head_dim = hidden_dim // num_heads

    def call(
        self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        project_queries, project_keys, project_values, project_outputs = self.linears
        query_heads = self._split_heads(project_queries(queries) * self.head_dim**-0.5)
        key_heads = self._split_heads(project_keys(keys))
        logits = ops.einsum("bhqc,bhkc->bhqk", query_heads, key_heads)
        attention_weights = ops.softmax(logits if bias is None else logits + bias)
        context = ops.matmul(attention_weights, self._split_heads(project_values(values)))
        context = ops.transpose(context, (0, 2, 1, 3))
        return project_outputs(ops.reshape(context, ops.shape(queries)))

    def _split_heads(self, tokens: Tensor) -> Tensor:
        """Returns `(batch_size, num_heads, num_tokens, head_dim)`."""
        heads = ops.reshape(tokens, (*ops.shape(tokens)[:2], self.num_heads, self.head_dim))
        return ops.transpose(heads, (0, 2, 1, 3))


class Transformer(HubLayer):
    """A pretrained layer whose sublayers are in `parts`, keyed by their names in the hub file."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.parts: dict[str, keras.layers.Layer] = {}

    def declare(self, name: str, layer_class: type[keras.layers.Layer], *args: object) -> None:
        """Creates `layer_class(*args)` as the sublayer that the hub file calls `name`."""
        self.parts[name] = layer_class(
            *args, name=_format_layer_name(name), **get_inherited_settings(self)
        )

    def assign_pretrained(self, read_tensor: ReadTensor) -> None:
        for name, sublayer in self.parts.items():
            sublayer.assign(read_tensor, name)


def gelu(inputs: Tensor) -> Tensor:
    """The exact GELU, which is PyTorch's default. `keras.ops` defaults to the approximation."""
    return ops.gelu(inputs, approximate=False)


def _format_layer_name(hub_name: str) -> str:
    return hub_name.replace(".", "_")
