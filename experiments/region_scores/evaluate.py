"""`python -m experiments.region_scores.evaluate`"""

from typing import Any

from experiments.region_scores.config import EvaluateOptions
from visrel.metrics.report import Report
from visrel.startup import run_model_command


def evaluate(**flags: Any) -> Report:
    """Evaluates the reasoning modules on simulated class scores, or on those of `classifier`."""
    options = EvaluateOptions.of(**flags)
    from experiments.region_scores.paper import PAPER
    from visrel.inference import evaluation

    return evaluation.evaluate(PAPER, options)


if __name__ == "__main__":
    run_model_command(evaluate, EvaluateOptions)
