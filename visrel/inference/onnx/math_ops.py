"""Translates TensorFlow's elementwise operations, reductions and matrix products to ONNX."""

import functools
import re

import numpy as np
import tensorflow as tf

from visrel.inference.onnx.builder import (
    GraphBuilder,
    Value,
    require_constant,
    translates,
)

_SAME_NAMES = (
    *("Abs", "Asinh", "Atan", "Ceil", "Cos", "Elu", "Equal", "Erf", "Exp", "Floor", "Greater"),
    *("Less", "Log", "LogSoftmax", "Mul", "Neg", "Pow", "Reciprocal", "Relu", "Round", "Selu"),
    *("Sign", "Sin", "Softmax", "Softplus", "Softsign", "Sqrt", "Sub", "Tanh"),
)
_EQUIVALENTS = {name: name for name in _SAME_NAMES} | {
    "AddN": "Sum",
    "AddV2": "Add",
    "GreaterEqual": "GreaterOrEqual",
    "IsNan": "IsNaN",
    "LessEqual": "LessOrEqual",
    "LogicalAnd": "And",
    "LogicalNot": "Not",
    "LogicalOr": "Or",
    "Maximum": "Max",
    "Minimum": "Min",
    "RealDiv": "Div",
}


def _create_scalar(op: tf.Operation, value: float) -> np.ndarray:
    return np.array(value, op.inputs[0].dtype.as_numpy_dtype)


@translates(*_EQUIVALENTS)
def _translate_equivalent(add: GraphBuilder, op: tf.Operation, *inputs: Value) -> Value:
    return add(_EQUIVALENTS[op.type], *inputs)


@translates("NotEqual", "Square", "SquaredDifference", "Rsqrt", "IsFinite", "Erfc", "Relu6")
def _translate_composition(add: GraphBuilder, op: tf.Operation, x: Value, y: Value = None) -> Value:
    match op.type:
        case "NotEqual":
            return add("Not", add("Equal", x, y))
        case "Square" if op.inputs[0].dtype.is_floating:
            return add("Pow", x, _create_scalar(op, 2))
        case "Square" | "SquaredDifference":
            base = x if y is None else add("Sub", x, y)
            return add("Mul", base, base)
        case "Rsqrt":
            return add("Reciprocal", add("Sqrt", x))
        case "IsFinite":
            return add("Not", add("Or", add("IsNaN", x), add("IsInf", x)))
        case "Erfc":
            return add("Sub", _create_scalar(op, 1), add("Erf", x))
        case _:
            return add("Clip", x, _create_scalar(op, 0), _create_scalar(op, 6))


@translates("Sigmoid")
def _translate_sigmoid(add: GraphBuilder, op: tf.Operation, x: Value) -> Value:
    """ONNX Runtime's Sigmoid is fast, but has a large relative error for small probabilities."""
    if all(consumer.type == "Mul" for consumer in op.outputs[0].consumers()):
        return add("Sigmoid", x)
    return add("Reciprocal", add("Add", add("Exp", add("Neg", x)), _create_scalar(op, 1)))


@translates("LeakyRelu")
def _translate_leaky_relu(add: GraphBuilder, op: tf.Operation, x: Value) -> Value:
    return add("LeakyRelu", x, alpha=op.get_attr("alpha"))


@translates("BiasAdd")
def _translate_bias(add: GraphBuilder, op: tf.Operation, x: Value, bias: Value) -> Value:
    if op.get_attr("data_format") == b"NCHW":
        bias = add.reshape(bias, [-1], [1] * (op.inputs[0].shape.rank - 2))
    return add("Add", x, bias)


@translates("Cast")
def _translate_cast(add: GraphBuilder, op: tf.Operation, x: Value) -> Value:
    return add.cast(x, op.outputs[0].dtype)


@translates("FloorDiv", "FloorMod", "TruncateDiv")
def _translate_division(add: GraphBuilder, op: tf.Operation, x: Value, y: Value) -> Value:
    """ONNX's integer Div truncates, and its integer Mod has the sign of the divisor."""
    if not op.inputs[0].dtype.is_integer:
        if op.type == "TruncateDiv":
            raise NotImplementedError("floats")
        quotient = add("Floor", add("Div", x, y))
        return quotient if op.type == "FloorDiv" else add("Sub", x, add("Mul", quotient, y))
    if isinstance(y, str):
        # The size of an empty axis may divide an empty tensor, which ONNX Runtime would reject.
        y = add("Expand", y, add("Shape", x))
    if op.type == "FloorMod":
        return add("Mod", x, y)
    return add("Div", add("Sub", x, add("Mod", x, y)) if op.type == "FloorDiv" else x, y)


@translates("DivNoNan")
def _translate_safe_division(add: GraphBuilder, op: tf.Operation, x: Value, y: Value) -> Value:
    zero = _create_scalar(op, 0)
    return add("Where", add("Equal", y, zero), zero, add("Div", x, y))


@translates("SelectV2")
def _translate_select(
    add: GraphBuilder, op: tf.Operation, mask: Value, x: Value, y: Value
) -> Value:
    if op.outputs[0].dtype == tf.bool:
        return add("Or", add("And", mask, x), add("And", add("Not", mask), y))
    return add("Where", mask, x, y)


@translates("Sum", "Mean", "Max", "Min", "Prod", "Any", "All")
def _translate_reduction(add: GraphBuilder, op: tf.Operation, x: Value, axes: Value) -> Value:
    # ONNX Runtime ignores a negative axis if the input is empty.
    axes = np.ravel(require_constant(axes)).astype(np.int64) % max(op.inputs[0].shape.rank, 1)
    attributes = {"keepdims": op.get_attr("keep_dims"), "noop_with_empty_axes": 1}
    if op.type not in ("Any", "All"):
        return add(f"Reduce{op.type}", x, axes, **attributes)
    exceptions = add.cast(x if op.type == "Any" else add("Not", x))
    count = add("ReduceSum", exceptions, axes, **attributes)
    return add("Greater" if op.type == "Any" else "Equal", count, 0)


@translates("ArgMax", "ArgMin")
def _translate_arg_reduction(add: GraphBuilder, op: tf.Operation, x: Value, axis: Value) -> Value:
    axis = require_constant(axis) % op.inputs[0].shape.rank
    x = add.cast(x, tf.int32) if op.inputs[0].dtype == tf.bool else x
    return add.cast(add(op.type, x, axis=axis, keepdims=0), op.outputs[0].dtype)


@translates("Cumsum")
def _translate_cumulative_sum(add: GraphBuilder, op: tf.Operation, x: Value, axis: Value) -> Value:
    return add(
        "CumSum", x, axis, exclusive=op.get_attr("exclusive"), reverse=op.get_attr("reverse")
    )


@translates("TopKV2")
def _translate_top_k(add: GraphBuilder, op: tf.Operation, x: Value, k: Value) -> Value:
    values, indices = add.add_node("TopK", [x, add.reshape(add.cast(k), [1])], 2)
    return values, add.cast(indices, op.outputs[1].dtype)


@translates("MatMul", "BatchMatMulV2")
def _translate_product(add: GraphBuilder, op: tf.Operation, *inputs: Value) -> Value:
    names = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    operands = []
    for value, tensor, name in zip(inputs, op.inputs, names, strict=True):
        if op.get_attr(name):
            *batch_axes, row_axis, column_axis = range(tensor.shape.rank)
            value = add("Transpose", value, perm=[*batch_axes, column_axis, row_axis])
        operands.append(value)
    return add("MatMul", *operands)


@translates("Einsum")
def _translate_einsum(add: GraphBuilder, op: tf.Operation, *inputs: Value) -> Value:
    """A product of two tensors becomes a MatMul, which is faster and accepts empty tensors."""
    equation = op.get_attr("equation").decode()
    match = re.fullmatch(r"(\w+),(\w+)->(\w+)", equation)
    if not match or any(not 2 <= equation.count(axis) <= 3 for axis in "".join(match.groups())):
        return add("Einsum", *inputs, equation=equation)
    left, right, output = match.groups()
    batch = [axis for axis in output if axis in left and axis in right]
    rows, columns = ([axis for axis in output if axis not in other] for other in (right, left))
    contracted = [axis for axis in left if axis not in output]

    def group_axes(value: Value, axes: str, first: list[str], second: list[str]) -> tuple[str, str]:
        """Returns `(*batch, first, second)` matrices, and the tensor before axes are merged."""
        value = add("Transpose", value, perm=[axes.index(axis) for axis in batch + first + second])
        if len(first) == len(second) == 1:
            return value, value
        count, split = functools.partial(add.count_elements, value), len(batch + first)
        sizes = count(len(batch), split), count(split, len(axes))
        return add.reshape(value, add("Shape", value, end=len(batch)), *sizes), value

    left_matrices, left_value = group_axes(inputs[0], left, rows, contracted)
    right_matrices, right_value = group_axes(inputs[1], right, contracted, columns)
    product = add("MatMul", left_matrices, right_matrices)
    if not len(rows) == len(columns) == 1:
        leading_shape = add("Shape", left_value, end=len(batch + rows))
        product = add.reshape(
            product, leading_shape, add("Shape", right_value, start=len(batch + contracted))
        )
    return add("Transpose", product, perm=[(batch + rows + columns).index(axis) for axis in output])
