"""Deep Structural Ranking (Liang, Guo, Chang and Chen, AAAI 2018).

Ranks the predicates between the named boxes of an image.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import visrel  # noqa: F401  Checks that the name `data` is not hidden, before it is imported.
from dsr.config import Options
from visrel.inference.options import PredictorOptions
from visrel.startup import require_default_keras_config

if TYPE_CHECKING:
    import keras

    from dsr.ranker import Ranker

__all__ = ["Options", "build_model", "load_predictor"]


def build_model(args: Options) -> keras.Model:
    """Returns the functional model; see `dsr.model.build_model`."""
    from dsr import model  # Deferred, so that --help does not import TensorFlow.

    require_default_keras_config()
    return model.build_model(args)


def load_predictor(model_checkpoint: Path | str | None = None, **flags: Any) -> Ranker:
    """Returns a callable from an image to its scene graph. The default is the pretrained run.

    `flags` are `classes`, `detector`, `detector_threshold` and `precision`, as in `predict`.
    """
    options = PredictorOptions.of(model_checkpoint=model_checkpoint, **flags)
    from dsr.paper import PAPER
    from dsr.ranker import Ranker
    from visrel.detector.box_sources import create_prediction_detector
    from visrel.run_folder import load_run

    run = load_run(PAPER, options.model_checkpoint, options.precision)
    return Ranker(run, detector=create_prediction_detector(options, run, []))
