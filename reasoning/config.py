"""The flags of this package's commands. Capitals in a help text name the released setting."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from data.common.flags import Flags, flag
from data.errors import InputError
from reasoning import released_flags
from visrel import options as shared
from visrel.backbones import BackboneName, FeatureLayerSpec, find_feature_layer
from visrel.inference import evaluation_options
from visrel.inference import options as inference_options
from visrel.options import Fraction, Optimizer, ProperFraction, Schedule


@dataclass(frozen=True, kw_only=True)
class Options(shared.KnowledgeOptions):
    """The options of `build_model` and `train`. The defaults are the paper's full model."""

    recipe_directory: ClassVar = Path(__file__).with_name("recipes")
    predicts_relationships: ClassVar = False
    rejected_flags: ClassVar = released_flags.REJECTED_TRAINING_FLAGS

    form: Literal["baseline", "local", "global", "full"] = flag(
        "full", "which reasoning modules to use: none, one of the two, or both"
    )
    rounds: PositiveInt | None = flag(
        None, "ITER - 1: reasoning iterations (default: 2 for --form local, as released; else 3)"
    )
    epochs: PositiveInt = flag(16, "number of passes over the training split")
    opt: Optimizer = flag("sgd", "optimizer")
    lr: PositiveFloat = flag(5e-4, "learning rate")
    lr_schedule: Schedule = flag("steps", "learning rate schedule")
    weight_decay: NonNegativeFloat = flag(1e-4, "L2 coefficient, applied to kernels only")
    mirror: bool = flag(True, "flip training images horizontally with probability 0.5")

    cnn: BackboneName = flag("resnet", "backbone; small is trained from scratch")
    finetune_cnn: bool = flag(True, "fine-tune a pretrained backbone, except ResNet's first stage")
    short_side: PositiveInt = flag(600, "length of the resized image's short side, in pixels")
    long_side: PositiveInt = flag(1000, "maximum length of the resized image's long side")
    crop_size: Annotated[int, Field(ge=2)] = flag(7, "CROP_SIZE: height and width of a region crop")
    dropout: ProperFraction = flag(0.0, "dropout rate on each region's pooled features")

    memory_dim: PositiveInt = flag(512, "C: channels of the spatial memory")
    init_height: PositiveInt = flag(20, "INIT_H: height of the learned initial memory")
    init_width: PositiveInt = flag(20, "INIT_W: width of the learned initial memory")
    context_layers: PositiveInt = flag(3, "CT_L: convolutions over the spatial memory; must be odd")
    context_first_kernel: PositiveInt = flag(3, "CT_FCONV: kernel size of the first context layer")
    context_kernel: PositiveInt = flag(3, "CT_CONV: kernel size of the other context layers")
    fc_layers: PositiveInt = flag(2, "FC_L: dense layers on each region's crop of the context")
    fc_dim: PositiveInt = flag(4096, "FC_C: units in each of the --fc-layers")
    input_layers: PositiveInt = flag(2, "IN_L: convolutions on the input of a memory update")
    input_kernel: PositiveInt | None = flag(
        None, "IN_CONV: kernel size of the later input layers (default: 3 for --form local, else 1)"
    )
    gate_kernel: PositiveInt = flag(3, "CONV: kernel size of the GRU")

    graph: tuple[str, ...] = flag(
        ("relationships",), "sources of class edges: relationships, ade20k, similarity, or files"
    )
    graph_predicates: PositiveInt = flag(
        10, "number of most frequent predicates used as edge types"
    )
    graph_layers: PositiveInt = flag(3, "residual layers in the global module")
    graph_dim: PositiveInt | None = flag(None, "size of the graph memory (default: --memory-dim)")
    bandwidth: PositiveFloat = flag(
        50.0, "distance at which a region edge has weight 1/e, in pixels of the resized image"
    )
    spatial_path: bool = flag(True, "pass messages directly between regions")
    semantic_path: bool = flag(True, "pass messages through the class nodes")
    spatial_memory: bool = flag(True, "keep the local module's memory between iterations")
    graph_memory: bool = flag(True, "keep the global module's memory between iterations")
    cross_feed: bool = flag(True, "with --form full, write both modules' features to both memories")
    attention: bool = flag(True, "fuse the predictions with learned weights instead of their mean")
    residual: bool = flag(
        False, "add the base logits to each iteration's logits, which helps on small datasets"
    )
    votes: NonNegativeFloat = flag(
        0.0,
        "weight of the votes from spatial class co-occurrence counts, in the global module",
        legacy_value=0.0,
    )

    beta: Fraction = flag(
        0.5, "BETA: minimum loss weight of an easy region; 1 is uniform weighting"
    )
    memory_weight: NonNegativeFloat = flag(1.0, "WEIGHT: weight of the iterations' losses")
    fused_weight: NonNegativeFloat = flag(
        1.0, "WEIGHT_FINAL: weight of the fused prediction's loss"
    )

    def __post_init__(self) -> None:
        self._set_defaults(
            rounds=2 if self.is_released_form else 3, input_kernel=3 if self.is_released_form else 1
        )
        self._set_defaults(graph_dim=self.memory_dim)
        if self.open_vocabulary and (self.form != "global" or self.mirror or self.semantic_path):
            raise InputError(
                "--open-vocabulary requires --form global, --no-mirror and --no-semantic-path."
            )
        if self.context_layers % 2 == 0:
            raise InputError(f"--context-layers is {self.context_layers}, but must be odd.")
        if self.short_side > self.long_side:
            raise InputError(
                f"--short-side {self.short_side} is more than --long-side {self.long_side}."
            )

    @classmethod
    def translate_released_arguments(cls, arguments: Sequence[str]) -> list[str]:
        expanded_arguments = released_flags.expand_training_arguments(arguments)
        return super().translate_released_arguments(expanded_arguments)

    @property
    def is_released_form(self) -> bool:
        """Whether `form` follows the released code. The other forms follow the paper."""
        return self.form == "local"

    @property
    def module_names(self) -> tuple[str, ...]:
        return {"baseline": (), "full": ("local", "global")}.get(self.form, (self.form,))

    @property
    def prediction_names(self) -> list[str]:
        """The names along the prediction axis of the model's `logits` output."""
        iterations = range(1, (self.rounds or 0) + 1)
        modules = self.module_names
        return ["base", *(f"{module}{iteration}" for iteration in iterations for module in modules)]

    @property
    def feature_layer(self) -> FeatureLayerSpec:
        return find_feature_layer(self.cnn)

    @property
    def trains_backbone(self) -> bool:
        return not self.open_vocabulary and (self.finetune_cnn or self.cnn == "small")

    @property
    def monitored_metrics(self) -> tuple[str, ...]:
        return ("class_ap",)

    @property
    def extra_input_files(self) -> tuple[Path | str, ...]:
        return self.class_vectors, *self.graph

    def has_weight_decay(self, weight_name: str) -> bool:
        return weight_name.endswith("kernel")


@dataclass(frozen=True, kw_only=True)
class MetricOptions(Flags):
    missing: ProperFraction = flag(0.0, "fraction of regions to drop at random before reasoning")


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(MetricOptions, evaluation_options.EvaluateOptions):
    released_aliases: ClassVar = {"--model": "--model-checkpoint"}
    rejected_flags: ClassVar = released_flags.REJECTED_EVALUATION_FLAGS


@dataclass(frozen=True, kw_only=True)
class PredictOptions(inference_options.ScenePredictOptions, inference_options.DetectorOptions):
    pass
