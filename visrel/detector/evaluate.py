"""`python -m visrel.detector.evaluate`"""

from typing import Any

from data.flags import main
from visrel.options import EvaluateOptions
from visrel.report import Report
from visrel.startup import quiet_imports


def evaluate(**flags: Any) -> Report:
    """Scores a detector's mean average precision on a prepared split.

    Takes the fields of `EvaluateOptions`. Returns the scores that it prints.
    """
    options = EvaluateOptions.of(**flags)
    with quiet_imports():
        from visrel import evaluation
        from visrel.detector.paper import PAPER
    return evaluation.evaluate(PAPER, options)


if __name__ == "__main__":
    main(evaluate, EvaluateOptions)
