"""The flags of this experiment, which extend those of `reasoning`."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from pydantic import PositiveFloat, PositiveInt

from data.common.flags import flag
from data.errors import InputError
from reasoning import config
from visrel.inference import evaluation_options


@dataclass(frozen=True, kw_only=True)
class Options(config.Options):
    recipe_directory: ClassVar = Path(__file__).with_name("recipes")

    signal: PositiveFloat = flag(3.0, "norm of a class's mean feature, in noise deviations")
    train_images: PositiveInt | None = flag(
        None, "size of a random subset of the training split, for the weights and the priors"
    )
    steps: PositiveInt = flag(1000, "batches per epoch, regardless of the number of images")
    isolate: bool = flag(False, "process each region as if its image had no other region")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.form == "baseline":
            raise InputError("--form baseline has no weights here. Every run reports it as base/.")

    @property
    def trains_backbone(self) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(evaluation_options.EvaluateOptions):
    classifier: Path | None = flag(
        None, "a reasoning run whose scores on the split's pixels replace the simulated scores"
    )
