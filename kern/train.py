"""`python -m kern.train`"""

from typing import Any

from kern.config import Options
from visrel.results import JsonObject
from visrel.startup import run_model_command


def train(**flags: Any) -> list[JsonObject]:
    """Trains all stages of KERN, or resumes its training.

    Takes the fields of `Options`, and `recipe`. Returns one record per epoch.
    """
    options = Options.of(**flags)
    from kern.stages import train_in_stages

    return train_in_stages(options, explicit_flags=Options.expand_flag_files(flags))


if __name__ == "__main__":
    run_model_command(train, Options)
