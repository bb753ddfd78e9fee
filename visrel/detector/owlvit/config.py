"""The flags of the adapter's commands."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from pydantic import PositiveFloat, PositiveInt

from data.common.flags import flag
from visrel import options as shared
from visrel.inference import options as inference_options
from visrel.options import Fraction, ProperFraction, Schedule

BROAD_CLASSES = "broad"


@dataclass(frozen=True, kw_only=True)
class Options(shared.TrainOptions):
    recipe_directory: ClassVar = Path(__file__).with_name("recipes")
    predicts_relationships: ClassVar = False

    epochs: PositiveInt = flag(12, "the number of passes over the training split")
    batch_size: PositiveInt = flag(8, "the number of images per step, over all devices")
    lr: PositiveFloat = flag(2e-3, "the learning rate")
    lr_schedule: Schedule = flag("cosine", "the learning rate schedule")
    hidden_dim: PositiveInt = flag(64, "the dimension of the hidden layer for each token")
    dropout: ProperFraction = flag(0.3, "the dropout rate before and after that layer")
    default_classes: str | None = flag(
        None,
        f"the names to detect when a user gives none: a file, or {BROAD_CLASSES} for the list in "
        "this package (default: the classes of the training split)",
    )

    @property
    def is_open_vocabulary(self) -> bool:
        return True

    @property
    def monitored_metrics(self) -> tuple[str, ...]:
        return ("mAP@0.5",)

    @property
    def default_classes_path(self) -> Path | None:
        if self.default_classes == BROAD_CLASSES:
            return Path(__file__).with_name("default_classes.txt")
        return Path(self.default_classes) if self.default_classes else None

    @property
    def extra_input_files(self) -> tuple[Path | str, ...]:
        return (path,) if (path := self.default_classes_path) else ()


@dataclass(frozen=True, kw_only=True)
class PredictOptions(inference_options.ScenePredictOptions, inference_options.ClassOptions):
    threshold: Fraction = flag(0.1, "the minimum score of a listed box")
