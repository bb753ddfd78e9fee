"""The flags of the DSR commands, which include the flag names of the released code."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from data.common.flags import flag
from data.errors import InputError
from visrel import options as shared
from visrel.backbones import BackboneName
from visrel.inference import evaluation_options
from visrel.inference import options as inference_options
from visrel.options import ProperFraction

_OBJ_PRIOR_HELP = "weight relationships by the confidences of their boxes"
_REJECTED_FLAGS = {
    "--dataset": "convert the data with data.prepare, and pass it as --data-dir",
} | dict.fromkeys(("--print-freq", "-p"), "remove it, because a progress bar shows every step")


@dataclass(frozen=True, kw_only=True)
class Options(shared.KnowledgeOptions):
    """The options of `build_model` and `train`. The defaults are the paper's full model."""

    recipe_directory: ClassVar = Path(__file__).with_name("recipes")
    released_aliases: ClassVar = {"--learning-rate": "--lr"}
    rejected_flags: ClassVar = (
        _REJECTED_FLAGS
        | {
            "--name": "pass the run directory as --save-dir",
            "--model-type": "remove it, because --loc-type alone selects the spatial cue",
        }
        | dict.fromkeys(
            ("--resume", "--start-epoch"),
            "repeat the run's command to resume it, or start from its weights with --init-from",
        )
    )

    epochs: PositiveInt = flag(5, "the number of passes over the training split")
    lr: PositiveFloat = flag(1e-5, "the learning rate divided by 10, as in the released code")
    weight_decay: NonNegativeFloat = flag(5e-4, "the L2 coefficient added to the gradients")
    shuffle: bool = flag(False, "shuffle the images in each epoch")

    pixels: bool = flag(True, "use the appearance cue; without it, no image is read")
    use_so: bool = flag(
        True, "also use the appearance of the subject and object boxes", aliases=["--so"]
    )
    loc_type: Literal[0, 1, 2, 3] = flag(
        2, "the spatial cue: 0 none, 1 relative location, 2 dual masks, 3 extended geometry"
    )
    use_obj: bool = flag(True, "use the semantic cue, from class vectors", aliases=["--obj"])
    cnn: BackboneName = flag(
        "vgg", "the backbone; small is trained from scratch, and the others are frozen"
    )
    short_side: PositiveInt = flag(600, "the shorter side of a resized image, in pixels")
    long_side: PositiveInt = flag(1000, "the maximum longer side of a resized image, in pixels")
    hidden_dim: PositiveInt = flag(256, "the dimension of each cue and of the fusion layers")
    fusion_layers: PositiveInt = flag(
        1, "the number of dense layers between the cues and the score layer"
    )
    fusion_dropout: ProperFraction = flag(
        0.0, "the dropout rate before each fusion layer and the score layer"
    )
    dropout: ProperFraction = flag(
        0.5, "the dropout rate of the appearance features, after fc6 and fc7"
    )

    loss: Literal["ranking", "sigmoid"] = flag(
        "ranking", "the paper's ranking loss, or binary cross-entropy"
    )
    initial_score: float = flag(
        0.0,
        "added to the initial bias of the scores; with --loss sigmoid, a negative value starts "
        "every predicate as improbable",
        legacy_value=0.0,
    )
    prior_margin: NonNegativeFloat = flag(0.5, "the weight of the prior in the ranking margin")
    prior_smoothing: NonNegativeFloat = flag(0.0, "the constant added to each count of the prior")
    unannotated_pairs: NonNegativeInt = flag(
        0, "the maximum number of unannotated pairs per image to train on as negatives"
    )
    relatedness: bool = flag(
        None,
        "also train a score of whether a pair is related at all (default: yes with --no-pixels or "
        "--loss sigmoid, unless --unannotated-pairs teaches that already)",
        legacy_value=False,
        former_default=False,
    )
    obj_prior: bool = flag(True, f"{_OBJ_PRIOR_HELP}, in evaluate and predict", legacy_value=True)
    mirror: bool = flag(False, "flip half of the scenes horizontally; requires --no-pixels")
    extra_data_dirs: tuple[Path, ...] = flag(
        (), "further prepared splits to train on, each only for its own predicates", local=True
    )
    extra_splits: NonNegativeInt = flag(
        0, "the number of --extra-data-dirs, for build_model", legacy_value=0
    )

    def __post_init__(self) -> None:
        self._validate_class_vectors()
        is_paper_model = self.pixels and self.loss == "ranking"
        self._set_defaults(relatedness=not (is_paper_model or self.unannotated_pairs))
        if not (self.pixels or self.loc_type or self.use_obj):
            raise InputError("--no-pixels, --loc-type 0 and --no-obj together disable every cue.")
        if self.open_vocabulary and self.loss != "sigmoid":
            raise InputError("--open-vocabulary requires --loss sigmoid.")
        if self.extra_data_dirs:
            if self.pixels or self.loss != "sigmoid":
                raise InputError("--extra-data-dirs requires --no-pixels and --loss sigmoid.")
            object.__setattr__(self, "extra_splits", len(self.extra_data_dirs))
        if self.mirror and self.pixels:
            raise InputError("--mirror requires --no-pixels.")
        if self.short_side > self.long_side:
            raise InputError(
                f"--short-side {self.short_side} exceeds --long-side {self.long_side}."
            )

    @property
    def extra_input_splits(self) -> tuple[Path, ...]:
        return *super().extra_input_splits, *self.extra_data_dirs

    @property
    def trains_backbone(self) -> bool:
        return self.pixels and self.cnn == "small"

    @property
    def learning_rate(self) -> float:
        return 10 * self.lr

    @property
    def monitored_metrics(self) -> tuple[str, ...]:
        # With few pairs and predicates, every candidate is in the top 50 unless k is 1.
        return ("predcls/R@50",) if self.unannotated_pairs else ("predicate_k1/R@50",)


@dataclass(frozen=True, kw_only=True)
class MetricOptions(inference_options.BoxOptions, inference_options.DebiasOptions):
    k: PositiveInt | None = flag(None, "the maximum number of predicates per pair (default: all)")
    average: Literal["pooled", "per-image"] = flag(
        "pooled", "average recall over all ground-truth triplets, or over images"
    )
    obj_prior: bool | None = flag(None, f"{_OBJ_PRIOR_HELP} (default: as in training)")


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(MetricOptions, evaluation_options.EvaluateOptions):
    rejected_flags: ClassVar = (
        _REJECTED_FLAGS
        | dict.fromkeys(
            ("--name", "--epochs", "--resume"),
            "pass a run directory, or its latest.safetensors, as --model-checkpoint",
        )
        | dict.fromkeys(
            ("--model-type", "--loc-type", "--no-so", "--no-obj"),
            "remove it, because the run stores its model flags",
        )
        | dict.fromkeys(
            ("--lr", "--learning-rate", "--start-epoch"),
            "remove it, because it applies only to training",
        )
    )


@dataclass(frozen=True, kw_only=True)
class PredictOptions(
    inference_options.SelectionOptions,
    inference_options.ScenePredictOptions,
    inference_options.DetectorOptions,
    inference_options.DebiasOptions,
):
    obj_prior: bool | None = flag(None, f"{_OBJ_PRIOR_HELP} (default: as in training)")


@dataclass(frozen=True, kw_only=True)
class SceneGraphOptions(PredictOptions):
    """The options of `predict`, with a shorter list."""

    top: PositiveInt = flag(8, "the maximum number of relationships")
    one_way: bool = flag(True, "list only the higher-scoring direction of each pair")
