"""`python -m visrel.detector.owlvit.predict`"""

from typing import Any

from visrel.detector.owlvit.config import PredictOptions
from visrel.results import JsonObject
from visrel.startup import run_model_command


def predict(**flags: Any) -> list[JsonObject]:
    """Detects and classifies the objects in images.

    Takes the fields of `PredictOptions`. Returns one record per image.
    """
    options = PredictOptions.of(**flags)
    from visrel.detector.owlvit.paper import PAPER
    from visrel.inference import prediction

    return prediction.predict(PAPER, options)


if __name__ == "__main__":
    run_model_command(predict, PredictOptions)
