"""A user's changes to a model, which `--variant` selects by name.

A run stores only that name. The code comes from a module that the user imports, or lists in
`VISREL_MODULES`, and never from the run.
"""

import importlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras

from data.errors import InputError, format_truncated_list
from visrel.layers.core import Tensor
from visrel.options import TrainOptions

MODULES_VARIABLE = "VISREL_MODULES"


@dataclass(frozen=True, kw_only=True)
class Variant:
    """Replacements for parts of a model or of its training. Each function takes the options.

    Attributes:
        submodels: by submodel name, a function from the options and the original submodel to a
            functional model with the same inputs and outputs.
        backbone: returns a model from `(batch_size, height, width, 3)` float32 RGB, between 0 and
            255, to a feature map.
        losses: by output name, a function from targets and predictions to `(batch_size, num_rows)`
            losses.
        optimizer: also takes the number of steps per epoch.
        callbacks: returns additional callbacks for `train`.
    """

    submodels: Mapping[str, Callable[[Any, keras.Model], keras.Model]] = field(default_factory=dict)
    backbone: Callable[[Any], keras.Model] | None = None
    losses: Mapping[str, Callable[[Tensor, Tensor], Tensor]] = field(default_factory=dict)
    optimizer: Callable[[Any, int], keras.optimizers.Optimizer] | None = None
    callbacks: Callable[[Any], Sequence[keras.callbacks.Callback]] | None = None

    @property
    def has_network_changes(self) -> bool:
        return bool(self.submodels or self.backbone)


_VARIANTS: dict[str, Variant] = {}


def register_variant(name: str, **changes: Any) -> None:
    """Defines `--variant name` in this process. `changes` are the attributes of `Variant`."""
    _VARIANTS[name] = Variant(**changes)


def get_variant(options: TrainOptions) -> Variant:
    """Returns the variant that `options` select, or one without changes."""
    if not options.variant:
        return Variant()
    for module_name in os.environ.get(MODULES_VARIABLE, "").replace(",", " ").split():
        try:
            importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            raise InputError(
                f"{module_name} in {MODULES_VARIABLE} cannot be imported: {error}. Its directory "
                "must be in PYTHONPATH."
            ) from error
    if options.variant not in _VARIANTS:
        raise InputError(
            f"The model is the variant {options.variant!r}, which is not registered. Import the "
            f"module that registers it, or set {MODULES_VARIABLE} to that module's name."
        )
    return _VARIANTS[options.variant]


def rename_weights(weights: Iterable[keras.Variable], prefix: str) -> None:
    """Numbers the paths, which are checkpoint keys. Keras's default names vary by process."""
    for index, weight in enumerate(weights):
        weight._path = f"{prefix}/{index}/{weight.name}"


def apply_variant(options: TrainOptions, submodel: keras.Model) -> keras.Model:
    """Returns the variant's replacement for `submodel`, or else `submodel` itself.

    Model builders call it for each submodel that both training and inference use in its entirety.
    """
    replace_submodel = get_variant(options).submodels.get(submodel.name)
    if not replace_submodel:
        return submodel
    original_ids = set(map(id, submodel.weights))
    replacement = replace_submodel(options, submodel)
    description = f"The {submodel.name} submodel of --variant {options.variant}"
    if not isinstance(replacement, keras.Function):
        raise InputError(f"{description} must be a functional keras.Model.")
    for role in ("input", "output"):
        expected, actual = (_get_shapes(getattr(model, role)) for model in (submodel, replacement))
        if actual != expected:
            raise InputError(f"{description} must have the {role}s {expected}, not {actual}.")
    new_weights = [weight for weight in replacement.weights if id(weight) not in original_ids]
    rename_weights(new_weights, f"{options.variant}/{submodel.name}")
    replacement = keras.Model(replacement.input, replacement.output, name=submodel.name)
    replacement.variant_part = submodel.name
    return replacement


def _get_shapes(tensors: object) -> dict[str, tuple[int | None, ...]] | str:
    if not isinstance(tensors, dict):
        return f"a {type(tensors).__name__}"
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def require_variant_applied(options: TrainOptions, layers: Iterable[keras.layers.Layer]) -> None:
    """Raises `InputError` if the variant replaces a part that is not among the nested `layers`."""
    variant = get_variant(options)
    applied_parts = {getattr(layer, "variant_part", None) for layer in layers}
    ignored_parts = [f"submodel {name}" for name in variant.submodels if name not in applied_parts]
    if variant.backbone and "backbone network" not in applied_parts:
        ignored_parts.append("backbone")
    if ignored_parts:
        raise InputError(
            f"--variant {options.variant}: this model has no replaceable "
            f"{format_truncated_list(ignored_parts)}. See docs/keras.md."
        )
