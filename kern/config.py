"""The flags of the KERN commands. The flag names of the released code are accepted as aliases."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from data.common.flags import Flags, flag, format_flag_name
from data.errors import InputError
from visrel import options as shared
from visrel.backbones import BackboneName
from visrel.detector.config import RegionOptions
from visrel.detector.released_flags import (
    GRAPH_ALIASES,
    GRAPH_FLAGS,
    SHARED_ALIASES,
    TRAINING_ALIASES,
    KernReleaseFlags,
)
from visrel.inference import evaluation_options
from visrel.inference import options as inference_options
from visrel.options import Optimizer

Mode = Literal["predcls", "sgcls", "sgdet"]

_MODEL_FLAG_HELP = "must equal the run's value; accepted because the released scripts pass it"
_IGNORED_FLAG_HELP = "ignored: accepted because the released scripts pass it"


@dataclass(frozen=True, kw_only=True)
class Options(RegionOptions, shared.KnowledgeOptions):
    """The options of `build_model` and `train`. The defaults are the paper's full model."""

    recipe_directory: ClassVar = Path(__file__).with_name("recipes")
    released_aliases: ClassVar = SHARED_ALIASES | TRAINING_ALIASES | GRAPH_ALIASES

    mode: Mode = flag(
        "sgdet", "train on ground-truth boxes and labels, ground-truth boxes, or detections"
    )
    detector: str | None = flag(
        None, "a visrel.detector run directory, or a recipe to train one first; sgdet requires it"
    )
    predcls_epochs: NonNegativeInt = flag(0, "the epochs of a PredCls stage before --mode")
    sgcls_epochs: NonNegativeInt = flag(0, "the epochs of an SGCls stage before --mode")
    epochs: PositiveInt = flag(50, "the number of passes over the training split")
    batch_size: PositiveInt = flag(2, "the number of images per step, over all devices")
    opt: Optimizer = flag("sgd", "the optimizer")
    lr: PositiveFloat = flag(
        1e-3, "the learning rate divided by --batch-size, as in the released code"
    )
    adam_epsilon: PositiveFloat = flag(1e-3, "the epsilon in the denominator of Adam's update")
    weight_decay: NonNegativeFloat = flag(
        None, "the L2 coefficient added to the gradients (default: 1e-4 with sgd, else 0)"
    )
    require_overlap: bool = flag(
        False,
        "count and detect relationships only between overlapping boxes, as the released code does",
        former_default=True,
    )
    pairs: PositiveInt | None = flag(
        None, "training pairs per image, up to a quarter related (default: 256, or 64 in sgdet)"
    )

    pixels: bool = flag(
        True, "read images; --no-pixels uses masks and class vectors, in predcls only"
    )
    mask_dim: PositiveInt = flag(32, "the channel count of the mask branch with --no-pixels")
    geometry: bool = flag(
        False,
        "with --no-pixels, describe a pair by box geometry instead of masks",
        legacy_value=False,
    )
    use_class_vectors: bool = flag(
        True,
        "with --no-pixels, initialize the box nodes from class vectors; without them, the classes "
        "enter only through the prior, as in the paper",
        legacy_value=True,
    )
    prior_min_count: PositiveInt = flag(
        1, "omit rarer triplets from the prior, where they leak a training pair's label"
    )
    balance: NonNegativeFloat = flag(
        0.0, "weight each predicate's loss by its inverse frequency to this power"
    )
    untied_reset: bool = flag(False, "use a separate reset gate kernel, as in the paper")
    use_ggnn_obj: bool = flag(
        True, "use the object graph; without it, the detector classifies the boxes"
    )
    use_obj_knowledge: bool = flag(True, "route the object graph by co-occurrence, not uniformly")
    ggnn_obj_time_step_num: PositiveInt = flag(3, "the object graph's propagation steps")
    ggnn_obj_hidden_dim: PositiveInt = flag(512, "the object graph's node state dimension")
    ggnn_obj_output_dim: PositiveInt = flag(512, "the object graph's node output dimension")
    use_ggnn_rel: bool = flag(
        True, "use the relation graph; without it, a dense layer scores the predicates"
    )
    use_rel_knowledge: bool = flag(
        True, "route the relation graph by the predicate prior, not uniformly"
    )
    ggnn_rel_time_step_num: PositiveInt = flag(3, "the relation graph's propagation steps")
    ggnn_rel_hidden_dim: PositiveInt = flag(512, "the relation graph's node state dimension")
    ggnn_rel_output_dim: PositiveInt = flag(512, "the relation graph's node output dimension")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_defaults(weight_decay=1e-4 if self.opt == "sgd" else 0.0)
        if not self.pixels and (self.mode != "predcls" or self.detector):
            raise InputError(
                "--no-pixels requires --mode predcls and cannot be used with --detector."
            )
        self._validate_class_vectors()
        if self.pixels and (self.geometry or self.open_vocabulary):
            raise InputError("--geometry and --open-vocabulary require --no-pixels.")
        if not self.use_class_vectors and (self.pixels or self.open_vocabulary):
            raise InputError(
                "--no-use-class-vectors requires --no-pixels, and excludes --open-vocabulary."
            )
        if self.mode == "sgdet":
            self._set_defaults(detector="visual-genome")
        if self.finetune_cnn and not (self.detector or self.init_from):
            raise InputError(
                "--finetune-cnn requires --detector: KERN's own stages freeze the backbone."
            )

    @classmethod
    def translate_released_arguments(cls, arguments: Sequence[str]) -> list[str]:
        """A command with the release's graph flags disables each `-use_*` flag that it omits."""
        has_graph_flag = any(f"-{name}" in arguments for name in GRAPH_FLAGS)
        negations = [
            format_flag_name(f"no_{name}")
            for name in GRAPH_FLAGS
            if has_graph_flag and name.startswith("use_")
        ]
        return [*negations, *super().translate_released_arguments(arguments)]

    @property
    def has_object_graph(self) -> bool:
        return self.use_ggnn_obj and self.mode != "predcls"

    @property
    def can_classify_boxes(self) -> bool:
        return self.has_object_graph or bool(self.detector)

    @property
    def trains_backbone(self) -> bool:
        return self.pixels and self.cnn == "small" and not self.detector

    @property
    def stage_epochs(self) -> dict[Mode, int]:
        return {"predcls": self.predcls_epochs, "sgcls": self.sgcls_epochs}

    @property
    def earlier_stages(self) -> dict[Mode, int]:
        """The epoch count of each stage that is trained before `mode`."""
        modes = itertools.takewhile(lambda mode: mode != self.mode, self.stage_epochs)
        return {mode: self.stage_epochs[mode] for mode in modes if self.stage_epochs[mode]}

    @property
    def learning_rate(self) -> float:
        return self.lr * self.batch_size

    @property
    def monitored_metrics(self) -> tuple[str, ...]:
        return (f"{self.mode}/R@50",)

    def get_learning_rate_factor(self, weight: str) -> float:
        is_pretrained = self.pixels and (self.cnn == "vgg" or bool(self.detector))
        return 0.1 if is_pretrained and "_fc" in weight else 1.0

    def get_source_weight_names(self, weight: str) -> list[str]:
        """Initializes the object and union fc6 and fc7 layers from those of the detector."""
        return [weight, weight.removeprefix("object_").removeprefix("union_")]


@dataclass(frozen=True, kw_only=True)
class ExpectedModelOptions(Flags):
    """The model flags, which the released code needs again for evaluation."""

    cnn: BackboneName | None = flag(None, _MODEL_FLAG_HELP)
    pooling_dim: PositiveInt | None = flag(None, _MODEL_FLAG_HELP)
    use_ggnn_obj: bool | None = flag(None, _MODEL_FLAG_HELP)
    use_obj_knowledge: bool | None = flag(None, _MODEL_FLAG_HELP)
    ggnn_obj_time_step_num: PositiveInt | None = flag(None, _MODEL_FLAG_HELP)
    ggnn_obj_hidden_dim: PositiveInt | None = flag(None, _MODEL_FLAG_HELP)
    ggnn_obj_output_dim: PositiveInt | None = flag(None, _MODEL_FLAG_HELP)
    use_ggnn_rel: bool | None = flag(None, _MODEL_FLAG_HELP)
    use_rel_knowledge: bool | None = flag(None, _MODEL_FLAG_HELP)
    ggnn_rel_time_step_num: PositiveInt | None = flag(None, _MODEL_FLAG_HELP)
    ggnn_rel_hidden_dim: PositiveInt | None = flag(None, _MODEL_FLAG_HELP)
    ggnn_rel_output_dim: PositiveInt | None = flag(None, _MODEL_FLAG_HELP)

    def validate_run_options(self, run_options: Options) -> None:
        for field in fields(ExpectedModelOptions):
            expected, actual = getattr(self, field.name), getattr(run_options, field.name)
            if expected not in (None, actual):
                raise InputError(
                    f"{format_flag_name(field.name)} is {expected}, but the run was trained with "
                    f"{actual}. Remove the flag, or evaluate another run."
                )


@dataclass(frozen=True, kw_only=True)
class MetricOptions(
    ExpectedModelOptions, inference_options.BoxOptions, inference_options.DebiasOptions
):
    mode: tuple[Mode, ...] = flag((), "predcls, sgcls, sgdet (default: all that the run supports)")
    chart: Path | None = flag(None, "a PNG file for a chart of per-predicate recall")


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(KernReleaseFlags, MetricOptions, evaluation_options.EvaluateOptions):
    released_aliases: ClassVar = SHARED_ALIASES | GRAPH_ALIASES | {"-ckpt": "--model-checkpoint"}
    rejected_flags: ClassVar = KernReleaseFlags.rejected_flags | dict.fromkeys(
        TRAINING_ALIASES.keys() - {"-ckpt"}, "remove it, because it applies only to training"
    )

    batch_size: PositiveInt | None = flag(None, _IGNORED_FLAG_HELP)
    clip: PositiveFloat | None = flag(None, _IGNORED_FLAG_HELP)


@dataclass(frozen=True, kw_only=True)
class PredictOptions(
    inference_options.SelectionOptions,
    inference_options.ScenePredictOptions,
    inference_options.DetectorOptions,
    inference_options.DebiasOptions,
):
    pass
