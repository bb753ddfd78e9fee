"""The inputs, initial weights and batches that `train` and the stock Keras workflow share."""

import dataclasses
from typing import Any

import keras
import numpy as np

from data.sequence import Arrays, Example
from data.store import Store
from visrel.hub import load_pretrained
from visrel.layers.core import iterate_nested_layers
from visrel.layers.precision import configure_tensor_float_32
from visrel.model_definition import ModelDefinition, Run, TrainingTask
from visrel.options import TrainOptions
from visrel.training.compiling import apply_variant_losses
from visrel.training.resuming import keep_former_defaults
from visrel.training.splits import open_splits
from visrel.training.transfer import resolve_source_runs, transfer_weights
from visrel.variants import require_variant_applied

_INPUT_FIELDS = "fixed_inputs", "row_inputs", "spatial_inputs"


def open_inputs[OptionsT: TrainOptions](options: OptionsT) -> tuple[OptionsT, Store, Store]:
    """Returns `options` completed from the data, and the training and validation splits."""
    train_split, val_split = open_splits(options)
    objects, predicates = train_split.vocabulary
    options = dataclasses.replace(options, num_objects=len(objects), num_predicates=len(predicates))
    return resolve_source_runs(keep_former_defaults(options)), train_split, val_split


def build_initial_model[OptionsT: TrainOptions](
    definition: ModelDefinition[OptionsT], options: OptionsT, priors: Arrays | None
) -> keras.Model:
    """Builds the model with its pretrained layers loaded."""
    configure_tensor_float_32(options.precision)
    model = definition.build_model(options, priors)
    require_variant_applied(options, iterate_nested_layers(model))
    load_pretrained(model)
    return model


def transfer_source_weights(definition: ModelDefinition[Any], run: Run[Any]) -> list[str]:
    """Copies the weights of `init_from` and `frozen_from`, and returns a description of each."""
    sources = (run.options.init_from, False), (run.options.frozen_from, True)
    return [
        transfer_weights(path, definition, run, only_frozen)
        for path, only_frozen in sources
        if path
    ]


def build_task(
    definition: ModelDefinition[Any], run: Run[Any], store: Store, is_validation: bool = False
) -> TrainingTask:
    """Returns the task with the variant's losses, and with only the inputs that its model has."""
    if is_validation:
        options = dataclasses.replace(run.options, **definition.validation_overrides)
        run = run.with_options(options)
    task = apply_variant_losses(run.options, definition.build_training_task(run, store))
    input_names = set(task.model.input)

    def load_example(item: object, rng: np.random.Generator) -> Example:
        example = task.load_example(item, rng)
        model_inputs = {
            field: {
                name: array
                for name, array in getattr(example, field).items()
                if name in input_names
            }
            for field in _INPUT_FIELDS
        }
        return example._replace(**model_inputs)

    return task._replace(load_example=load_example)
