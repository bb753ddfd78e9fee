"""Converts a numeric TensorFlow function, with the variables that it reads, to an ONNX model.

tf2onnx 1.18 is not used, because it returns wrong models without an error: it truncates integer
floor division, misreads a size of 0 in a reshape, and shifts the argument shapes of a conditional.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx
import tensorflow as tf
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph

from visrel.inference.onnx import array_ops, image_ops, math_ops  # noqa: F401  They register.
from visrel.inference.onnx.builder import (
    TRANSLATIONS,
    ConversionError,
    GraphBuilder,
    Value,
    describe_tensor,
)
from visrel.layers.core import Tensor
from visrel.layers.fast_ops import use_portable_operations

# The first opset whose Resize has antialiasing.
OPSET = 18


def convert_function(
    function: Callable[..., dict[str, Tensor]], input_specs: Sequence[tf.TensorSpec]
) -> onnx.ModelProto:
    """Returns a model whose inputs have the names of `input_specs`, or raises `ConversionError`.

    Its outputs are named by the keys of the function's result. ONNX has one namespace, so a key
    that is also the name of an input gets the prefix `output_`. Assertions are omitted.
    """
    with use_portable_operations():
        traced = tf.function(lambda *inputs: function(*inputs), autograph=False)
        concrete = traced.get_concrete_function(*input_specs)
    variables = {id(variable.handle): variable for variable in concrete.variables}
    captures = [np.asarray(variables.get(id(value), value)) for value in concrete.captured_inputs]
    input_names = [spec.name for spec in input_specs]
    add, translator = GraphBuilder(), _GraphTranslator(concrete.graph)
    tensors = concrete.structured_outputs
    values = translator.translate(add, concrete.graph, [*input_names, *captures])
    outputs = [
        (value, describe_tensor(f"output_{key}" if key in input_names else key, tensors[key]))
        for key, value in zip(sorted(tensors), values, strict=True)
    ]
    graph = add.build_graph([describe_tensor(spec.name, spec) for spec in input_specs], outputs)
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    model = onnx.helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="visrel")
    add.append_constants(model.graph)
    return model


def _skip_identities(tensor: tf.Tensor) -> tf.Tensor:
    return _skip_identities(tensor.op.inputs[0]) if tensor.op.type == "Identity" else tensor


class _GraphTranslator:
    """Translates a traced graph, and the calls, conditionals and loops in it."""

    def __init__(self, root: tf.Graph) -> None:
        self._root = root
        library = root.as_graph_def(add_shapes=True).library
        self._definitions = {entry.signature.name: entry for entry in library.function}
        self._translations = TRANSLATIONS | {
            **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), self._translate_call),
            **dict.fromkeys(("If", "StatelessIf"), self._translate_conditional),
            **dict.fromkeys(("While", "StatelessWhile"), self._translate_loop),
        }

    def translate(self, add: GraphBuilder, graph: tf.Graph, inputs: Sequence[Value]) -> list[Value]:
        """Adds the operations that the outputs of `graph` depend on, and returns those outputs."""
        values = {tensor.name: value for tensor, value in zip(graph.inputs, inputs, strict=True)}
        required_names = {tensor.name for tensor in graph.outputs}
        required_ops = []
        for op in reversed(graph.get_operations()):
            if op.type != "Placeholder" and any(out.name in required_names for out in op.outputs):
                is_index = len(op.outputs) == 1 and op.outputs[0].dtype == tf.int32
                constant = tf.get_static_value(op.outputs[0]) if is_index else None
                if constant is None:
                    required_ops.append(op)
                    required_names.update(tensor.name for tensor in op.inputs)
                else:
                    values[op.outputs[0].name] = np.asarray(constant, np.int32)
        for op in reversed(required_ops):
            result = self._translate_operation(add, op, [values[arg.name] for arg in op.inputs])
            outputs = result if isinstance(result, tuple) else (result,)
            values.update(zip((tensor.name for tensor in op.outputs), outputs, strict=True))
        return [values[tensor.name] for tensor in graph.outputs]

    def _translate_operation(
        self, add: GraphBuilder, op: tf.Operation, inputs: list[Value]
    ) -> Value | tuple[Value, ...]:
        if op.type not in self._translations:
            raise ConversionError(f"the operation {op.type} ({op.name}) is not supported")
        add.scope = op.name
        try:
            return self._translations[op.type](add, op, *inputs)
        except NotImplementedError as error:
            raise ConversionError(f"{op.type} ({op.name}) with {error} is not supported") from error

    def _load_function(self, op: tf.Operation, attribute: str) -> tf.Graph:
        with self._root.as_default():
            return function_def_to_graph(self._definitions[op.get_attr(attribute).name])

    def _translate_call(self, add: GraphBuilder, op: tf.Operation, *inputs: Value) -> Value:
        return tuple(self.translate(add, self._load_function(op, "f"), inputs))

    def _translate_conditional(
        self, add: GraphBuilder, op: tf.Operation, condition: Value, *inputs: Value
    ) -> Value:
        branches = {}
        for name in ("then_branch", "else_branch"):
            branch = GraphBuilder(add)
            values = self.translate(branch, self._load_function(op, name), inputs)
            descriptions = (describe_tensor(add.create_name(), tensor) for tensor in op.outputs)
            branches[name] = branch.build_graph([], list(zip(values, descriptions, strict=True)))
        return add.add_node("If", [condition], len(op.outputs), **branches)

    def _translate_loop(self, add: GraphBuilder, op: tf.Operation, *inputs: Value) -> Value:
        """The body reads an unchanged variable, such as a weight, from the enclosing graph.

        A `TensorArray` becomes a scan output, so iteration i must write its element i.
        """
        condition, body = self._load_function(op, "cond"), self._load_function(op, "body")
        results = list(map(_skip_identities, body.outputs))
        changed = [i for i, result in enumerate(results) if result is not body.inputs[i]]
        scanned = [i for i in changed if results[i].op.type == "TensorListSetItem"]
        carried = [i for i in changed if i not in scanned]

        def describe(tensor: tf.Tensor | tf.TensorSpec) -> onnx.ValueInfoProto:
            return describe_tensor(add.create_name(), tensor)

        boolean, counter = tf.TensorSpec((), tf.bool), tf.TensorSpec((), tf.int64)
        state = {index: describe(body.inputs[index]) for index in carried}
        step = GraphBuilder(add)
        arguments = [state[i].name if i in state else value for i, value in enumerate(inputs)]
        values = self.translate(step, body, arguments)
        [should_continue] = self.translate(step, condition, values)
        outputs = [
            (should_continue, describe(boolean)),
            *((values[index], describe(body.inputs[index])) for index in carried),
            *((values[index], describe(results[index].op.inputs[2])) for index in scanned),
        ]
        graph = step.build_graph([describe(counter), describe(boolean), *state.values()], outputs)
        loop_inputs = ["", *self.translate(add, condition, inputs), *(inputs[i] for i in carried)]
        names = add.add_node("Loop", loop_inputs, len(changed), body=graph)
        final_values = dict(zip(carried + scanned, names, strict=True))
        return tuple(final_values.get(index, value) for index, value in enumerate(inputs))
