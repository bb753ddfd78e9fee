"""`python -m reasoning.predict`"""

from typing import Any

from reasoning.config import PredictOptions
from visrel.results import JsonObject
from visrel.startup import run_model_command


def predict(**flags: Any) -> list[JsonObject]:
    """Classifies the boxes in images, and reports the predicted class of each iteration.

    Takes the fields of `PredictOptions`. Returns one record per image.
    """
    options = PredictOptions.of(**flags)
    from reasoning.paper import PAPER
    from visrel.inference import prediction

    return prediction.predict(PAPER, options)


if __name__ == "__main__":
    run_model_command(predict, PredictOptions)
