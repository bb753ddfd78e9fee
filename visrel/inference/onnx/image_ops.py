"""Translates TensorFlow's convolutions, pooling, resizing and NMS to ONNX."""

from typing import Any

import numpy as np
import tensorflow as tf

from visrel.inference.onnx.builder import (
    GraphBuilder,
    Value,
    require_attributes,
    require_constant,
    translates,
)


def _apply_channels_first(
    add: GraphBuilder, op_type: str, images: Value, *inputs: Value, **attributes: Any
) -> str:
    """ONNX Runtime removes the transpositions between consecutive operations."""
    planes = add("Transpose", images, perm=[0, 3, 1, 2])
    return add("Transpose", add(op_type, planes, *inputs, **attributes), perm=[0, 2, 3, 1])


def _get_window_attributes(op: tf.Operation) -> dict[str, Any]:
    require_attributes(op, data_format=b"NHWC")
    modes = {b"SAME": "SAME_UPPER", b"VALID": "VALID"}
    if op.get_attr("padding") not in modes:
        raise NotImplementedError("explicit padding")
    return {"strides": op.get_attr("strides")[1:3], "auto_pad": modes[op.get_attr("padding")]}


@translates("Conv2D", "DepthwiseConv2dNative")
def _translate_convolution(add: GraphBuilder, op: tf.Operation, x: Value, kernel: Value) -> Value:
    require_attributes(op, dilations=[1] * 4)
    height, width, input_channels, _ = op.inputs[1].shape
    if op.type == "DepthwiseConv2dNative":
        kernel, group_count = add.reshape(kernel, [height, width, 1, -1]), input_channels
    else:
        group_count = (op.inputs[0].shape[3] or input_channels) // input_channels
    kernel = add("Transpose", kernel, perm=[3, 2, 0, 1])
    attributes = _get_window_attributes(op)
    return _apply_channels_first(add, "Conv", x, kernel, group=group_count, **attributes)


@translates("MaxPool", "AvgPool")
def _translate_pooling(add: GraphBuilder, op: tf.Operation, x: Value) -> Value:
    op_type, window = op.type.replace("Avg", "Average"), op.get_attr("ksize")[1:3]
    return _apply_channels_first(add, op_type, x, kernel_shape=window, **_get_window_attributes(op))


@translates("ResizeBilinear", "ScaleAndTranslate")
def _translate_resize(
    add: GraphBuilder, op: tf.Operation, x: Value, size: Value, *_: Value
) -> Value:
    """Translates the bilinear forms of `tf.image.resize`, whose scale follows from `size`."""
    antialias = op.type == "ScaleAndTranslate"
    if antialias:
        require_attributes(op, kernel_type=b"triangle", antialias=True)
    else:
        require_attributes(op, half_pixel_centers=True)
    leading_shape = add("Gather", add("Shape", x), [0, 3])
    shape = add.join_vectors(leading_shape, add.cast(size))
    attributes = {"mode": "linear", "antialias": antialias, "exclude_outside": antialias}
    return _apply_channels_first(
        add, "Resize", add.cast(x, tf.float32), "", "", shape, **attributes
    )


@translates("NonMaxSuppressionV3")
def _translate_nms(add: GraphBuilder, op: tf.Operation, *inputs: Value) -> Value:
    boxes, scores, max_count, *thresholds = inputs
    batch = add("Unsqueeze", boxes, [0]), add("Unsqueeze", scores, [0, 1])
    selected = add("NonMaxSuppression", *batch, add.cast(max_count), *thresholds)
    return add.cast(add("Gather", selected, 2, axis=1), tf.int32)


@translates("CombinedNonMaxSuppression")
def _translate_combined_nms(add: GraphBuilder, op: tf.Operation, *inputs: Value) -> Value:
    boxes, scores, max_per_class, max_total, *thresholds = inputs
    require_attributes(op, pad_per_class=False, clip_boxes=True)
    if op.inputs[0].shape[0] != 1 or op.inputs[0].shape[2] != 1:
        raise NotImplementedError("several images, or boxes that differ between classes")
    boxes, scores = add("Squeeze", boxes, [2]), add("Transpose", scores, perm=[0, 2, 1])
    # Each row has an image, a class and a box index.
    selected = add("NonMaxSuppression", boxes, scores, add.cast(max_per_class), *thresholds)
    max_total = [require_constant(max_total)]
    count = add("Min", add("Shape", selected, end=1), max_total)
    top_scores, order = add.add_node("TopK", [add("GatherND", scores, selected), count], 2)
    labels, indices = (add("Gather", add("Gather", selected, order), i, axis=1) for i in (1, 2))
    top_boxes = add("Gather", add("Squeeze", boxes, [0]), indices)
    top_boxes = add("Clip", top_boxes, np.zeros((), np.float32), np.ones((), np.float32))
    paddings = add.join_vectors([0], add("Sub", max_total, count))
    padded = (
        add("Unsqueeze", add("Pad", values, paddings, "", [0]), [0])
        for values in (top_boxes, top_scores, add.cast(labels, tf.float32))
    )
    return *padded, add.cast(count, tf.int32)
