"""Replaces products with constant matrices in an ONNX model by int8 products."""

import numpy as np
import onnx

from visrel.inference.onnx.builder import GraphBuilder, Value

# The blocks have 95% of the weights. The patch embedding and the heads stay in float32.
_BLOCK_SCOPE = "vision_model_encoder_layers"
_RUNTIME_DOMAIN = "com.microsoft"
# Without VNNI, x86 CPUs add two products in 16 bits, which saturates for larger weights. Using
# this limit on every CPU makes the model independent of the hardware.
_MAX_WEIGHT = 64
_MIN_SCALE = np.array(1e-12, np.float32)


def quantize_products(model: onnx.ModelProto) -> None:
    """Quantizes, in place, the linear layers in the blocks of OWL-ViT's image encoder.

    Weights have one scale per column, and activations one per row. ONNX Runtime's own quantizer
    uses one scale for all rows, which doubles the error of a transformer that has outlier tokens.
    """
    graph, add = model.graph, GraphBuilder()
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    normalized_inputs: dict[str, tuple[Value, Value]] = {}
    for node in graph.node:
        is_selected = node.op_type == "MatMul" and _BLOCK_SCOPE in node.name
        if not (is_selected and node.input[1] in initializers):
            add.nodes.append(node)
            continue
        add.scope = f"{node.name}/int8"
        inputs, kernel_name = node.input
        if inputs not in normalized_inputs:
            normalized_inputs[inputs] = _normalize_rows(add, inputs)
        rows, row_scales = normalized_inputs[inputs]
        weights = _quantize_columns(onnx.numpy_helper.to_array(initializers[kernel_name]))
        add("Mul", add("DynamicQuantizeMatMul", rows, *weights, domain=_RUNTIME_DOMAIN), row_scales)
        add.nodes[-1].output[0] = node.output[0]

    replaced_names = {node.input[1] for node in graph.node if node.op_type == "MatMul"}
    replaced_names -= {name for node in add.nodes for name in node.input}
    del graph.node[:]
    graph.node.extend(add.nodes)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in replaced_names:
            del graph.initializer[index]
    add.append_constants(graph)
    model.opset_import.append(onnx.helper.make_opsetid(_RUNTIME_DOMAIN, 1))


def _normalize_rows(add: GraphBuilder, values: Value) -> tuple[Value, Value]:
    """Returns `(..., dim)` rows with a largest magnitude of 1, and their `(..., 1)` scales."""
    scales = add("Max", add("ReduceMax", add("Abs", values), [-1]), _MIN_SCALE)
    return add("Mul", values, add("Reciprocal", scales)), scales


def _quantize_columns(kernel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `(input_dim, output_dim)` int8 weights, and their `(output_dim,)` scales."""
    scales = np.maximum(np.abs(kernel).max(axis=0) / _MAX_WEIGHT, _MIN_SCALE)
    return np.round(kernel / scales).astype(np.int8), scales
