"""`python -m experiments.region_scores.train`"""

from typing import Any

from experiments.region_scores.config import Options
from visrel.results import JsonObject
from visrel.startup import run_model_command


def train(**flags: Any) -> list[JsonObject]:
    """Trains the reasoning modules on simulated class scores. The split needs no images."""
    options = Options.of(**flags)
    from experiments.region_scores.paper import PAPER
    from visrel.training import loop

    return loop.train(PAPER, options)


if __name__ == "__main__":
    run_model_command(train, Options)
