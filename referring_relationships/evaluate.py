"""`python -m referring_relationships.evaluate`"""

from typing import Any

from referring_relationships.config import EvaluateOptions
from visrel.inference.multiple_runs import create_command_options, evaluate_runs
from visrel.metrics.report import Report
from visrel.startup import run_model_command


def evaluate(**flags: Any) -> Report:
    """Evaluates a trained model on a prepared split, with a baseline that uses no pixels.

    Takes the fields of `EvaluateOptions` and `AggregateOptions`. Returns the report that it prints.
    """
    return evaluate_runs(_evaluate_run, EvaluateOptions, flags, single_run_flags=["breakdown"])


def _evaluate_run(options: EvaluateOptions) -> Report:
    from referring_relationships import commands

    return commands.evaluate_model(options)


if __name__ == "__main__":
    run_model_command(evaluate, create_command_options(EvaluateOptions))
