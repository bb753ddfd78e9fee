"""Saves and restores named weights in safetensors files. Reading one cannot execute code."""

import hashlib
import json
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np
import safetensors
import safetensors.numpy
import tensorflow as tf

from data.common.files import parse_json, write_file_atomically
from data.errors import InputError, format_truncated_list
from visrel.hub import HubLayer, get_hub_layers
from visrel.layers.core import ConstantTable, iterate_nested_layers

Variables = dict[str, keras.Variable]

_STAGING_NAME = ".checkpoint.partial"
_NOTES_KEY = "notes"
_CHECKSUM_PREFIX = "crc32/"
_TRAINING_STATE_PREFIXES = "optimizer/", "seeds/"


def get_frozen_hub_layers(model: keras.Model) -> list[HubLayer]:
    return [layer for layer in get_hub_layers(model) if not layer.trainable_weights]


def get_model_variables(model: keras.Model) -> Variables:
    """Returns the weights to checkpoint: all except those restored from the hub or the priors."""
    constant_tables: list[keras.layers.Layer] = [
        layer for layer in iterate_nested_layers(model) if isinstance(layer, ConstantTable)
    ]
    excluded_layers = constant_tables + get_frozen_hub_layers(model)
    excluded_ids = {id(weight) for layer in excluded_layers for weight in layer.weights}
    weights = [weight for weight in model.weights if id(weight) not in excluded_ids]
    weights_by_path = {weight.path: weight for weight in weights}
    assert len(weights_by_path) == len(weights), "two weights have the same path"
    return weights_by_path


def get_training_state(model: keras.Model, optimizer: keras.optimizers.Optimizer) -> Variables:
    """Returns the optimizer's variables and the dropout seeds, which the next step depends on."""
    seeds = [variable for variable in model.variables if variable.name == "seed_generator_state"]
    return {f"optimizer/{variable.name}": variable for variable in optimizer.variables} | {
        f"seeds/{index}": variable for index, variable in enumerate(seeds)
    }


def _compute_checksum(content: np.ndarray | str) -> str:
    return str(zlib.crc32(content.encode() if isinstance(content, str) else content.data))


def save_checkpoint(path: Path, variables: Variables, metadata: object) -> None:
    """Writes `variables`, `metadata` as JSON under the key `notes`, and a checksum of each."""
    arrays = {name: _view_as_array(variable) for name, variable in variables.items()}
    header = {_NOTES_KEY: json.dumps(metadata)}
    header |= {
        _CHECKSUM_PREFIX + name: _compute_checksum(content)
        for name, content in (arrays | header).items()
    }
    with write_file_atomically(path) as temporary_path:
        _write_safetensors(temporary_path, arrays, header)


def _view_as_array(variable: keras.Variable) -> np.ndarray:
    """`numpy()` would copy a CPU's tensor, which doubles the peak memory of a large model."""
    return np.asarray(tf.convert_to_tensor(variable.value)._numpy(), order="C")


def _write_safetensors(path: Path, arrays: dict[str, np.ndarray], header: dict[str, str]) -> None:
    """The library writes a private file with a random name, which a killed process would leave."""
    staging = path.with_name(_STAGING_NAME)
    staging.mkdir(exist_ok=True)
    try:
        safetensors.numpy.save_file(arrays, staging / path.name, header)
        path.touch()
        shutil.copymode(path, staging / path.name)
        (staging / path.name).replace(path)
    except safetensors.SafetensorError as error:
        raise InputError(f"No checkpoint can be written to {path.parent}: {error}") from error
    finally:
        shutil.rmtree(staging)


class CheckpointReader:
    """Verifies what it reads. Checkpoints of version 0.1.0 have no checksums to verify."""

    def __init__(self, path: Path, file: safetensors.safe_open) -> None:
        self._path = path
        self._file = file
        self._header: dict[str, str] = file.metadata() or {}

    def keys(self) -> list[str]:
        return self._file.keys()

    def get_tensor(self, name: str) -> np.ndarray:
        return self._verify_checksum(name, self._file.get_tensor(name))

    def get_notes(self) -> str:
        return self._verify_checksum(_NOTES_KEY, self._header.get(_NOTES_KEY, "null"))

    def assign_variables(self, variables: Variables) -> None:
        shapes = {name: tuple(self._file.get_slice(name).get_shape()) for name in self.keys()}
        invalid_names = [
            name for name in variables if shapes.get(name) != tuple(variables[name].shape)
        ]
        if invalid_names:
            raise InputError(
                f"Checkpoint {self._path} has missing weights or mismatched shapes: "
                f"{format_truncated_list(invalid_names)}."
            )
        for name, variable in variables.items():
            variable.assign(self.get_tensor(name))

    def _verify_checksum[T: (np.ndarray, str)](self, name: str, content: T) -> T:
        expected = self._header.get(_CHECKSUM_PREFIX + name)
        if expected is not None and expected != _compute_checksum(content):
            raise InputError(
                f"Checkpoint {self._path} is corrupt: {name} does not match its checksum."
            )
        return content


@contextmanager
def open_checkpoint(path: Path) -> Iterator[CheckpointReader]:
    try:
        # Memory mapping would keep every tensor resident, in addition to the model's own copy.
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            yield CheckpointReader(path, file)
    except safetensors.SafetensorError as error:
        raise InputError(f"Checkpoint {path} is truncated or corrupt ({error}).") from error


def restore_checkpoint(path: Path, weights: Variables) -> None:
    """Assigns the result of `get_model_variables`. The file must contain exactly these weights."""
    with open_checkpoint(path) as file:
        unknown_names = [
            name
            for name in sorted(file.keys() - weights.keys())
            if not name.startswith(_TRAINING_STATE_PREFIXES)
        ]
        if unknown_names:
            raise InputError(
                f"Checkpoint {path} has weights that the model lacks: "
                f"{format_truncated_list(unknown_names)}. Load it with the code that trained it."
            )
        file.assign_variables(weights)


def restore_training_state(path: Path, training_state: Variables) -> None:
    """Assigns the result of `get_training_state`."""
    with open_checkpoint(path) as file:
        file.assign_variables(training_state)


def read_metadata(path: Path) -> Any:
    """Returns the `metadata` argument of `save_checkpoint`."""
    with open_checkpoint(path) as file:
        return parse_json(file.get_notes(), path)


def compute_fingerprint(path: Path) -> str:
    """Identifies a checkpoint by its notes, which contain exact losses. Reads no weights."""
    with open_checkpoint(path) as file:
        return hashlib.sha256(repr({_NOTES_KEY: file.get_notes()}).encode()).hexdigest()
