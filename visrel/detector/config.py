"""The detector's flags. The defaults are those of the detector in KERN's released code."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from data.common.flags import flag
from data.errors import InputError
from visrel.backbones import BackboneName, FeatureLayerSpec, find_feature_layer
from visrel.detector.released_flags import (
    GRAPH_ALIASES,
    SHARED_ALIASES,
    TRAINING_ALIASES,
    KernReleaseFlags,
)
from visrel.inference.options import ScenePredictOptions
from visrel.options import Fraction, Optimizer, ProperFraction, Schedule, TrainOptions

ARCHITECTURE_FLAGS = (
    "cnn",
    "finetune_cnn",
    "image_size",
    "pooling_dim",
    "anchor_sizes",
    "anchor_ratios",
    "proposals",
)
"""The flags that must equal a detector's for a model to load that detector's weights."""


@dataclass(frozen=True, kw_only=True)
class RegionOptions(KernReleaseFlags, TrainOptions):
    """The flags of both the detector and the models that build on it."""

    cnn: BackboneName = flag("vgg", "the backbone; small is trained from scratch")
    finetune_cnn: bool = flag(False, "fine-tune a pretrained backbone with the detector")
    image_size: Annotated[int, Field(ge=32)] = flag(
        592, "the size in pixels of the square that images are resized and padded to"
    )
    pooling_dim: PositiveInt = flag(4096, "the output dimension of fc6 and fc7")
    anchor_sizes: tuple[PositiveFloat, ...] = flag(
        (0.06, 0.111, 0.195, 0.341, 0.614), "the anchor sizes, as fractions of --image-size"
    )
    anchor_ratios: tuple[PositiveFloat, ...] = flag(
        (0.232, 0.634, 1.285, 3.151), "the anchor aspect ratios, as height / width"
    )
    proposals: PositiveInt = flag(1000, "the maximum number of proposals per image")
    dropout: ProperFraction = flag(0.5, "the dropout rate after fc6 and fc7")
    mirror: bool = flag(True, "flip each training image horizontally with probability 0.5")
    clip: PositiveFloat = flag(5.0, "the maximum global norm of the gradients", legacy_value=5.0)
    sgd_weight_decay: NonNegativeFloat | None = flag(
        None, "-l2: replaces --weight-decay, except with --opt adam", local=True
    )
    adam_weight_decay: NonNegativeFloat | None = flag(
        None, "-adamwd: replaces --weight-decay with --opt adam", local=True
    )

    def __post_init__(self) -> None:
        weight_decay = self.adam_weight_decay if self.opt == "adam" else self.sgd_weight_decay
        if weight_decay is not None:
            object.__setattr__(self, "weight_decay", weight_decay)
        if self.cnn == "vgg" and self.pooling_dim > 4096:
            raise InputError(
                f"--pooling-dim is {self.pooling_dim}, but the maximum for --cnn vgg is 4096."
            )

    @property
    def feature_layer(self) -> FeatureLayerSpec:
        return find_feature_layer(self.cnn)

    @property
    def clip_norm(self) -> float | None:
        return self.clip


@dataclass(frozen=True, kw_only=True)
class Options(RegionOptions):
    recipe_directory: ClassVar = Path(__file__).with_name("recipes")
    predicts_relationships: ClassVar = False
    released_aliases: ClassVar = SHARED_ALIASES | TRAINING_ALIASES | {"-lr": "--lr-per-image"}
    rejected_flags: ClassVar = KernReleaseFlags.rejected_flags | dict.fromkeys(
        GRAPH_ALIASES, "pass it to kern.train"
    )

    epochs: PositiveInt = flag(50, "the number of training epochs")
    batch_size: PositiveInt = flag(6, "images per step, summed over all devices")
    opt: Optimizer = flag("sgd", "the optimizer")
    lr: PositiveFloat = flag(6e-3, "the learning rate")
    lr_per_image: PositiveFloat | None = flag(
        None, "-lr: replaces --lr with this value times --batch-size", local=True
    )
    weight_decay: NonNegativeFloat = flag(
        1e-4, "the L2 coefficient: this times each weight is added to its gradient"
    )
    lr_schedule: Schedule = flag("cosine", "the learning rate schedule")
    regions: PositiveInt = flag(256, "regions sampled per image to train the classifier")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lr_per_image:
            object.__setattr__(self, "lr", self.lr_per_image * self.batch_size)

    @property
    def trains_backbone(self) -> bool:
        return self.finetune_cnn or self.cnn == "small"

    @property
    def monitored_metrics(self) -> tuple[str, ...]:
        return ("mAP@0.5",)


@dataclass(frozen=True, kw_only=True)
class PredictOptions(ScenePredictOptions):
    threshold: Fraction = flag(0.3, "the minimum score of a reported detection")
