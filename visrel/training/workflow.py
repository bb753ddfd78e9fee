"""Implements each package's `build_model`, `build_sequence` and `save_run`, for Keras's `fit`."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from data.common.files import lock_directory
from data.errors import InputError
from data.sequence import Arrays, EpochSequence
from data.store import Store
from visrel import checkpoint
from visrel.cache import FeatureCache
from visrel.frozen_features import compute_weights_digest
from visrel.inference.tracing import trace_model
from visrel.model_definition import ModelDefinition, Run, TrainingTask
from visrel.options import TrainOptions
from visrel.run_folder import RunDirectory
from visrel.startup import require_default_keras_config
from visrel.training.building import (
    build_initial_model,
    build_task,
    open_inputs,
    transfer_source_weights,
)
from visrel.training.compiling import OptimizerSpec, WeightedSum
from visrel.training.keras_model import PaddedBatchModel
from visrel.training.resuming import build_manifest, has_completed_epochs
from visrel.training.splits import collect_image_keys


def build_model(
    definition: ModelDefinition[Any], options: TrainOptions, priors: Arrays | None
) -> keras.Model:
    """Returns the model that `train` starts from. Without data, it is not compiled."""
    require_default_keras_config()
    if not options.has_data:
        if priors is None:
            warnings.warn(
                "The options have no data_dir, so the model is not compiled, and has neither "
                "priors nor weights from another run.",
                stacklevel=3,
            )
        return _convert_model(build_initial_model(definition, options, priors))
    options, train_split, _ = open_inputs(options)
    if priors is None:
        priors = definition.count_priors(options, train_split)
    keras.utils.set_random_seed(options.seed)
    model = _convert_model(build_initial_model(definition, options, priors))
    run = Run(options, train_split.vocabulary, priors, model, is_end_to_end=True)
    transfer_source_weights(definition, run)
    task = build_task(definition, run, train_split)
    steps_per_epoch = len(_create_sequence(task, options, train_split))
    losses = {name: WeightedSum(function, name) for name, function in task.losses.items()}
    model.compile(OptimizerSpec(options, steps_per_epoch).build_optimizer(), losses)
    model.optimizer.build(model.trainable_weights)
    return model


def _convert_model(model: keras.Model) -> PaddedBatchModel:
    return PaddedBatchModel(model.input, model.output, name=model.name)


def build_sequence(
    definition: ModelDefinition[Any], options: TrainOptions, split: str
) -> EpochSequence:
    """Returns the batches of `train`, `val`, or another split in `options.data_dir`."""
    require_default_keras_config()
    options, train_split, val_split = open_inputs(options)
    if split in ("train", "val"):
        store = train_split if split == "train" else val_split
    elif options.data_dir:
        store = Store(options.data_dir / split).remap_labels(train_split.vocabulary)
    else:
        raise InputError(f"The split {split!r} requires data_dir.")
    priors = definition.count_priors(options, train_split)
    cache = FeatureCache(options.cache_dir) if options.cache else None
    # Only a detector from another run computes part of a batch. Otherwise, the shapes suffice.
    if options.init_from:
        model = build_initial_model(definition, options, priors)
    else:
        with keras.StatelessScope(initialize_variables=False):
            model = definition.build_model(options, priors)
    run = Run(options, train_split.vocabulary, priors, model, cache, is_end_to_end=True)
    if options.init_from:
        transfer_source_weights(definition, run)
    is_validation = split != "train"
    task = build_task(definition, run, store, is_validation)
    return _create_sequence(task, options, store, reshuffle=not is_validation)


def _create_sequence(
    task: TrainingTask, options: TrainOptions, store: Store, reshuffle: bool = False
) -> EpochSequence:
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    sequence = EpochSequence(
        task.sample_batches, task.load_example, options.seed, len(devices), reshuffle
    )
    if not len(sequence):
        raise InputError(f"{store.directory} has no training examples for this model.")
    return sequence


def save_run(
    definition: ModelDefinition[Any], model: keras.Model, options: TrainOptions, path: Path | str
) -> None:
    """Writes a run directory, if loading it would reproduce `model`."""
    require_default_keras_config()
    run_directory = RunDirectory(Path(path))
    options, train_split, val_split = open_inputs(dataclasses.replace(options, save_dir=None))
    priors = definition.count_priors(options, train_split)
    rebuilt_model = build_initial_model(definition, options, priors)
    run = Run(options, train_split.vocabulary, priors, rebuilt_model, is_end_to_end=True)
    _copy_weights(model, rebuilt_model)
    task = build_task(definition, run, train_split)
    _require_same_outputs(model, rebuilt_model, _create_sequence(task, options, train_split)[0][0])
    manifest = build_manifest(definition, options, train_split, val_split)
    image_keys = collect_image_keys(options, train_split, val_split)
    # The notes identify a checkpoint. They also record that `train` did not produce this one.
    notes = {"trained_by": "keras", "digest": compute_weights_digest(rebuilt_model)}
    with lock_directory(run_directory.path):
        if not options.overwrite and has_completed_epochs(run_directory):
            raise InputError(
                f"{path} already contains a run. Choose another directory, or set overwrite=True "
                "in the options."
            )
        run_directory.start(manifest, priors, image_keys)
        run_directory.write_architecture(run)
        variables = checkpoint.get_model_variables(rebuilt_model)
        checkpoint.save_checkpoint(run_directory.best, variables, notes)


def _raise_mismatch_error(difference: str) -> NoReturn:
    raise InputError(
        f"The model is not the one that these options build: {difference}. Pass the options that "
        "it was built with, and change a network only through a variant; see docs/keras.md. "
        "model.save can still save it."
    )


def _copy_weights(source: keras.Model, target: keras.Model) -> None:
    """Copies the weights that a checkpoint stores. All others must be equal already."""
    if [weight.shape for weight in source.weights] != [weight.shape for weight in target.weights]:
        _raise_mismatch_error("its weights have other shapes")
    stored_ids = set(map(id, checkpoint.get_model_variables(target).values()))
    for source_weight, target_weight in zip(source.weights, target.weights, strict=True):
        values = source_weight.numpy()
        if not np.isfinite(values).all():
            raise InputError(f"The weight {source_weight.path} is not finite.")
        if id(target_weight) in stored_ids:
            target_weight.assign(values)
        elif not np.array_equal(values, target_weight.numpy()):
            _raise_mismatch_error(f"{target_weight.path} differs from its frozen value")


def _require_same_outputs(model: keras.Model, rebuilt_model: keras.Model, inputs: Arrays) -> None:
    for role in ("input", "output"):
        tensors = getattr(model, role, None)
        if not isinstance(tensors, dict) or tensors.keys() != getattr(rebuilt_model, role).keys():
            _raise_mismatch_error(f"it has other {role}s")
    actual, expected = (trace_model(network)(inputs) for network in (model, rebuilt_model))
    for name, values in expected.items():
        if actual[name].shape != values.shape or not np.allclose(actual[name], values, 1e-4, 1e-5):
            _raise_mismatch_error(f"its output {name} differs")
