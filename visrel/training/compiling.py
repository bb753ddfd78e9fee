"""The losses and the optimizer that a model is compiled with, in a form that Keras can save."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import keras

from data.errors import InputError, format_truncated_list
from visrel.layers.core import Tensor
from visrel.model_definition import TrainingTask
from visrel.options import TrainOptions
from visrel.stored_options import decode_options, encode_options
from visrel.training.optimizers import build_optimizer
from visrel.variants import get_variant

_register = keras.saving.register_keras_serializable(package="visrel")


@_register
class WeightedSum(keras.losses.Loss):
    """Sums per-row losses under the batch's sample weights, which already normalize the sum.

    To be saved, `compute_row_losses` must be registered with Keras, or be a `functools.partial` of
    such a function and the options.
    """

    def __init__(
        self, compute_row_losses: Callable[[Tensor, Tensor], Tensor], name: str | None = None
    ) -> None:
        super().__init__(name=name, reduction="sum")
        self.call = compute_row_losses

    def get_config(self) -> dict[str, Any]:
        function, bound_options = self.call, []
        if isinstance(self.call, functools.partial):
            function, bound_options = self.call.func, list(self.call.args)
        return {
            "name": self.name,
            "function": keras.saving.serialize_keras_object(function),
            "options": list(map(encode_options, bound_options)),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        function = keras.saving.deserialize_keras_object(config["function"])
        bound_options = map(decode_options, config["options"])
        return cls(functools.partial(function, *bound_options), config["name"])


@_register
@dataclass(frozen=True)
class OptimizerSpec:
    """Is saved instead of the optimizer, whose update rule depends on the options' methods."""

    options: TrainOptions
    steps_per_epoch: int

    def build_optimizer(self) -> keras.optimizers.Optimizer:
        if build_custom_optimizer := get_variant(self.options).optimizer:
            return build_custom_optimizer(self.options, self.steps_per_epoch)
        optimizer = build_optimizer(self.options, self.steps_per_epoch)
        optimizer.spec = self
        return optimizer

    def get_config(self) -> dict[str, Any]:
        options = encode_options(self.options)
        options["values"]["variant"] = None  # It has no optimizer, and need not be registered.
        return {"options": options, "steps_per_epoch": self.steps_per_epoch}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> keras.optimizers.Optimizer:
        return cls(decode_options(config["options"]), config["steps_per_epoch"]).build_optimizer()


def apply_variant_losses(options: TrainOptions, task: TrainingTask) -> TrainingTask:
    losses = get_variant(options).losses
    if unknown_names := sorted(losses.keys() - task.losses.keys()):
        raise InputError(
            f"--variant {options.variant} has a loss for {format_truncated_list(unknown_names)}, "
            f"but the trained outputs are {', '.join(task.losses)}."
        )
    return task._replace(losses={**task.losses, **losses})
