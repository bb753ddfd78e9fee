"""`visrel graph`, or `python -m dsr.graph`"""

from typing import Any

from dsr.config import PredictOptions
from visrel.results import JsonObject
from visrel.startup import run_model_command


def graph(**flags: Any) -> list[JsonObject]:
    """Prints the scene graph of each image, with nothing to train.

    Takes the fields of `PredictOptions`. Returns one record per image.
    """
    options = PredictOptions.of(**flags)
    from dsr.paper import PAPER
    from visrel.inference import prediction

    return prediction.predict(PAPER, options, print_tables=True)


if __name__ == "__main__":
    run_model_command(graph, PredictOptions)
