"""Describes a requested run, and decides whether a run directory can resume it."""

import dataclasses
import hashlib
from collections.abc import Container
from pathlib import Path
from typing import Any

from data.common.flags import format_flag_name
from data.errors import InputError, format_truncated_list
from data.store import Store
from visrel import checkpoint
from visrel.model_definition import ModelDefinition
from visrel.options import STORED_PATH, TrainOptions
from visrel.run_folder import Manifest, RunDirectory, find_checkpoint

OVERWRITE_ADVICE = "Choose another --save-dir, or add --overwrite."

_BUILT_IN_VECTOR_SOURCES = "minilm", "random"


def build_manifest(
    definition: ModelDefinition[Any], options: TrainOptions, train_split: Store, val_split: Store
) -> Manifest:
    """Identifies every input by its content, so that the manifest contains no path."""
    stores = train_split, val_split, *map(Store, options.extra_input_splits)
    fingerprints = [store.fingerprint for store in stores]
    input_paths = [
        path
        for path in map(str, options.extra_input_files)
        if path not in _BUILT_IN_VECTOR_SOURCES and Path(path).is_file()
    ]
    for path in input_paths:
        with Path(path).open("rb") as file:
            fingerprints.append(hashlib.file_digest(file, "sha256").hexdigest())
    for source_run in options.source_runs:
        fingerprints.append(checkpoint.compute_fingerprint(find_checkpoint(source_run)[2]))
    normalized_paths = set(map(Path, input_paths))
    stored_options = {
        name: _redact_paths(value, normalized_paths)
        for name, value in options.serialize_options().items()
    }
    objects, predicates = map(list, train_split.vocabulary)
    return Manifest(definition.name, stored_options, objects, predicates, fingerprints)


def _redact_paths(value: object, input_paths: Container[Path]) -> object:
    if isinstance(value, list):
        return [_redact_paths(item, input_paths) for item in value]
    is_path = isinstance(value, str) and (Path(value).is_absolute() or Path(value) in input_paths)
    return STORED_PATH if is_path else value


def _is_same_value(stored: object, requested: object) -> bool:
    """A redacted path matches any path, because `Manifest.data` compares the contents."""
    if isinstance(stored, list) and isinstance(requested, list):
        return len(stored) == len(requested) and all(
            map(_is_same_value, stored, requested, strict=True)
        )
    if isinstance(stored, str) and isinstance(requested, str):
        return stored == requested or STORED_PATH in (stored, requested)
    return stored == requested


def keep_former_defaults[OptionsT: TrainOptions](options: OptionsT) -> OptionsT:
    """Returns `options` with each changed default at the value that the run in `save_dir` has.

    The command that started a run then still resumes it after an upgrade.
    """
    if options.overwrite or not options.save_dir:
        return options
    run_directory = RunDirectory(options.save_dir)
    if not has_completed_epochs(run_directory):
        return options
    stored = run_directory.read_manifest().options
    former_values = {
        field.name: field.metadata["former_default"]
        for field in dataclasses.fields(options)
        if "former_default" in field.metadata
        and stored.get(field.name, field.metadata.get("legacy_value"))
        == field.metadata["former_default"]
        != getattr(options, field.name)
    }
    for name, value in former_values.items():
        print(f"{run_directory.path} keeps the value {value} of {format_flag_name(name)}.")
    return dataclasses.replace(options, **former_values)


def is_resumable(
    run_directory: RunDirectory, definition: ModelDefinition[Any], requested: Manifest
) -> bool:
    """Returns whether `run_directory` contains completed epochs of the `requested` run.

    Raises:
        InputError: if it contains a different run, or files that training would overwrite.
    """
    if not has_completed_epochs(run_directory):
        return False
    path, stored = run_directory.path, run_directory.read_manifest()
    if stored.paper != requested.paper:
        raise InputError(f"{path} contains a {stored.paper} run. {OVERWRITE_ADVICE}")
    if stored.data != requested.data:
        raise InputError(
            f"{path} contains a run with different data, input files or initial weights. "
            f"{OVERWRITE_ADVICE}"
        )
    stored_options = run_directory.read_options(definition.options).serialize_options()
    changed_flags = [
        f"{format_flag_name(name)} {stored_options[name]}"
        for name, value in requested.options.items()
        if name != "epochs" and not _is_same_value(stored_options[name], value)
    ]
    if changed_flags:
        raise InputError(
            f"{path} contains a run with {format_truncated_list(changed_flags)}. {OVERWRITE_ADVICE}"
        )
    if not run_directory.latest.exists():
        raise InputError(
            f"{path} has no {run_directory.latest.name} to resume from. {OVERWRITE_ADVICE}"
        )
    return True


def has_completed_epochs(run_directory: RunDirectory) -> bool:
    """Returns False if starting a run in `run_directory` loses nothing.

    Raises:
        InputError: if it contains no run, but files that training would overwrite.
    """
    if run_directory.manifest.exists():
        run_directory.read_manifest()  # Another program's run.json must not be replaced.
        return run_directory.history.exists() or run_directory.best.exists()
    if names := [path.name for path in run_directory.artifact_paths if path.exists()]:
        raise InputError(
            f"{run_directory.path} already has {format_truncated_list(names)}. {OVERWRITE_ADVICE}"
        )
    return False
