"""`python -m dsr.finetune`"""

from typing import Any

from dsr.finetuning.options import FinetuneOptions, FinetuneResult
from visrel.startup import run_model_command


def finetune(**flags: Any) -> FinetuneResult:
    """Fine-tunes an open-vocabulary run on new classes and predicates, or resumes doing so.

    Takes the fields of `FinetuneOptions`. Returns the validation scores that it prints.
    """
    options = FinetuneOptions.of(**flags)
    from dsr.finetuning.stages import train_stages

    return train_stages(options)


if __name__ == "__main__":
    run_model_command(finetune, FinetuneOptions)
