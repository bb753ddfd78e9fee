"""Reads released checkpoints: a Keras 2.0 `.h5` file, with `args.json` in the same directory."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from data.common.files import read_json
from data.errors import InputError
from data.vocabulary import Vocabulary
from referring_relationships.config import Options
from referring_relationships.model import build_model
from referring_relationships.paper import PAPER
from visrel import checkpoint
from visrel.hub import ReadTensor
from visrel.run_folder import Manifest, RunDirectory

_BACKBONE_GROUP = "model_1"


def is_released(path: Path) -> bool:
    return path.suffix.lower() in (".h5", ".hdf5") and path.is_file()


def read_options(path: Path) -> Options:
    """Reads the options that define the checkpoint's model."""
    saved_flags = read_json(
        path.with_name("args.json"), dict[str, Any], "the released trainer's flags"
    )
    field_names = {
        field.name for field in dataclasses.fields(Options) if not field.metadata.get("local")
    } - {"always_drop_file"}
    flags = {name: value for name, value in saved_flags.items() if name in field_names}
    flags |= {name: int(value) for name, value in flags.items() if name.startswith("use_")}
    with _open_checkpoint(path) as file:
        is_vgg = flags.get("cnn") == "vgg"
        version = np.array(file.attrs["keras_version"]).astype(str).item()
        is_padded = version in [f"2.0.{patch}" for patch in range(7)]
        architecture = "vgg19" if is_vgg else "resnet-2.0.6" if is_padded else "resnet-2.0.8"
        first_conv = "block1_conv1" if is_vgg else "conv1"
        base_channels = len(file[f"{_BACKBONE_GROUP}/{first_conv}/bias:0"])
    return Options.of(**flags, released_backbone=architecture, released_width=base_channels)


def write_run(path: Path, vocabulary: Vocabulary, output_directory: Path) -> None:
    """Converts the checkpoint to a run. It has no baseline, which requires the training data."""
    options = read_options(path)
    if tuple(map(len, vocabulary)) != (options.num_objects, options.num_predicates):
        raise InputError(
            f"{path} has {options.num_objects} classes and {options.num_predicates} predicates, "
            f"but the vocabulary has {len(vocabulary.objects)} and {len(vocabulary.predicates)}."
        )
    model = build_model(options)
    with _open_checkpoint(path) as file:
        model.get_layer("backbone").get_layer("old").assign_weights(
            lambda name: file[f"{_BACKBONE_GROUP}/{name}:0"][()]
        )
        assign_head_weights(model.get_layer("head"), options, _create_head_reader(file, options))
    run = RunDirectory(output_directory)
    objects, predicates = map(list, vocabulary)
    run.start(Manifest(PAPER.name, options.serialize_options(), objects, predicates, []), {})
    checkpoint.save_checkpoint(run.best, checkpoint.get_model_variables(model), None)


def read_head_weight(weight: keras.Variable, args: Options, read_tensor: ReadTensor) -> np.ndarray:
    """Reads the released value of `weight`, and converts it to the layout of `weight`.

    `read_tensor` returns an embedding table for its layer name, other weights for `LAYER.WEIGHT`,
    and `(num_predicates, ...)` stacked kernels for `shiftN` and `inverse_shiftN`.
    """
    layer_name, weight_name = weight.path.split("/")[-2:]
    if layer_name == "shifts":
        kernels = [
            read_tensor(weight_name.replace("kernel", direction))
            for direction in ("shift", "inverse_shift")
        ]
        return np.stack(kernels, axis=1).transpose(0, 1, 5, 2, 3, 4)
    if weight_name == "table":
        return read_tensor(layer_name)[: weight.shape[0]]
    if weight_name == "unknown":
        return read_tensor(layer_name)[args.num_objects :]
    return read_tensor(f"{layer_name}.{weight_name}")


def assign_head_weights(head: keras.Model, args: Options, read_tensor: ReadTensor) -> None:
    for weight in head.weights:
        weight.assign(read_head_weight(weight, args, read_tensor))


def _create_head_reader(file: h5py.File, options: Options) -> ReadTensor:
    baseline_embeddings = [f"{field}_embedding" for field in options.baseline_query_fields]
    # Keras 2.0 numbered the layers of each type in order of creation.
    names_by_type = {
        "embedding": ["embedding"] if options.model == "ssas" else baseline_embeddings,
        "dense": ["subject_dense", "object_dense"],
        "conv2d": [f"image_conv{index}" for index in range(options.nb_conv_im_map)],
    }
    released_names = {
        name: f"{layer_type}_{number}"
        for layer_type, names in names_by_type.items()
        for number, name in enumerate(names, start=1)
    }

    def read_weight(layer_name: str, weight_name: str) -> np.ndarray:
        return file[f"{layer_name}/{layer_name}/{weight_name}:0"][()]

    def read_tensor(name: str) -> np.ndarray:
        layer_name, _, weight_name = name.partition(".")
        if layer_name in released_names:
            return read_weight(released_names[layer_name], weight_name or "embeddings")
        inverse_prefix, _, depth = layer_name.partition("shift")
        prefix = f"conv{depth}-{'inv-' if inverse_prefix else ''}predicate"
        return np.stack(
            [read_weight(f"{prefix}{index}", "kernel") for index in range(options.num_predicates)]
        )

    return read_tensor


@contextmanager
def _open_checkpoint(path: Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(path) as file:
            yield file
    except (OSError, KeyError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(
            f"{path} does not contain the model that its args.json describes: {reason}"
        ) from error
