"""KERN, the knowledge-embedded routing network (Chen, Yu, Chen and Lin, CVPR 2019).

Predicts the scene graph of an image, with message passing weighted by co-occurrence statistics.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import visrel  # noqa: F401  Checks that the name `data` is not hidden, before it is imported.
from kern.config import Options
from visrel.inference.options import GraphPredictorOptions
from visrel.training import registration

if TYPE_CHECKING:
    import keras

    from data.sequence import Arrays, EpochSequence
    from kern.grapher import Grapher

__all__ = ["Options", "build_model", "build_sequence", "load_predictor", "save_run"]

registration.add_layer_module("kern.paper")


def build_model(args: Options, priors: Arrays | None = None) -> keras.Model:
    """Returns the compiled functional model, with the initial weights that `train` would have.

    The class counts come from `args.data_dir`, as do `priors` by default. Without that directory,
    the model is not compiled. The module `model` describes its inputs and outputs.
    """
    from kern.paper import PAPER  # Deferred: it imports TensorFlow.
    from visrel.training import workflow

    return workflow.build_model(PAPER, _resolve_stage(args), priors)


def build_sequence(args: Options, split: str = "train") -> EpochSequence:
    """Returns the batches of a split in `args.data_dir`. Those of `train` change every epoch."""
    from kern.paper import PAPER
    from visrel.training import workflow

    return workflow.build_sequence(PAPER, _resolve_stage(args), split)


def save_run(model: keras.Model, args: Options, directory: Path | str) -> None:
    """Writes a model from `build_model(args)` as a run, for evaluate, predict and export."""
    from kern.paper import PAPER
    from visrel.training import workflow

    workflow.save_run(PAPER, model, _resolve_stage(args), directory)


def _resolve_stage(args: Options) -> Options:
    from kern.stages import resolve_last_stage

    return resolve_last_stage(args) if args.has_data else args


def load_predictor(model_checkpoint: Path | str | None = None, **flags: Any) -> Grapher:
    """Returns a callable from an image to its scene graph. The default is the pretrained run.

    `flags` are those of `predict`: `classes`, `debias`, `detector`, `detector_threshold` and
    `precision`.
    """
    options = GraphPredictorOptions.of(model_checkpoint=model_checkpoint, **flags)
    from kern.grapher import Grapher
    from kern.paper import PAPER
    from visrel.detector.box_sources import create_prediction_detector
    from visrel.run_folder import load_run

    run = load_run(PAPER, options.model_checkpoint, options.precision)
    return Grapher(
        run, detector=create_prediction_detector(options, run, []), debias=options.debias
    )
