"""`python -m visrel.detector.train`"""

from typing import Any

from visrel.detector.config import Options
from visrel.results import JsonObject
from visrel.startup import run_model_command


def train(**flags: Any) -> list[JsonObject]:
    """Trains a Faster R-CNN, or resumes its training.

    Takes the fields of `Options`, and `recipe`. Returns one record per epoch.
    """
    options = Options.of(**flags)
    from visrel.detector.paper import PAPER
    from visrel.training import loop

    return loop.train(PAPER, options)


if __name__ == "__main__":
    run_model_command(train, Options)
