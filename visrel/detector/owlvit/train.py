"""`python -m visrel.detector.owlvit.train`"""

from typing import Any

from visrel.detector.owlvit.config import Options
from visrel.results import JsonObject
from visrel.startup import run_model_command


def train(**flags: Any) -> list[JsonObject]:
    """Trains an adapter for OWL-ViT, or resumes its training.

    Takes the fields of `Options`, and `recipe`. Returns one record per epoch.
    """
    options = Options.of(**flags)
    from visrel.detector.owlvit.paper import PAPER
    from visrel.training import loop

    return loop.train(PAPER, options)


if __name__ == "__main__":
    run_model_command(train, Options)
