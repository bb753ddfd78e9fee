"""Writes signatures as a SavedModel, whose functions take encoded images and names."""

import inspect
from collections.abc import Callable
from pathlib import Path

import tensorflow as tf

from data.vocabulary import LabelMap
from visrel.inference import serving
from visrel.inference.tracing import get_image_size
from visrel.layers.core import Tensor
from visrel.model_definition import Signature

_GRAPH_NAME = "saved_model.pb"
_FILE_NAMES = {_GRAPH_NAME, "fingerprint.pb", "variables", "assets"}
_PADDING_VALUES = {tf.string: "", tf.int32: -1, tf.float32: 0.0}

type _Function = tf.types.experimental.PolymorphicFunction
type _TensorArrays = dict[str, tf.TensorArray]


def is_graph_file(path: Path) -> bool:
    return path.name == _GRAPH_NAME


def is_model_file(path: Path) -> bool:
    return path.name in _FILE_NAMES


def write_model(signatures: dict[str, Signature], predicates: LabelMap, directory: Path) -> None:
    """Writes each signature for one image, and with the suffix `_batch` for a batch."""
    functions = {name: _wrap_signature(entry, predicates) for name, entry in signatures.items()}
    module = tf.Module()
    module.weights = [
        variable
        for function in functions.values()
        for variable in function.get_concrete_function().variables
    ]
    functions |= {f"{name}_batch": _add_batch_axis(entry) for name, entry in functions.items()}
    for name, function in functions.items():
        setattr(module, name, function)
    default_name = next(iter(signatures))
    module.objects = tf.Variable(list(signatures[default_name].classes), trainable=False)
    module.predicates = tf.Variable(list(predicates), trainable=False)
    functions["serving_default"] = functions[default_name]
    tf.saved_model.save(module, str(directory), functions)


def _trace_with_named_arguments(
    function: Callable[..., dict[str, Tensor]], specs: list[tf.TensorSpec]
) -> _Function:
    """Callers of the loaded function may then pass each input by position or by its name."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = inspect.Signature([inspect.Parameter(spec.name, kind) for spec in specs])

    def serve(*args: Tensor, **kwargs: Tensor) -> dict[str, Tensor]:
        return function(*parameters.bind(*args, **kwargs).args)

    serve.__signature__ = parameters  # type: ignore[attr-defined]
    return tf.function(serve, input_signature=specs, autograph=False)


def _wrap_signature(signature: Signature, predicates: LabelMap) -> _Function:
    """Adds image decoding, input validation, and the conversions between names and ids."""
    classes = LabelMap([*signature.classes, *signature.special_labels], "class")
    class_ids = signature.class_ids
    label_maps = dict.fromkeys(serving.CLASS_ID_KEYS, classes)
    label_maps |= dict.fromkeys(serving.PREDICATE_ID_KEYS, predicates)

    def rename_key(key: str) -> str:
        return key.replace("labels", "names")

    def convert_input(key: str, values: Tensor) -> Tensor:
        if key not in label_maps:
            return values
        indices = serving.lookup_label_ids(values, label_maps[key])
        return tf.gather(class_ids, indices) if key in serving.CLASS_ID_KEYS else indices

    def serve(image: Tensor, *arguments: Tensor) -> dict[str, Tensor]:
        pixels = serving.decode_upright(image)
        inputs = {
            spec.name: convert_input(spec.name, values)
            for spec, values in zip(signature.input_specs, arguments, strict=True)
        }
        inputs, conditions = serving.prepare_inputs(inputs, get_image_size(pixels))
        with serving.assert_conditions(conditions):
            valid_inputs = [tf.identity(values) for values in inputs.values()]
        return {
            rename_key(key): tf.gather(list(label_maps[key]), value) if key in label_maps else value
            for key, value in signature.compute(pixels, *valid_inputs).items()
        }

    specs = [
        tf.TensorSpec(spec.shape, tf.string, rename_key(spec.name))
        if spec.name in label_maps
        else spec
        for spec in signature.input_specs
    ]
    return _trace_with_named_arguments(serve, [serving.IMAGE, *specs])


def _add_batch_axis(function: _Function) -> _Function:
    """Returns a function that calls `function` for each image, with padded inputs and outputs."""
    specs = function.input_signature
    output_specs = function.get_concrete_function().structured_outputs

    def serve_batch(images: Tensor, *arguments: Tensor) -> dict[str, Tensor]:
        batch_size = tf.size(images)
        conditions = {
            f"The batch sizes of image and {spec.name} differ.": tf.shape(values)[0] == batch_size
            for spec, values in zip(specs[1:], arguments, strict=True)
        }
        with serving.assert_conditions(conditions):
            batch_size = tf.identity(batch_size)

        def serve_row(
            index: Tensor, values: _TensorArrays, shapes: _TensorArrays
        ) -> tuple[Tensor, _TensorArrays, _TensorArrays]:
            inputs = _remove_padding([argument[index] for argument in arguments])
            outputs = function(images[index], *inputs)
            return (
                index + 1,
                {key: values[key].write(index, tf.reshape(outputs[key], (-1,))) for key in outputs},
                {key: shapes[key].write(index, tf.shape(outputs[key])) for key in outputs},
            )

        values, shapes = {}, {}
        for key, spec in output_specs.items():
            values[key] = tf.TensorArray(
                spec.dtype, batch_size, infer_shape=False, element_shape=(None,)
            )
            shapes[key] = tf.TensorArray(tf.int32, batch_size, element_shape=(spec.shape.rank,))
        # One image already uses every core, and concurrent images would multiply peak memory.
        _, values, shapes = tf.while_loop(
            lambda index, *_: index < batch_size,
            serve_row,
            (0, values, shapes),
            parallel_iterations=1,
        )
        return {
            key: _stack_with_padding(values[key].concat(), shapes[key].stack(), spec.shape)
            for key, spec in output_specs.items()
        }

    batch_specs = [tf.TensorSpec((None, *spec.shape), spec.dtype, spec.name) for spec in specs]
    return _trace_with_named_arguments(serve_batch, batch_specs)


def _remove_padding(inputs: list[Tensor]) -> list[Tensor]:
    """Drops the trailing rows in which every input is padding: a box of zeros, or an empty name."""
    if not inputs:
        return []
    end_indices = []
    for values in inputs:
        is_given = values != _PADDING_VALUES[values.dtype]
        end_indices.append(tf.cast(tf.where(is_given)[:, 0], tf.int32) + 1)
    row_count = tf.reduce_max(tf.concat([[0], *end_indices], axis=0))
    return [values[:row_count] for values in inputs]


def _stack_with_padding(flat_values: Tensor, shapes: Tensor, row_shape: tf.TensorShape) -> Tensor:
    """Pads tensors to their maximum shape, and stacks them.

    Args:
        flat_values: the concatenation of the flattened tensors.
        shapes: `(batch_size, rank)`, the shape of each tensor.
        row_shape: their common static shape.
    """
    batch_size = tf.shape(shapes)[0]
    valid_mask = tf.fill([batch_size], True)
    for axis, static_size in enumerate(row_shape):
        axis_mask = tf.sequence_mask(shapes[:, axis], static_size)
        mask_shape = batch_size, *[1] * axis, tf.shape(axis_mask)[1]
        valid_mask = valid_mask[..., None] & tf.reshape(axis_mask, mask_shape)
    flat_mask = tf.cast(tf.reshape(valid_mask, (-1,)), tf.int32)
    table = tf.concat([[_PADDING_VALUES[flat_values.dtype]], flat_values], axis=0)
    padded = tf.reshape(tf.gather(table, tf.cumsum(flat_mask) * flat_mask), tf.shape(valid_mask))
    return tf.ensure_shape(padded, (None, *row_shape))
