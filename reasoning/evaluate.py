"""`python -m reasoning.evaluate`"""

from typing import Any

from reasoning.config import EvaluateOptions
from visrel.metrics.report import Report
from visrel.startup import run_model_command


def evaluate(**flags: Any) -> Report:
    """Scores the names given to a split's true boxes, round by round and fused.

    Takes the fields of `EvaluateOptions`. Returns the scores that it prints.
    """
    options = EvaluateOptions.of(**flags)
    from reasoning.paper import PAPER
    from visrel.inference import evaluation

    return evaluation.evaluate(PAPER, options)


if __name__ == "__main__":
    run_model_command(evaluate, EvaluateOptions)
