"""`python -m referring_relationships.predict`"""

from typing import Any

from referring_relationships.config import PredictOptions
from visrel.results import JsonObject
from visrel.startup import run_model_command


def predict(**flags: Any) -> list[JsonObject]:
    """Locates the subject and the object of each query in images.

    Takes the fields of `PredictOptions`. Returns one record per image.
    """
    options = PredictOptions.of(**flags)
    from referring_relationships.commands import resolve_model_checkpoint
    from referring_relationships.paper import PAPER
    from visrel.inference import prediction

    with resolve_model_checkpoint(options) as options:
        return prediction.predict(PAPER, options)


if __name__ == "__main__":
    run_model_command(predict, PredictOptions)
