"""`python -m dsr.evaluate`"""

from typing import Any

from dsr.config import EvaluateOptions
from visrel.inference.multiple_runs import create_command_options, evaluate_runs
from visrel.metrics.report import Report
from visrel.startup import run_model_command


def evaluate(**flags: Any) -> Report:
    """Evaluates a trained model and a count-based baseline on a prepared split.

    Takes the fields of `EvaluateOptions` and `AggregateOptions`. Returns the report that it prints.
    """
    return evaluate_runs(_evaluate_run, EvaluateOptions, flags)


def _evaluate_run(options: EvaluateOptions) -> Report:
    from dsr.paper import PAPER
    from visrel.inference import evaluation

    return evaluation.evaluate(PAPER, options)


if __name__ == "__main__":
    run_model_command(evaluate, create_command_options(EvaluateOptions))
