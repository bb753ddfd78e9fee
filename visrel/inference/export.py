"""Writes a run as a SavedModel or as ONNX files, which do not depend on this project."""

import dataclasses
import functools
import re
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from data.common.files import get_temporary_path, validate_writable
from data.errors import InputError
from data.vocabulary import LabelMap
from visrel.inference import saved_model
from visrel.inference.options import ExportOptions
from visrel.layers.fast_ops import use_portable_operations
from visrel.model_definition import ModelDefinition, Run, Signature
from visrel.run_folder import load_run

_STAGING_NAME = ".export.partial"
# A freshly formatted volume contains lost+found.
_IGNORED_NAMES = {_STAGING_NAME, "lost+found"}
# TensorFlow's loader treats the path as a glob pattern, which these would stop matching itself.
_GLOB_SYNTAX = re.compile(r"\[[^/]+\]|\\")


class _Format(NamedTuple):
    """An export format.

    Attributes:
        write_model: takes the signatures, the predicates, and an empty directory.
        is_graph_file, is_model_file: whether a path in an export is a graph, or any of its files.
    """

    description: str
    write_model: Callable[[dict[str, Signature], LabelMap, Path], None]
    is_graph_file: Callable[[Path], bool]
    is_model_file: Callable[[Path], bool]


def _load_format(options: ExportOptions) -> _Format:
    if options.format == "onnx":
        from visrel.inference.onnx import model_files as module  # Slow to import.

        write_model = functools.partial(module.write_model, quantize=options.precision == "int8")
        return _Format("an ONNX model", write_model, module.is_graph_file, module.is_model_file)
    return _Format(
        "a SavedModel",
        saved_model.write_model,
        saved_model.is_graph_file,
        saved_model.is_model_file,
    )


def export(definition: ModelDefinition[Any], options: ExportOptions) -> Path:
    model_format, directory = _load_format(options), options.export_dir
    _validate_export_directory(options, model_format)
    with use_portable_operations():
        run = _load_unquantized_run(definition, options)
        signatures = _build_signatures(definition, run, options)
        try:
            _save_model(model_format, signatures, run.vocabulary.predicates, directory.resolve())
        except (OSError, tf.errors.OpError) as error:
            # TensorFlow's message ends with the cause, after the operation and a temporary path.
            message = error.strerror if isinstance(error, OSError) else error.message
            reason = str(message).split("[Op:")[0].rpartition("; ")[2].strip().partition("\n")[0]
            raise InputError(f"--export-dir {directory} cannot be written: {reason}") from error
    print(f"Wrote {model_format.description} to {directory}. Signatures: {', '.join(signatures)}")
    return directory


def _load_unquantized_run(definition: ModelDefinition[Any], options: ExportOptions) -> Run[Any]:
    """An int8 model is traced in float32, and quantized after its conversion."""
    precision = "float32" if options.format == "onnx" else options.precision
    run = load_run(definition, options.model_checkpoint, precision)
    if options.precision == "int8" and not run.options.is_open_vocabulary:
        raise InputError("--precision int8 requires a run with OWL-ViT, such as a pretrained one.")
    return dataclasses.replace(run, is_quantized=False)


def _build_signatures(
    definition: ModelDefinition[Any], run: Run[Any], options: ExportOptions
) -> dict[str, Signature]:
    builders = definition.build_signatures(run, options)
    names = options.signatures or builders
    if unknown_names := [name for name in names if name not in builders]:
        raise InputError(
            f"--signatures {unknown_names[0]} is unknown. This run has {', '.join(builders)}."
        )
    return {name: builders[name]() for name in dict.fromkeys(names)}


def _save_model(
    model_format: _Format, signatures: dict[str, Signature], predicates: LabelMap, directory: Path
) -> None:
    """Writes the complete model to a staging directory before it changes `directory`."""
    # An existing directory may be a mount point, which cannot be renamed or be renamed into.
    is_existing = directory.exists()
    staging = directory / _STAGING_NAME if is_existing else get_temporary_path(directory)
    shutil.rmtree(staging, ignore_errors=True)
    new_model, old_model = staging / "new", staging / "old"
    try:
        old_model.mkdir(parents=True)
        new_model.mkdir()
        model_format.write_model(signatures, predicates, new_model)
        if is_existing:
            _replace_model_files(model_format, directory, new_model, old_model)
        else:
            new_model.rename(directory)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _replace_model_files(
    model_format: _Format, directory: Path, new_model: Path, old_model: Path
) -> None:
    """Moves the model in `directory` to `old_model`, and that in `new_model` to `directory`."""
    # A graph leaves first and arrives last, so it is never loaded with another model's weights.
    old_paths, new_paths = (
        sorted(filter(model_format.is_model_file, source.iterdir()), key=model_format.is_graph_file)
        for source in (directory, new_model)
    )
    moves = [(path, old_model / path.name) for path in reversed(old_paths)]
    moves += [(path, directory / path.name) for path in new_paths]
    with ExitStack() as rollback:
        for source, target in moves:
            source.rename(target)
            rollback.callback(target.rename, source)
        rollback.pop_all()


def _validate_export_directory(options: ExportOptions, model_format: _Format) -> None:
    directory = options.export_dir
    if options.format == "saved-model" and (match := _GLOB_SYNTAX.search(directory.as_posix())):
        raise InputError(
            f"--export-dir {directory} contains {match[0]}, which TensorFlow would read as a glob "
            "pattern when it loads the model. Choose a path without brackets and backslashes."
        )
    validate_writable(directory, f"--export-dir {directory}")
    entries = directory.iterdir() if directory.exists() else ()
    paths = [path for path in entries if path.name not in _IGNORED_NAMES]
    if not paths:
        return
    # A killed export may have left the staging directory, and the weights without the graph.
    is_model = (directory / _STAGING_NAME).exists() or any(map(model_format.is_graph_file, paths))
    if not (is_model and all(map(model_format.is_model_file, paths))):
        raise InputError(f"{directory} contains other files. Choose an empty or new --export-dir.")
    if not options.overwrite:
        raise InputError(
            f"{directory} contains {model_format.description}. Add --overwrite to replace it."
        )
