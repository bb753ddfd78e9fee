"""Translates the TensorFlow operations that create, rearrange and index tensors to ONNX."""

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.tensor_util import try_evaluate_constant

from visrel.inference.onnx.builder import (
    TRANSLATIONS,
    GraphBuilder,
    Value,
    require_attributes,
    require_constant,
    translates,
)
from visrel.layers.roi_align import SAMPLING_OP_NAME

_MAX_INDEX = np.iinfo(np.int64).max


@translates("Const")
def _translate_constant(add: GraphBuilder, op: tf.Operation) -> Value:
    return tf.make_ndarray(op.get_attr("value"))


# A variable is represented by its value, and a `TensorArray` by its stacked elements.
@translates("Identity", "StopGradient", "EnsureShape", "ReadVariableOp")
@translates("TensorListReserve", "TensorListFromTensor", "TensorListStack")
def _translate_identity(add: GraphBuilder, op: tf.Operation, x: Value, *_: Value) -> Value:
    return x


@translates("IdentityN")
def _translate_identities(add: GraphBuilder, op: tf.Operation, *inputs: Value) -> Value:
    return inputs


@translates("TensorListSetItem")
def _translate_list_write(add: GraphBuilder, op: tf.Operation, *inputs: Value) -> Value:
    """Returns the new element, which the enclosing loop collects."""
    if op.inputs[0].op.type != "Placeholder":
        raise NotImplementedError("a write that is not the only one of a loop iteration")
    return inputs[2]


@translates("TensorListGetItem")
def _translate_list_read(add: GraphBuilder, op: tf.Operation, *inputs: Value) -> Value:
    return add("Gather", *inputs[:2])


@translates("Shape", "Size")
def _translate_shape(add: GraphBuilder, op: tf.Operation, x: Value) -> Value:
    return add.cast(add(op.type, x), op.outputs[0].dtype)


@translates("Range")
def _translate_range(add: GraphBuilder, op: tf.Operation, *inputs: Value) -> Value:
    return add("Range", *inputs)


@translates("Fill", "BroadcastTo")
def _translate_broadcast(add: GraphBuilder, op: tf.Operation, *inputs: Value) -> Value:
    values, shape = inputs[::-1] if op.type == "Fill" else inputs
    return add("Expand", values, add.cast(shape))


@translates("ZerosLike", "OnesLike")
def _translate_fill_like(add: GraphBuilder, op: tf.Operation, x: Value) -> Value:
    return add("Expand", add.cast(op.type == "OnesLike", op.outputs[0].dtype), add("Shape", x))


@translates("MatrixDiagV3")
def _translate_diagonal(add: GraphBuilder, op: tf.Operation, *inputs: Value) -> Value:
    diagonal, *layout, padding = inputs
    if list(map(require_constant, layout)) != [0, -1, -1]:
        raise NotImplementedError("an offset or a size")
    indices = add.list_indices(diagonal, -1)
    is_diagonal = add("Equal", add("Unsqueeze", indices, [1]), indices)
    rows = add("Unsqueeze", diagonal, [-1])
    return TRANSLATIONS["SelectV2"](add, op, is_diagonal, rows, padding)


@translates("OneHot")
def _translate_one_hot(add: GraphBuilder, op: tf.Operation, *inputs: Value) -> Value:
    """ONNX's OneHot would count a negative id from the end."""
    ids, depth, on_value, off_value = inputs
    if op.get_attr("axis") not in (-1, op.inputs[0].shape.rank):
        raise NotImplementedError("an axis other than the last")
    classes = add("Range", 0, add.cast(depth), 1)
    is_on = add("Equal", add("Unsqueeze", add.cast(ids), [-1]), classes)
    return add("Where", is_on, on_value, off_value)


@translates("Reshape")
def _translate_reshape(add: GraphBuilder, op: tf.Operation, x: Value, shape: Value) -> Value:
    return add.reshape(x, add.cast(shape))


@translates("ExpandDims")
def _translate_new_axis(add: GraphBuilder, op: tf.Operation, x: Value, axis: Value) -> Value:
    return add("Unsqueeze", x, np.ravel(require_constant(axis)))


@translates("Squeeze")
def _translate_squeeze(add: GraphBuilder, op: tf.Operation, x: Value) -> Value:
    return add("Squeeze", x, op.get_attr("squeeze_dims") or "")


@translates("Transpose")
def _translate_transpose(add: GraphBuilder, op: tf.Operation, x: Value, axes: Value) -> Value:
    # A softmax along an inner axis computes its permutation from the static rank.
    if isinstance(axes, str) and (constant := try_evaluate_constant(op.inputs[1])) is not None:
        axes = constant
    return add("Transpose", x, perm=[axis % len(axes) for axis in require_constant(axes)])


@translates("Tile")
def _translate_tile(add: GraphBuilder, op: tf.Operation, x: Value, repeats: Value) -> Value:
    return add("Tile", x, add.cast(repeats))


@translates("Pad", "PadV2")
def _translate_padding(add: GraphBuilder, op: tf.Operation, *inputs: Value) -> Value:
    x, paddings, *fill_value = inputs
    return add("Pad", x, add.reshape(add("Transpose", add.cast(paddings)), [-1]), *fill_value)


@translates("ConcatV2")
def _translate_concatenation(add: GraphBuilder, op: tf.Operation, *inputs: Value) -> Value:
    return add("Concat", *inputs[:-1], axis=require_constant(inputs[-1]))


@translates("Pack")
def _translate_stack(add: GraphBuilder, op: tf.Operation, *inputs: Value) -> Value:
    axis = op.get_attr("axis")
    return add("Concat", *(add("Unsqueeze", x, [axis]) for x in inputs), axis=axis)


@translates("Unpack")
def _translate_unstack(add: GraphBuilder, op: tf.Operation, x: Value) -> Value:
    axis = op.get_attr("axis")
    return tuple(add("Gather", x, index, axis=axis) for index in range(len(op.outputs)))


@translates("Split")
def _translate_split(add: GraphBuilder, op: tf.Operation, axis: Value, x: Value) -> Value:
    count = len(op.outputs)
    return add.add_node("Split", [x], count, axis=require_constant(axis), num_outputs=count)


@translates("SplitV")
def _translate_uneven_split(add: GraphBuilder, op: tf.Operation, *inputs: Value) -> Value:
    x, sizes, axis = inputs
    axis, sizes = require_constant(axis), add.cast(sizes)
    # A size of -1 is the remainder.
    remainder = add("Sub", add("Gather", add("Shape", x), axis), add("ReduceSum", sizes))
    sizes = add("Where", add("Less", sizes, 0), add("Sub", remainder, 1), sizes)
    return add.add_node("Split", [x, sizes], len(op.outputs), axis=axis)


@translates("Slice")
def _translate_slice(add: GraphBuilder, op: tf.Operation, *inputs: Value) -> Value:
    x, starts, sizes = inputs[0], *map(add.cast, inputs[1:])
    ends = add("Where", add("Less", sizes, 0), add("Shape", x), add("Add", starts, sizes))
    return add("Slice", x, starts, ends)


@translates("StridedSlice")
def _translate_subscript(add: GraphBuilder, op: tf.Operation, x: Value, *inputs: Value) -> Value:
    """Each entry of the three inputs is one item of a subscript, such as `1:`, `None` or `...`."""
    begins, ends, strides = add.cast(inputs[0]), add.cast(inputs[1]), require_constant(inputs[2])

    def has_flag(name: str, item: int) -> bool:
        return bool(op.get_attr(f"{name}_mask") >> item & 1)

    def get_entry(vector: Value, item: int) -> Value:
        return add("Gather", vector, [item]) if isinstance(vector, str) else vector[[item]]

    removed_axes: list[int] = []
    new_axes: list[int] = []
    slices, axis = [], 0
    for item, stride in enumerate(strides):
        if has_flag("new_axis", item):
            new_axes.append(axis - len(removed_axes) + len(new_axes))
            continue
        if has_flag("ellipsis", item):
            later_items = range(item + 1, len(strides))
            axis = op.inputs[0].shape.rank - sum(not has_flag("new_axis", i) for i in later_items)
            continue
        is_open = has_flag("begin", item), has_flag("end", item)
        if has_flag("shrink_axis", item):
            removed_axes.append(axis)
            x = add("Gather", x, get_entry(begins, item), axis=axis)
        elif not all(is_open) or stride != 1:
            first, last = (0, _MAX_INDEX) if stride > 0 else (-1, -_MAX_INDEX)
            start = [first] if is_open[0] else get_entry(begins, item)
            slices.append(
                (start, [last] if is_open[1] else get_entry(ends, item), [axis], [stride])
            )
        axis += 1
    if slices:
        x = add("Slice", x, *(add.join_vectors(*parts) for parts in zip(*slices, strict=True)))
    x = add("Squeeze", x, removed_axes) if removed_axes else x
    return add("Unsqueeze", x, new_axes) if new_axes else x


@translates("ReverseV2")
def _translate_reversal(add: GraphBuilder, op: tf.Operation, x: Value, axes: Value) -> Value:
    count = len(require_constant(axes))
    return add("Slice", x, [-1] * count, [-_MAX_INDEX] * count, add.cast(axes), [-1] * count)


@translates("Roll")
def _translate_roll(add: GraphBuilder, op: tf.Operation, x: Value, *inputs: Value) -> Value:
    for shift, axis in zip(*(np.ravel(require_constant(v)).tolist() for v in inputs), strict=True):
        indices = add.list_indices(x, axis)
        sources = add("Mod", add("Sub", indices, shift), add("Size", indices))
        x = add("Gather", x, sources, axis=axis)
    return x


@translates("GatherV2", "ResourceGather")
def _translate_gather(add: GraphBuilder, op: tf.Operation, x: Value, *inputs: Value) -> Value:
    indices, batch_rank = inputs[0], op.get_attr("batch_dims")
    axis = require_constant(inputs[1]) if op.type == "GatherV2" else batch_rank
    if not batch_rank:
        return add("Gather", x, indices, axis=axis)
    if axis != batch_rank or batch_rank < 0:
        raise NotImplementedError("an axis that does not follow the batch axes")
    # ONNX Runtime's GatherND divides by the batch size, which may be 0.
    rows = add.reshape(x, add.count_elements(x, 0, axis + 1), add("Shape", x, start=axis + 1))
    batch_indices = add("Range", 0, add("Squeeze", add.count_elements(x, 0, axis)), 1)
    offsets = add("Mul", batch_indices, add.count_elements(x, axis, axis + 1))
    unit_axes = [1] * (op.inputs[1].shape.rank - axis)
    offsets = add.reshape(offsets, add("Shape", x, end=axis), unit_axes)
    return add("Gather", rows, add("Add", add.cast(indices), offsets))


@translates("GatherNd")
def _translate_gather_nd(add: GraphBuilder, op: tf.Operation, x: Value, indices: Value) -> Value:
    return add("GatherND", x, add.cast(indices))


def _sum_segments(
    add: GraphBuilder, op: tf.Operation, values: Value, ids: Value, count: Value
) -> str:
    """Sums the rows of `values` by their `(num_rows,)` int64 ids, into `count` (a vector) rows.

    ONNX Runtime's ScatterND updates rows in parallel, which is unsafe if an index repeats.
    """
    row_shape = add("Shape", values, start=1)
    matrix = add("Flatten", values)
    # An extra segment receives the rows whose id is negative, and is then dropped.
    zeros_shape = add.join_vectors(add("Add", count, 1), add("Shape", matrix, start=1))
    zeros = add("Expand", add.cast(0, op.outputs[0].dtype), zeros_shape)
    indices = add("Expand", add("Unsqueeze", add("Max", ids, -1), [1]), add("Shape", matrix))
    sums = add("ScatterElements", zeros, indices, matrix, reduction="add")
    return add.reshape(add("Slice", sums, [0], count), count, row_shape)


@translates("UnsortedSegmentSum")
def _translate_segment_sum(add: GraphBuilder, op: tf.Operation, *inputs: Value) -> Value:
    values, ids, count = inputs[0], *(add.reshape(add.cast(v), [-1]) for v in inputs[1:])
    row_shape = add("Shape", values, start=op.inputs[1].shape.rank)
    return _sum_segments(add, op, add.reshape(values, add("Shape", ids), row_shape), ids, count)


@translates("ScatterNd")
def _translate_scatter(add: GraphBuilder, op: tf.Operation, *inputs: Value) -> Value:
    indices, values, shape = add.cast(inputs[0]), inputs[1], add.cast(inputs[2])
    if op.inputs[0].shape.rank != 2:
        raise NotImplementedError("indices that are not a matrix")
    ids, count = add("Gather", indices, 0, axis=1), add("Gather", shape, [0])
    for axis in range(1, op.inputs[0].shape[1]):
        size = add("Gather", shape, [axis])
        ids = add("Add", add("Mul", ids, size), add("Gather", indices, axis, axis=1))
        count = add("Mul", count, size)
    return add.reshape(_sum_segments(add, op, values, ids, count), shape)


@translates("SparseTensorDenseMatMul")
def _translate_sparse_product(add: GraphBuilder, op: tf.Operation, *inputs: Value) -> Value:
    indices, weights, shape, dense = inputs
    require_attributes(op, adjoint_a=False, adjoint_b=False)
    rows, columns = (add("Gather", indices, axis, axis=1) for axis in (0, 1))
    if SAMPLING_OP_NAME in op.name:
        # Each row of this large matrix has four consecutive entries, so no scattering is needed.
        cells = add("Gather", dense, add.reshape(columns, [-1, 4]))
        return add("Squeeze", add("MatMul", add.reshape(weights, [-1, 1, 4]), cells), [1])
    terms = add("Mul", add("Gather", dense, columns), add("Unsqueeze", weights, [1]))
    return _sum_segments(add, op, terms, rows, add("Gather", shape, [0]))


@translates("InvertPermutation")
def _translate_inversion(add: GraphBuilder, op: tf.Operation, x: Value) -> Value:
    return add("ScatterElements", x, x, add.cast(add.list_indices(x, 0), op.outputs[0].dtype))


@translates("Where")
def _translate_nonzero(add: GraphBuilder, op: tf.Operation, x: Value) -> Value:
    return add("Transpose", add("NonZero", x))


@translates("Unique", "UniqueV2")
def _translate_unique(add: GraphBuilder, op: tf.Operation, x: Value, axes: Value = None) -> Value:
    [axis] = [None] if axes is None else require_constant(axes)
    # ONNX Runtime has no kernel for int32.
    x = add.cast(x) if op.inputs[0].dtype.is_integer else x
    values, _, indices = add.add_node("Unique", [x], 3, axis=axis, sorted=0)
    return add.cast(values, op.outputs[0].dtype), add.cast(indices, op.outputs[1].dtype)
