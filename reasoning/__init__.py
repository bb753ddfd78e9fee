"""Iterative Visual Reasoning Beyond Convolutions (Chen, Li, Fei-Fei and Gupta, CVPR 2018).

Classifies the boxes of an image, and iteratively refines each prediction from the other boxes.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import visrel  # noqa: F401  Checks that the name `data` is not hidden, before it is imported.
from reasoning.config import Options
from visrel.inference.options import PredictorOptions
from visrel.training import registration

if TYPE_CHECKING:
    import keras

    from data.sequence import Arrays, EpochSequence
    from reasoning.namer import Namer

__all__ = ["Options", "build_model", "build_sequence", "load_predictor", "save_run"]

registration.add_layer_module("reasoning.paper")


def build_model(args: Options, priors: Arrays | None = None) -> keras.Model:
    """Returns the compiled functional model, with the initial weights that `train` would have.

    The class counts come from `args.data_dir`, as do `priors` by default. Without that directory,
    the model is not compiled. The module `model` describes its inputs and outputs.
    """
    from reasoning.paper import PAPER  # Deferred: it imports TensorFlow.
    from visrel.training import workflow

    return workflow.build_model(PAPER, args, priors)


def build_sequence(args: Options, split: str = "train") -> EpochSequence:
    """Returns the batches of a split in `args.data_dir`. Those of `train` change every epoch."""
    from reasoning.paper import PAPER
    from visrel.training import workflow

    return workflow.build_sequence(PAPER, args, split)


def save_run(model: keras.Model, args: Options, directory: Path | str) -> None:
    """Writes a model from `build_model(args)` as a run, for evaluate, predict and export."""
    from reasoning.paper import PAPER
    from visrel.training import workflow

    workflow.save_run(PAPER, model, args, directory)


def load_predictor(model_checkpoint: Path | str | None = None, **flags: Any) -> Namer:
    """Returns a callable that classifies an image's boxes. The default is the pretrained run.

    `flags` are `classes`, `detector`, `detector_threshold` and `precision`, as in `predict`.
    """
    options = PredictorOptions.of(model_checkpoint=model_checkpoint, **flags)
    from reasoning.namer import create_namer
    from reasoning.paper import PAPER
    from visrel.run_folder import load_run

    run = load_run(PAPER, options.model_checkpoint, options.precision)
    return create_namer(run, options, [])
