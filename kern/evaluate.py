"""`python -m kern.evaluate`"""

from typing import Any

from data.common.files import validate_output_image
from kern.config import EvaluateOptions
from visrel.inference.multiple_runs import create_command_options, evaluate_runs
from visrel.metrics.report import Report
from visrel.startup import run_model_command


def evaluate(**flags: Any) -> Report:
    """Evaluates a trained model and the frequency baseline in each mode that the run supports.

    Takes the fields of `EvaluateOptions` and `AggregateOptions`. Returns the report that it prints.
    """
    return evaluate_runs(_evaluate_run, EvaluateOptions, flags, single_run_flags=["chart"])


def _evaluate_run(options: EvaluateOptions) -> Report:
    validate_output_image(options.chart, "--chart")
    from kern.paper import PAPER
    from visrel.inference import evaluation

    return evaluation.evaluate(PAPER, options)


if __name__ == "__main__":
    run_model_command(evaluate, create_command_options(EvaluateOptions))
