"""Builds ONNX graphs node by node."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import tensorflow as tf

type Value = Any
"""The name of an ONNX tensor, or a constant: an array, or integers that become int64."""

type Translation = Callable[..., Value | tuple[Value, ...]]
"""Maps a `GraphBuilder`, a `tf.Operation` and the values of its inputs to those of its outputs."""


class ConversionError(Exception):
    """A function cannot be expressed in ONNX."""


def get_element_type(dtype: tf.DType) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype.as_numpy_dtype))


def describe_tensor(name: str, tensor: tf.Tensor | tf.TensorSpec) -> onnx.ValueInfoProto:
    shape = None if tensor.shape.rank is None else tensor.shape.as_list()
    return onnx.helper.make_tensor_value_info(name, get_element_type(tensor.dtype), shape)


class GraphBuilder:
    """Collects the nodes of one graph. A subgraph shares the names and constants of its `parent`.

    Attributes:
        constants: the name and content of each constant, by the id of its array.
        scope: the prefix of new names, which ONNX Runtime quotes in its error messages.
    """

    def __init__(self, parent: GraphBuilder | None = None) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[int, tuple[str, np.ndarray]] = parent.constants if parent else {}
        self.scope = ""
        self._counter: itertools.count[int] = parent._counter if parent else itertools.count()

    def __call__(self, op_type: str, *inputs: Value, **attributes: Any) -> str:
        """Adds a node that has one output, and returns that output."""
        return self.add_node(op_type, inputs, 1, **attributes)[0]

    def add_node(
        self, op_type: str, inputs: Sequence[Value], output_count: int, **attributes: Any
    ) -> tuple[str, ...]:
        outputs = tuple(self.create_name() for _ in range(output_count))
        input_names = list(map(self._get_name, inputs))
        node = onnx.helper.make_node(op_type, input_names, outputs, outputs[0], **attributes)
        self.nodes.append(node)
        return outputs

    def create_name(self) -> str:
        return f"{self.scope}:{next(self._counter)}"

    def build_graph(
        self,
        inputs: Sequence[onnx.ValueInfoProto],
        outputs: Sequence[tuple[Value, onnx.ValueInfoProto]],
    ) -> onnx.GraphProto:
        """Each of `outputs` is a value, and the description of the output that returns it."""
        for value, description in outputs:
            self("Identity", value)
            self.nodes[-1].output[0] = description.name
        descriptions = [description for _, description in outputs]
        return onnx.helper.make_graph(self.nodes, self.create_name(), inputs, descriptions)

    def append_constants(self, graph: onnx.GraphProto) -> None:
        for name, array in self.constants.values():
            graph.initializer.append(onnx.numpy_helper.from_array(array, name))

    def cast(self, value: Value, dtype: tf.DType = tf.int64) -> Value:
        """The default is the type that ONNX requires of shapes and indices."""
        if isinstance(value, str):
            return self("Cast", value, to=get_element_type(dtype))
        return np.asarray(value, dtype.as_numpy_dtype)

    def reshape(self, value: Value, *shape_parts: Value) -> str:
        # Without `allowzero`, a size of 0 would copy the size of the input's axis.
        return self("Reshape", value, self.join_vectors(*shape_parts), allowzero=1)

    def join_vectors(self, *parts: Value) -> Value:
        """Concatenates int64 vectors."""
        if not any(isinstance(part, str) for part in parts):
            return np.concatenate(parts).astype(np.int64)
        return self("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def count_elements(self, value: Value, start: int, end: int) -> str:
        """Returns the `(1,)` product of the sizes of the axes from `start` until `end`."""
        return self("ReduceProd", self("Shape", value, start=start, end=end))

    def list_indices(self, value: Value, axis: int) -> str:
        """Returns the int64 range of the indices of one axis."""
        return self("Range", 0, self("Gather", self("Shape", value), axis), 1)

    def _get_name(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        array = value if isinstance(value, np.ndarray) else np.array(value, np.int64)
        return self.constants.setdefault(id(array), (self.create_name(), array))[0]


def require_constant(value: Value) -> Any:
    """Returns `value` as Python numbers, for an argument that ONNX takes only as an attribute."""
    if isinstance(value, str):
        raise NotImplementedError("an argument that is not constant")
    return value.tolist()


def require_attributes(op: tf.Operation, **expected_values: object) -> None:
    for name, expected in expected_values.items():
        if op.get_attr(name) != expected:
            raise NotImplementedError(f"{name}={op.get_attr(name)!r}")


TRANSLATIONS: dict[str, Translation] = {}
"""The translation of each type of TensorFlow operation."""


def translates(*op_types: str) -> Callable[[Translation], Translation]:
    """Adds a function to `TRANSLATIONS`. It raises `NotImplementedError` for other forms."""

    def register(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(op_types, translation))
        return translation

    return register
