"""The run directory, which training writes and all other commands read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from data.common.files import (
    get_temporary_path,
    read_json,
    validate_content,
    write_file_atomically,
    write_json,
)
from data.errors import InputError, prefix_errors
from data.image_keys import KEY_DTYPE
from data.sequence import Arrays
from data.store import Store
from data.vocabulary import Vocabulary
from visrel import checkpoint
from visrel.layers.graph import describe_architecture, is_same_architecture
from visrel.layers.precision import configure_tensor_float_32, should_quantize
from visrel.model_definition import ModelDefinition, Run
from visrel.options import InferencePrecision, TrainOptions
from visrel.startup import require_default_keras_config
from visrel.stored_options import upgrade_stored_options
from visrel.variants import get_variant

# Version 2 stores triplet counts sparsely. `PairTable.from_priors` converts those of version 1.
FORMAT_VERSION = 2


@dataclass(frozen=True)
class Manifest:
    """The content of `run.json`.

    Attributes:
        paper: the `ModelDefinition.name` of the model.
        data: fingerprints of the splits, files and checkpoints that the run reads.
    """

    paper: str
    options: dict[str, Any]
    objects: list[str]
    predicates: list[str]
    data: list[str]
    format_version: int = FORMAT_VERSION

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.from_names(self.objects, self.predicates)

    def is_training_split(self, store: Store) -> bool:
        """Returns whether the run was trained on `store`, or on a subset of it."""
        return bool(self.data) and self.data[0].partition("[")[0] == store.fingerprint


class _StoredArrays(dict[str, np.ndarray]):
    """Reports a missing array as an error in its file, wherever a model looks it up."""

    path: Path

    def __missing__(self, key: str) -> NoReturn:
        raise InputError(f"{self.path} has no array {key!r}: it is corrupt, or from another run.")


def _read_arrays(path: Path) -> Arrays:
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = _StoredArrays(file)
    except Exception as error:  # zipfile, zlib and NumPy raise many unrelated types.
        reason = " ".join(str(error).split())[:100]
        raise InputError(f"{path} is missing or corrupt ({reason}).") from error
    arrays.path = path
    return arrays


def _write_arrays(path: Path, arrays: Arrays) -> None:
    with write_file_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "run.json"
        self.priors = path / "priors.npz"
        self.image_keys = path / "image_keys.npz"
        self.best = path / "best.safetensors"
        self.latest = path / "latest.safetensors"
        self.history = path / "history.json"
        self.architecture = path / "architecture.json"
        self.logs = path / "logs"

    def read_manifest(self) -> Manifest:
        if not self.manifest.is_file():
            raise InputError(f"{self.path} is not a run directory: it has no {self.manifest.name}.")
        content = read_json(self.manifest, dict[str, Any], "a visrel run")
        version = content.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(f"{self.path} was written by a newer visrel. Upgrade to read it.")
        return validate_content(content, Manifest, self.manifest, "a visrel run")

    def read_options[OptionsT: TrainOptions](
        self, options_type: type[OptionsT], **overrides: object
    ) -> OptionsT:
        stored_options = self.read_manifest().options
        with prefix_errors(self.manifest):
            return options_type.of(
                **upgrade_stored_options(options_type, stored_options) | overrides
            )

    def read_priors(self) -> Arrays:
        return _read_arrays(self.priors)

    def read_image_keys(self) -> np.ndarray:
        """Returns the `data.image_keys` of the images that the run learned from, if it has them."""
        if not self.image_keys.exists():
            return np.empty(0, KEY_DTYPE)
        keys = _read_arrays(self.image_keys)["keys"]
        if keys.dtype != KEY_DTYPE:
            raise InputError(f"{self.image_keys} is corrupt (its type is {keys.dtype}).")
        return keys

    def discard(self) -> None:
        """Deletes the files that training wrote, and no others."""
        event_paths = self.logs.glob("**/events.out.tfevents.*.visrel")
        for path in (*self.artifact_paths, *event_paths, self.manifest):
            path.unlink(missing_ok=True)
            get_temporary_path(path).unlink(missing_ok=True)

    def start(
        self, manifest: Manifest, priors: Arrays, image_keys: np.ndarray | None = None
    ) -> None:
        """Replaces any previous run with a new one that has no checkpoint yet."""
        self.discard()
        self.write_manifest(manifest)
        _write_arrays(self.priors, priors)
        if image_keys is not None:
            _write_arrays(self.image_keys, {"keys": image_keys})

    def write_manifest(self, manifest: Manifest) -> None:
        write_json(self.manifest, vars(manifest))

    def write_architecture(self, run: Run[Any]) -> None:
        """Describes a variant's network, which the user's code could later build differently."""
        if get_variant(run.options).has_network_changes:
            write_json(self.architecture, describe_architecture(run.model))

    def require_same_architecture(self, run: Run[Any]) -> None:
        if self.architecture.exists():
            stored = read_json(self.architecture, list[dict[str, Any]], "a list of layers")
            is_same = is_same_architecture(stored, describe_architecture(run.model))
        else:
            is_same = not get_variant(run.options).has_network_changes
        if not is_same:
            raise InputError(
                f"The variant {run.options.variant!r} no longer builds the network that "
                f"{self.path} was trained with. Restore its code, or train a new run."
            )

    @property
    def artifact_paths(self) -> tuple[Path, ...]:
        return self.best, self.latest, self.history, self.priors, self.image_keys, self.architecture


def find_checkpoint(model_checkpoint: Path | str) -> tuple[RunDirectory, Manifest, Path]:
    """Returns the run directory, its manifest and the checkpoint path.

    `model_checkpoint` is a checkpoint file, or a run directory, which selects its best epoch.
    """
    path = Path(model_checkpoint)
    run_directory = RunDirectory(path.parent if path.is_file() else path)
    manifest = run_directory.read_manifest()
    checkpoint_path = path if path.is_file() else run_directory.best
    if not checkpoint_path.exists():
        raise InputError(
            f"{run_directory.path} has no {checkpoint_path.name}: no epoch has finished."
        )
    return run_directory, manifest, checkpoint_path


def require_model_name(run_directory: RunDirectory, manifest: Manifest, name: str) -> None:
    if manifest.paper != name:
        raise InputError(f"{run_directory.path} contains a {manifest.paper} run, not a {name} one.")


def load_run[OptionsT: TrainOptions](
    definition: ModelDefinition[OptionsT],
    model_checkpoint: Path | str | None = None,
    precision: InferencePrecision | None = None,
) -> Run[OptionsT]:
    """Loads the best epoch of a run directory, or one checkpoint file in it.

    None or "pretrained" selects the run that the package ships.
    """
    run_path = definition.options.resolve_run_path(model_checkpoint)
    run_directory, manifest, checkpoint_path = find_checkpoint(run_path)
    require_model_name(run_directory, manifest, definition.name)
    overrides = {"precision": precision} if precision not in (None, "int8") else {}
    options = run_directory.read_options(definition.options, **overrides)
    if (options.num_objects, options.num_predicates) != tuple(map(len, manifest.vocabulary)):
        raise InputError(
            f"{run_directory.manifest} is corrupt: num_objects and num_predicates differ from the "
            "numbers of names that it lists."
        )
    priors = run_directory.read_priors()
    require_default_keras_config()
    configure_tensor_float_32(options.precision)
    model = definition.build_model(options, priors)
    run = Run(
        options,
        manifest.vocabulary,
        priors,
        model,
        checkpoint_path=checkpoint_path,
        is_quantized=should_quantize(precision, options.precision),
    )
    run_directory.require_same_architecture(run)
    checkpoint.restore_checkpoint(checkpoint_path, checkpoint.get_model_variables(model))
    for layer in checkpoint.get_frozen_hub_layers(model):
        layer.load_pretrained()
    return run
