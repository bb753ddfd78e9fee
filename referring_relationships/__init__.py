"""Referring Relationships (Krishna, Chami, Bernstein and Fei-Fei, CVPR 2018).

Locates the subject and the object of a query, such as "person, ride, horse", in an image.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import visrel  # noqa: F401  Checks that the name `data` is not hidden, before it is imported.
from referring_relationships.config import LocatorOptions, Options
from visrel.training import registration

if TYPE_CHECKING:
    import keras

    from data.sequence import Arrays, EpochSequence
    from referring_relationships.locator import Locator

__all__ = ["Options", "build_model", "build_sequence", "load_predictor", "save_run"]

registration.add_layer_module("referring_relationships.paper")


def build_model(args: Options, priors: Arrays | None = None) -> keras.Model:
    """Returns the compiled functional model, with the initial weights that `train` would have.

    The class counts come from `args.data_dir`, as do `priors` by default. Without that directory,
    the model is not compiled. The module `model` describes its inputs and outputs.
    """
    from referring_relationships.paper import PAPER  # Deferred: it imports TensorFlow.
    from visrel.training import workflow

    return workflow.build_model(PAPER, args, priors)


def build_sequence(args: Options, split: str = "train") -> EpochSequence:
    """Returns the batches of a split in `args.data_dir`. Those of `train` change every epoch."""
    from referring_relationships.paper import PAPER
    from visrel.training import workflow

    return workflow.build_sequence(PAPER, args, split)


def save_run(model: keras.Model, args: Options, directory: Path | str) -> None:
    """Writes a model from `build_model(args)` as a run, for evaluate, predict and export."""
    from referring_relationships.paper import PAPER
    from visrel.training import workflow

    workflow.save_run(PAPER, model, args, directory)


def load_predictor(model_checkpoint: Path | str | None = None, **flags: Any) -> Locator:
    """Returns a callable from an image and queries to boxes. The default is the pretrained run.

    `flags` are `precision`, `objects` and `predicates`, as in `predict`.
    """
    from referring_relationships.commands import load_locator

    return load_locator(LocatorOptions.of(model_checkpoint=model_checkpoint, **flags))
