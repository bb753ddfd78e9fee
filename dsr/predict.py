"""`python -m dsr.predict`"""

from typing import Any

from dsr.config import PredictOptions
from visrel.results import JsonObject
from visrel.startup import run_model_command


def predict(**flags: Any) -> list[JsonObject]:
    """Ranks the relationships between named boxes in images.

    Takes the fields of `PredictOptions`. Returns one record per image.
    """
    options = PredictOptions.of(**flags)
    from dsr.paper import PAPER
    from visrel.inference import prediction

    return prediction.predict(PAPER, options)


if __name__ == "__main__":
    run_model_command(predict, PredictOptions)
