"""Initializes a model from another run's weights, matching classes and predicates by name."""

import dataclasses
from pathlib import Path
from typing import Any

import keras
import numpy as np

from data.errors import InputError, format_truncated_list
from data.vocabulary import LabelMap
from visrel import checkpoint
from visrel.model_definition import ModelDefinition, Run
from visrel.options import TrainOptions
from visrel.run_folder import find_checkpoint

_MAX_LISTED_NAMES = 10


def resolve_source_runs[OptionsT: TrainOptions](options: OptionsT) -> OptionsT:
    """Replaces "pretrained" in `init_from` and `frozen_from` with the package's run directory."""
    init_from, frozen_from = (
        path and options.resolve_run_path(path) for path in (options.init_from, options.frozen_from)
    )
    return dataclasses.replace(options, init_from=init_from, frozen_from=frozen_from)


def transfer_weights(
    source: Path, definition: ModelDefinition[Any], run: Run[Any], only_frozen: bool = False
) -> str:
    """Copies the weights that `source` shares with `run`, and returns a description of them.

    New labels keep their initial values.
    """
    _, manifest, path = find_checkpoint(source)
    variables = checkpoint.get_model_variables(run.model)
    if only_frozen:
        variables = {name: weight for name, weight in variables.items() if not weight.trainable}
    label_axes = _find_label_axes(definition, run) if manifest.vocabulary != run.vocabulary else {}
    with checkpoint.open_checkpoint(path) as file:
        stored_names = set(file.keys())
        frozen_layers = checkpoint.get_frozen_hub_layers(run.model)
        finetuned_names = [
            layer.name for layer in frozen_layers if layer.weights[0].path in stored_names
        ]
        if finetuned_names:
            raise InputError(
                f"{source} has trained {format_truncated_list(finetuned_names)}, which this run "
                "would load from the hub. Add --finetune-cnn."
            )
        source_names = {
            name: matching_names[0]
            for name in variables
            if (
                matching_names := [
                    candidate
                    for candidate in run.options.get_source_weight_names(name)
                    if candidate in stored_names
                ]
            )
        }
        if not source_names:
            raise InputError(
                f"The {manifest.paper} run in {source} shares no weight with this one."
            )
        for name, source_name in source_names.items():
            variable, values = variables[name], file.get_tensor(source_name)
            for axis, field_index in label_axes.get(name, {}).items():
                values = _remap_label_axis(
                    values, axis, manifest.vocabulary[field_index], run.vocabulary[field_index]
                )
            if values.shape != tuple(variable.shape):
                raise InputError(
                    f"{name} has the shape {values.shape} in {source}, and {tuple(variable.shape)} "
                    "in this model. Pass the flags that it was trained with."
                )
            variable.assign(
                np.where(np.isnan(values), variable.numpy(), values) if label_axes else values
            )
    lines = [f"Starting from {len(source_names)} of {len(variables)} weights in {path}."]
    lines += [
        _describe_matches(source_labels, target_labels)
        for source_labels, target_labels in zip(manifest.vocabulary, run.vocabulary, strict=True)
        if target_labels
    ]
    return "\n".join(lines)


def _describe_matches(source_labels: LabelMap, target_labels: LabelMap) -> str:
    matched_names = [name for name in target_labels if source_labels.find_id(name) is not None]
    new_names = [name for name in target_labels if source_labels.find_id(name) is None]
    text = f"  {len(matched_names)} of {len(target_labels)} {target_labels.label_type} names match"
    if matched_names:
        text += f": {format_truncated_list(matched_names, _MAX_LISTED_NAMES)}"
    if new_names:
        text += f". New: {format_truncated_list(new_names, _MAX_LISTED_NAMES)}"
    return f"{text}."


def _find_label_axes(definition: ModelDefinition[Any], run: Run[Any]) -> dict[str, dict[int, int]]:
    """Maps the label axes of each weight to a `Vocabulary` field: 0 for classes, 1 for predicates.

    Those axes grow by 1 or by 2 in a model that has one more class and two more predicates.
    """
    options = run.options
    enlarged_options = dataclasses.replace(
        options, num_objects=options.num_objects + 1, num_predicates=options.num_predicates + 2
    )
    with keras.StatelessScope(initialize_variables=False):
        weights, enlarged_weights = (
            checkpoint.get_model_variables(definition.build_model(model_options, None))
            for model_options in (options, enlarged_options)
        )
    shape_deltas = {
        name: np.subtract(enlarged_weights[name].shape, weights[name].shape) for name in weights
    }
    return {
        name: {axis: delta - 1 for axis, delta in enumerate(deltas.tolist()) if delta}
        for name, deltas in shape_deltas.items()
    }


def _remap_label_axis(
    weight: np.ndarray, axis: int, source_labels: LabelMap, target_labels: LabelMap
) -> np.ndarray:
    """Reorders `axis` by label name, with NaN for a new label.

    Entries that precede the labels, such as the background class, keep their indices.
    """
    offset = weight.shape[axis] - len(source_labels)
    indices = [
        -1 if (source_id := source_labels.find_id(name)) is None else offset + source_id
        for name in target_labels
    ]
    nan_slice = np.full_like(weight.take([0], axis), np.nan)
    return np.concatenate([weight, nan_slice], axis).take([*range(offset), *indices], axis)
