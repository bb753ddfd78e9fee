"""`python -m kern.predict`"""

from typing import Any

from kern.config import PredictOptions
from visrel.results import JsonObject
from visrel.startup import run_model_command


def predict(**flags: Any) -> list[JsonObject]:
    """Predicts the scene graph of each image, from detected boxes or from boxes in a file.

    Takes the fields of `PredictOptions`. Returns one record per image.
    """
    options = PredictOptions.of(**flags)
    from kern.paper import PAPER
    from visrel.inference import prediction

    return prediction.predict(PAPER, options)


if __name__ == "__main__":
    run_model_command(predict, PredictOptions)
