"""`python -m referring_relationships.train`"""

from typing import Any

from referring_relationships.config import Options
from visrel.results import JsonObject
from visrel.startup import run_model_command


def train(**flags: Any) -> list[JsonObject]:
    """Trains a Referring Relationships model, or resumes its training.

    Takes the fields of `Options`, and `recipe`. Returns one record per epoch.
    """
    Options.validate_early(flags)
    from referring_relationships import commands

    return commands.train_model(flags)


if __name__ == "__main__":
    run_model_command(train, Options)
