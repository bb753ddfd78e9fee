"""Object detectors: the Faster R-CNN that KERN builds on, and a pretrained DETR."""

from pathlib import Path
from typing import TYPE_CHECKING

from visrel.detector.config import Options
from visrel.training import registration

if TYPE_CHECKING:
    import keras

    from data.sequence import Arrays, EpochSequence

__all__ = ["Options", "build_model", "build_sequence", "save_run"]

registration.add_layer_module("visrel.detector.paper")


def build_model(args: Options, priors: Arrays | None = None) -> keras.Model:
    """Returns the compiled functional model, with the initial weights that `train` would have.

    The class counts come from `args.data_dir`, as do `priors` by default. Without that directory,
    the model is not compiled. The module `model` describes its inputs and outputs.
    """
    from visrel.detector.paper import PAPER  # Deferred: it imports TensorFlow.
    from visrel.training import workflow

    return workflow.build_model(PAPER, args, priors)


def build_sequence(args: Options, split: str = "train") -> EpochSequence:
    """Returns the batches of a split in `args.data_dir`. Those of `train` change every epoch."""
    from visrel.detector.paper import PAPER
    from visrel.training import workflow

    return workflow.build_sequence(PAPER, args, split)


def save_run(model: keras.Model, args: Options, directory: Path | str) -> None:
    """Writes a model from `build_model(args)` as a run, for evaluate, predict and export."""
    from visrel.detector.paper import PAPER
    from visrel.training import workflow

    workflow.save_run(PAPER, model, args, directory)
