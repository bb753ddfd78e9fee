"""`python -m visrel.detector.predict`"""

from typing import Any

from visrel.detector.config import PredictOptions
from visrel.startup import run_model_command


def predict(**flags: Any) -> list[dict[str, Any]]:
    """Finds and names the objects in photographs.

    Takes the fields of `PredictOptions`. Returns one record a photograph.
    """
    options = PredictOptions.of(**flags)
    from visrel.detector.paper import PAPER
    from visrel.inference import prediction

    return prediction.predict(PAPER, options)


if __name__ == "__main__":
    run_model_command(predict, PredictOptions)
