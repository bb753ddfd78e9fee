"""Writes each signature as an ONNX file, with its class and predicate names as metadata."""

import json
import re
import shutil
from pathlib import Path

import onnx
import tensorflow as tf

from data.errors import InputError
from data.vocabulary import LabelMap
from visrel.inference import serving
from visrel.inference.onnx.builder import ConversionError
from visrel.inference.onnx.conversion import convert_function
from visrel.inference.onnx.quantization import quantize_products
from visrel.inference.onnx.verification import verify_model
from visrel.inference.tracing import get_image_size
from visrel.layers.core import Tensor
from visrel.model_definition import Signature

_PIXELS = tf.TensorSpec((None, None, 3), tf.uint8, "image")
# A protobuf message is limited to 2 GiB, so larger weights need a file of their own.
_MAX_EMBEDDED_BYTES = 2_000_000_000
_WEIGHTS_SUFFIX = ".weights"


def _get_model_domain(path: Path) -> str:
    return f"visrel.{path.stem}"


def is_graph_file(path: Path) -> bool:
    """Whether `write_model` wrote the file under this name. A renamed copy belongs to the user."""
    if not (path.suffix == ".onnx" and path.is_file()):
        return False
    with path.open("rb") as file:
        return onnx.ModelProto(domain=_get_model_domain(path)).SerializeToString() in file.read(256)


def is_model_file(path: Path) -> bool:
    return is_graph_file(path.with_suffix("") if path.suffix == _WEIGHTS_SUFFIX else path)


def write_model(
    signatures: dict[str, Signature], predicates: LabelMap, directory: Path, quantize: bool = False
) -> None:
    """Writes `NAME.onnx` for each signature, and checks it in ONNX Runtime before quantizing it."""
    for name, signature in signatures.items():
        path = directory / f"{name}.onnx"
        try:
            _write_signature(signature, predicates, path)
        except ConversionError as error:
            raise InputError(
                f"The signature {name} cannot be converted to ONNX: {error}. Export a SavedModel "
                "instead."
            ) from error
        if quantize:
            model = onnx.load(path)
            quantize_products(model)
            onnx.save(model, path)


def _write_signature(signature: Signature, predicates: LabelMap, path: Path) -> None:
    specs = [_PIXELS, *signature.input_specs]

    @tf.function(input_signature=specs, autograph=False)
    def compute_outputs(pixels: Tensor, *arguments: Tensor) -> dict[str, Tensor]:
        inputs = dict(zip((spec.name for spec in signature.input_specs), arguments, strict=True))
        inputs, conditions = serving.prepare_inputs(inputs, get_image_size(pixels))
        conditions |= _compute_id_conditions(inputs, signature, predicates)
        return signature.compute(pixels, *_require_conditions(conditions, list(inputs.values())))

    model = convert_function(compute_outputs, specs)
    model.domain = _get_model_domain(path)
    names = {"objects": signature.classes, "predicates": predicates}
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in names.items()})
    is_large = sum(len(tensor.raw_data) for tensor in model.graph.initializer) > _MAX_EMBEDDED_BYTES
    weights_path = path.with_name(path.name + _WEIGHTS_SUFFIX)
    onnx.save(model, path, save_as_external_data=is_large, location=weights_path.name)
    if is_large:
        # The library makes this file readable by its owner alone, which a server may not be.
        shutil.copymode(path, weights_path)
    del model
    verify_model(path, compute_outputs, specs)


def _compute_id_conditions(
    inputs: dict[str, Tensor], signature: Signature, predicates: LabelMap
) -> serving.Conditions:
    """ONNX would read a negative id from the end of a table, and others as a row of zeros."""
    class_ids = signature.class_ids
    ranges = dict.fromkeys(serving.CLASS_ID_KEYS, (min(class_ids), max(class_ids)))
    ranges |= dict.fromkeys(serving.PREDICATE_ID_KEYS, (0, len(predicates) - 1))
    return {
        f"{key} contains an unknown id.": tf.reduce_all(
            (inputs[key] >= min_id) & (inputs[key] <= max_id)
        )
        for key, (min_id, max_id) in ranges.items()
        if key in inputs
    }


def _require_conditions(conditions: serving.Conditions, inputs: list[Tensor]) -> list[Tensor]:
    """Returns `inputs` through operations that fail unless all `conditions` hold.

    ONNX has no assertion. An index out of range is an error, whose message has the node's name.
    """
    zero = tf.constant(0)
    for message, condition in conditions.items():
        index = zero + tf.cast(~condition, tf.int32)
        zero = tf.gather([0], index, name=re.sub(r"\W+", "_", message.rstrip(".")))
    return [values + tf.cast(zero, values.dtype) for values in inputs]
