"""The options of this package's commands, with the released code's flag names and defaults."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from data.common.flags import REQUIRED, Flags, flag
from data.errors import InputError
from visrel import options as shared
from visrel.backbones import BackboneName, FeatureLayerSpec, find_feature_layer
from visrel.inference import evaluation_options
from visrel.inference import options as inference_options
from visrel.options import Fraction, Optimizer, ProperFraction, Schedule

UNKNOWN = "?"
"""The placeholder for an unspecified entity in a query."""

_IGNORED_FLAG_HELP = "ignored: accepted because the released scripts pass it"


@dataclass(frozen=True, kw_only=True)
class ReleasedFileOptions(Flags):
    """Label names for released datasets and checkpoints, which contain only ids."""

    objects: Path | None = flag(
        None, "class names for released files, as a JSON list or one per line", local=True
    )
    predicates: Path | None = flag(
        None, "predicate names for released files, as a JSON list or one per line", local=True
    )


@dataclass(frozen=True, kw_only=True)
class Options(shared.CountingOptions, ReleasedFileOptions):
    """The options of `build_model` and `train`."""

    recipe_directory: ClassVar = Path(__file__).with_name("recipes")
    released_aliases: ClassVar = {"--model-checkpoint": "--init-from"}
    rejected_flags: ClassVar = dict.fromkeys(
        ("--shuffle", "--attention-conv-kernel", "--refinement-conv-kernel"),
        "remove it, because it has no effect in the released code either",
    )

    model: Literal["ssas", "vrd", "co-occurrence", "statistical-shift", "refined", "box-pairs"] = (
        flag("ssas", "the paper's model, one of its three baselines, or one of this package's two")
    )
    epochs: PositiveInt = flag(30, "the number of training epochs")
    batch_size: PositiveInt = flag(128, "queries per step, summed over all devices")
    opt: Optimizer = flag("rms", "the optimizer")
    lr_schedule: Schedule = flag("plateau", "the learning rate schedule")
    loss_func: Literal["basic", "weighted", "iou"] = flag(
        "basic", "cross-entropy: unweighted, weighted by --w1, or with a soft IoU loss added"
    )
    train_steps_per_epoch: int = flag(-1, "randomly sampled batches per epoch; -1 uses all")
    mirror: bool = flag(False, "augment with random horizontal flips (probability 0.5)")
    w1: PositiveFloat = flag(2.0, "the weight of positive cells in the weighted loss")
    heatmap_threshold: tuple[Fraction, ...] = flag(
        (0.3, 0.5, 0.6), "the thresholds at which metrics binarize the heatmaps"
    )

    cnn: BackboneName = flag("resnet", "the backbone; small is trained from scratch")
    feat_map_layer: str | None = flag(
        None, "the backbone's output layer (default: the one with stride 16)"
    )
    finetune_cnn: bool = flag(False, "fine-tune a pretrained backbone")
    input_dim: PositiveInt = flag(224, "the size of the square that images are resized to")
    output_dim: PositiveInt | None = flag(None, "the heatmap size (default: the feature map size)")
    feature_pool: PositiveInt = flag(1, "the window size for average-pooling the backbone's output")
    released_backbone: Literal["resnet-2.0.6", "resnet-2.0.8", "vgg19"] | None = flag(
        None, "the backbone architecture of a released checkpoint; set when one is loaded"
    )
    released_width: PositiveInt = flag(
        64, "the channel count of that backbone's first convolution; set when one is loaded"
    )
    nb_conv_im_map: NonNegativeInt = flag(0, "the number of convolutions after the backbone")
    conv_im_kernel: NonNegativeInt = flag(1, "the kernel size of convolutions after the backbone")
    hidden_dim: PositiveInt | None = flag(
        None,
        "the dimension of features and queries "
        "(default: the backbone's channel count, or 1024 with --nb-conv-im-map)",
    )
    embedding_dim: PositiveInt = flag(
        512, "the dimension of class embeddings, or of the box-pairs relationship network"
    )
    dropout: ProperFraction = flag(0.2, "the dropout rate for features and queries")

    iterations: NonNegativeInt = flag(2, "the number of attention shift iterations")
    nb_conv_att_map: PositiveInt = flag(4, "the number of convolutions in each predicate's shift")
    conv_predicate_kernel: PositiveInt = flag(5, "the kernel size of the shift convolutions")
    conv_predicate_channels: PositiveInt = flag(10, "the channel count of the shift convolutions")
    use_internal_loss: bool = flag(False, "output a weighted sum of all iterations, not the last")
    internal_loss_weight: PositiveFloat = flag(
        1.0, "with --use-internal-loss, iteration t is weighted by this value to the power t"
    )
    refiner_dim: PositiveInt = flag(32, "the channel count of the refined model's convolutions")

    use_subject: Literal[0, 1] = flag(1, "0 omits the subject from the vrd baseline's query")
    use_predicate: Literal[0, 1] = flag(1, "0 omits the predicate from the vrd baseline's query")
    use_object: Literal[0, 1] = flag(1, "0 omits the object from the vrd baseline's query")
    discovery: bool = flag(False, "mask entities in training, so that queries may omit them")
    subject_droprate: Fraction = flag(0.3, "the probability that --discovery masks the subject")
    object_droprate: Fraction = flag(0.3, "the probability that --discovery masks the object")
    always_drop_file: Path | None = flag(None, "a JSON list of classes that are always masked")

    test_data_dir: Path | None = flag(None, "a split to evaluate after training", local=True)
    models_dir: Path | None = flag(None, "a directory of numbered runs", local=True)
    use_models_dir: bool = flag(
        False, "save to the first unused number in --models-dir, not to --save-dir", local=True
    )
    workers: int = flag(1, _IGNORED_FLAG_HELP, local=True)
    feat_map_dim: int = flag(14, _IGNORED_FLAG_HELP, local=True)
    categorical_predicate: bool = flag(False, _IGNORED_FLAG_HELP, local=True)
    val_steps_per_epoch: int = flag(-1, "ignored: validation uses the entire split", local=True)
    save_best_only: bool = flag(
        False, "ignored: the best and latest checkpoints are saved", local=True
    )
    log_every_batch: bool = flag(False, "ignored: the progress bar shows every step", local=True)

    def __post_init__(self) -> None:
        self._validate_model_flags()
        if self.nb_conv_im_map and not self.conv_im_kernel:
            raise InputError("--nb-conv-im-map needs a --conv-im-kernel of at least 1.")
        if self.use_models_dir and not self.models_dir:
            raise InputError("--use-models-dir needs --models-dir.")
        layer = self.feature_layer
        heatmap_size, remainder = divmod(self.input_dim, layer.stride)
        if remainder:
            raise InputError(
                f"--input-dim {self.input_dim} must be a multiple of the stride, {layer.stride}."
            )
        self._set_defaults(
            output_dim=heatmap_size, hidden_dim=1024 if self.nb_conv_im_map else layer.channels
        )
        if self.output_dim != heatmap_size:
            raise InputError(
                f"--output-dim {self.output_dim} contradicts --input-dim {self.input_dim}, "
                f"for which this backbone layer outputs size {heatmap_size}."
            )
        if self.hidden_dim != layer.channels and not self.nb_conv_im_map:
            raise InputError(
                f"--hidden-dim {self.hidden_dim} contradicts the backbone's {layer.channels} "
                "channels. Omit it, or add --nb-conv-im-map 1."
            )

    @classmethod
    def validate_early(cls, flags: dict[str, Any]) -> None:
        # A released checkpoint supplies some of the flags.
        if not cls.expand_flag_files(flags).get("init_from"):
            super().validate_early(flags)

    def _validate_model_flags(self) -> None:
        if self.open_vocabulary != (self.model == "box-pairs"):
            raise InputError("--model box-pairs and --open-vocabulary require each other.")
        if self.open_vocabulary and (self.discovery or self.mirror):
            raise InputError("--model box-pairs supports neither --discovery nor --mirror.")
        if self.open_vocabulary and not self.init_from:
            self._set_defaults(frozen_from=Path(shared.PRETRAINED))
        has_all_fields = self.use_subject and self.use_predicate and self.use_object
        if not has_all_fields and self.model not in ("vrd", "co-occurrence"):
            raise InputError(
                f"--model {self.model} needs --use-subject, --use-predicate and "
                "--use-object to be 1."
            )
        if not self.baseline_query_fields:
            raise InputError(
                "--use-subject, --use-predicate and --use-object select no query field."
            )
        if self.knowledge_dir and self.model not in ("statistical-shift", "refined"):
            raise InputError(f"--model {self.model} does not support --knowledge-dir.")
        if self.always_drop_file and not self.discovery:
            raise InputError("--always-drop-file needs --discovery.")
        if self.model == "statistical-shift" and not self.iterations:
            raise InputError("--model statistical-shift needs --iterations of at least 1.")

    @property
    def baseline_query_fields(self) -> list[str]:
        """The query fields that the `vrd` and `co-occurrence` baselines embed."""
        use_flags = {
            "subject": self.use_subject,
            "predicate": self.use_predicate and self.model != "co-occurrence",
            "object": self.use_object,
        }
        return [field for field, is_used in use_flags.items() if is_used]

    @property
    def has_shifts(self) -> bool:
        return self.model in ("ssas", "statistical-shift") and self.iterations > 0

    @property
    def feature_layer(self) -> FeatureLayerSpec:
        depth, stride, channels = find_feature_layer(self.cnn, self.feat_map_layer)
        return FeatureLayerSpec(
            depth, stride * self.feature_pool, channels * self.released_width // 64
        )

    @property
    def heatmap_size(self) -> int:
        return self.input_dim // self.feature_layer.stride

    @property
    def extra_input_files(self) -> tuple[Path | str, ...]:
        return (self.always_drop_file,) if self.always_drop_file else ()

    def get_source_weight_names(self, weight: str) -> list[str]:
        is_statistical = self.model == "statistical-shift" and weight.startswith("shifts/")
        return [] if is_statistical else [weight]

    @property
    def trains_backbone(self) -> bool:
        return not self.open_vocabulary and (self.finetune_cnn or self.cnn == "small")

    @property
    def monitored_metrics(self) -> tuple[str, ...]:
        threshold = min(self.heatmap_threshold, key=lambda value: abs(value - 0.5))
        return f"subject_iou_{threshold:g}", f"object_iou_{threshold:g}"


@dataclass(frozen=True, kw_only=True)
class MetricOptions(Flags):
    heatmap_threshold: tuple[Fraction, ...] = flag(
        (), "the thresholds at which metrics binarize the heatmaps (default: as in training)"
    )
    breakdown: Path | None = flag(None, "a JSON file for the metrics of each class and predicate")
    discovery: bool = flag(False, "require a --discovery run, which has masked-entity metrics")
    always_drop_file: Path | None = flag(
        None, "a JSON list of classes that are always masked (default: as in training)"
    )
    subject_droprate: Fraction = flag(0.0, "the subject masking probability in the main metrics")
    object_droprate: Fraction = flag(0.0, "the object masking probability in the main metrics")
    seed: NonNegativeInt = flag(1234, "the random seed for entity masking")


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(MetricOptions, evaluation_options.EvaluateOptions, ReleasedFileOptions):
    batch_size: int = flag(128, _IGNORED_FLAG_HELP)
    workers: int = flag(1, _IGNORED_FLAG_HELP)


@dataclass(frozen=True, kw_only=True)
class ExportOptions(inference_options.ClassExportOptions, ReleasedFileOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class LocatorOptions(inference_options.RunOptions, ReleasedFileOptions):
    """The keywords of `load_predictor`."""


@dataclass(frozen=True, kw_only=True)
class ShiftOptions(LocatorOptions):
    output: Path = flag(REQUIRED, "the output PNG file")


@dataclass(frozen=True, kw_only=True)
class LocateOptions(Flags):
    heatmap_threshold: Fraction = flag(0.5, "boxes enclose the cells above this value")


@dataclass(frozen=True, kw_only=True)
class PredictOptions(LocateOptions, inference_options.PredictOptions, ReleasedFileOptions):
    query: tuple[str, ...] = flag(
        (), 'such as "person riding a horse" or "person,ride,horse"; repeatable', repeated=True
    )
    chain: str | None = flag(
        None, 'instead of --query, a chain to follow, such as "phone,in,hand,of,person"'
    )
    show_iterations: bool = flag(False, "also draw the shifts and attention of each iteration")

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.query) == bool(self.chain):
            raise InputError("Specify exactly one of --query and --chain.")
        for query in self.query:
            if "," in query:
                split_query(query)
        if self.chain:
            split_chain(self.chain)


def _split_names(text: str) -> list[str]:
    """Splits at commas. A name that contains a comma must be in double quotes."""
    cells = next(csv.reader([" ".join(text.split())], skipinitialspace=True), [])
    return [name.strip() for name in cells]


def split_query(query: str) -> list[str]:
    names = _split_names(query)
    if len(names) != 3 or not all(names):
        advice = " Put a name that contains a comma in double quotes." * (len(names) > 3)
        raise InputError(
            f'--query "{query}" is not of the form "subject,predicate,object".{advice}'
        )
    return names


def split_chain(chain: str) -> list[list[str]]:
    """Returns the chain's triplets, in which each object is the next triplet's subject."""
    names = _split_names(chain)
    if len(names) < 3 or len(names) % 2 == 0 or not all(names):
        raise InputError(f'--chain "{chain}" is not of the form "entity,predicate,entity,...".')
    return [names[start : start + 3] for start in range(0, len(names) - 1, 2)]
