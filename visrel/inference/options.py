"""The flags of `predict`, `export` and `load_predictor`. It does not import TensorFlow."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from data.common.flags import REQUIRED, Flags, flag, format_flag_name
from data.errors import InputError
from visrel.inference import int8_encoder
from visrel.options import Fraction, InferencePrecision, is_pretrained

_PRECISION_HELP = (
    "the dtype of the large layers; int8 applies only to OWL-ViT's image encoder (default: int8 "
    "for that encoder on a CPU, and otherwise as in training)"
)


@dataclass(frozen=True, kw_only=True)
class RunOptions(Flags):
    model_checkpoint: Path | None = flag(
        None, "a run directory (its best epoch) or a checkpoint file in one (default: pretrained)"
    )
    precision: InferencePrecision | None = flag(None, _PRECISION_HELP)

    def __post_init__(self) -> None:
        path = self.model_checkpoint
        if path and not (is_pretrained(path) or path.exists()):
            raise InputError(f"--model-checkpoint {path} does not exist.")


@dataclass(frozen=True, kw_only=True)
class PredictOptions(RunOptions):
    images: tuple[Path, ...] = flag(
        REQUIRED, "image files, or directories of them", positional=True
    )
    output_dir: Path | None = flag(
        None, "the directory for JSON files and visualizations (default: print the results)"
    )
    pictures: bool = flag(True, "write a visualization with each JSON file")

    @classmethod
    def start_preloading(cls, flags: dict[str, Any]) -> None:
        is_int8 = flags.get("precision", "int8") == "int8"
        if is_int8 and is_pretrained(flags.get("model_checkpoint")):
            int8_encoder.start_loading()


@dataclass(frozen=True, kw_only=True)
class ExportOptions(RunOptions):
    precision: InferencePrecision | None = flag(
        None,
        "the dtype of the large layers; int8 applies only to OWL-ViT's image encoder in ONNX "
        "(default: as in training, or float32 in ONNX)",
    )
    export_dir: Path = flag(REQUIRED, "the directory to write the model to")
    format: Literal["saved-model", "onnx"] = flag(
        "saved-model", "a TensorFlow SavedModel, or one ONNX file per signature"
    )
    signatures: tuple[str, ...] | None = flag(None, "the signatures to export (default: all)")
    overwrite: bool = flag(False, "replace an earlier export of the same format in --export-dir")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.format != "onnx":
            if self.precision == "int8":
                raise InputError("--precision int8 requires --format onnx.")
            return
        if self.precision == "bfloat16":
            raise InputError("--format onnx computes in float32. Omit --precision bfloat16.")


@dataclass(frozen=True, kw_only=True)
class DebiasOptions(Flags):
    """Options of models that score predicates."""

    debias: Annotated[float, Field(ge=0, le=2)] = flag(
        0.0, "favor rare predicates: subtract this multiple of the log frequency from each logit"
    )


@dataclass(frozen=True, kw_only=True)
class BoxOptions(Flags):
    """Selects the source of a command's boxes."""

    precision: InferencePrecision | None = flag(None, _PRECISION_HELP)
    detections: Path | None = flag(
        None, "boxes as JSON, COCO results, or DSR's proposal.pkl", aliases=["--boxes"]
    )
    detections_index: Path | None = flag(
        None, "the COCO annotation file that defines their ids, or the pickle's list of images"
    )

    detector: str | None = flag(
        None, "detr, owlvit, pretrained (OWL-ViT with the adapter), or a detector's run directory"
    )
    detector_threshold: Fraction | None = flag(
        None, "the minimum score of a detected box (default: depends on the detector)"
    )

    @property
    def has_boxes(self) -> bool:
        if self.detections and self.detector:
            raise InputError("--detections and --detector are mutually exclusive. Pass only one.")
        return bool(self.detections or self.detector)


@dataclass(frozen=True, kw_only=True)
class ClassOptions(Flags):
    """Selects the class names of an open-vocabulary detector."""

    classes: tuple[str, ...] | None = flag(
        None,
        "the class names to detect: separated by commas, or a file with one per line; repeatable",
        repeated=True,
    )


@dataclass(frozen=True, kw_only=True)
class DetectorOptions(BoxOptions, ClassOptions):
    """Selects the source of the boxes in prediction."""


@dataclass(frozen=True, kw_only=True)
class PredictorOptions(RunOptions, DetectorOptions):
    """The keywords of `load_predictor`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.detections:
            raise InputError("load_predictor reads no detections. Pass boxes= in each call.")


@dataclass(frozen=True, kw_only=True)
class GraphPredictorOptions(PredictorOptions, DebiasOptions):
    """The keywords of `load_predictor` in the packages that predict scene graphs."""


@dataclass(frozen=True, kw_only=True)
class ScenePredictOptions(PredictOptions):
    """Options of models that predict labeled boxes, and optionally their relationships."""

    coco_output: Path | None = flag(
        None, "a file to write all results to, readable with --format coco"
    )
    label_studio_output: Path | None = flag(
        None,
        "a JSON file to write all results to as Label Studio tasks; the labeling configuration "
        "gets the same name with the suffix .xml",
    )
    label_studio_root: Path | None = flag(
        None, "Label Studio's LOCAL_FILES_DOCUMENT_ROOT (default: the file system's root)"
    )
    label_studio_classes: tuple[str, ...] | None = flag(
        None, "more classes to offer in Label Studio, in the format of --classes", repeated=True
    )
    label_studio_predicates: tuple[str, ...] | None = flag(
        None, "more predicates to offer in Label Studio, in the same format", repeated=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("label_studio_root", "label_studio_classes", "label_studio_predicates"):
            if getattr(self, name) is not None and not self.label_studio_output:
                raise InputError(f"{format_flag_name(name)} requires --label-studio-output.")


@dataclass(frozen=True, kw_only=True)
class SelectionOptions(Flags):
    """Selects the relationships that a predicted scene graph lists."""

    k: PositiveInt = flag(1, "the maximum number of predicates per pair")
    top: PositiveInt = flag(100, "the maximum number of relationships")
    min_score: float | None = flag(None, "the minimum score of a relationship")
    one_way: bool = flag(False, "list only the higher-scoring direction of each pair")
    readable: bool | None = flag(
        None,
        "list distinct, specific and confident relationships instead of the ranking that recall "
        "measures (default: yes for an open-vocabulary run, unless --k exceeds 1)",
    )

    @property
    def selection(self) -> dict[str, Any]:
        """The fields of this class, as keyword arguments for a predictor."""
        return {field.name: getattr(self, field.name) for field in fields(SelectionOptions)}


@dataclass(frozen=True, kw_only=True)
class ClassExportOptions(ExportOptions):
    """The flags of `export` in the packages that have open-vocabulary runs."""

    classes: tuple[str, ...] | None = flag(
        None,
        "the class names to build into an open-vocabulary run: separated by commas, or a file "
        "with one per line; repeatable",
        repeated=True,
    )


@dataclass(frozen=True, kw_only=True)
class GraphExportOptions(SelectionOptions, DebiasOptions, ClassExportOptions):
    """The selection flags and `detector_threshold` apply to the signature `scene_graph`."""

    detector_threshold: Fraction | None = flag(None, "the minimum score of a detected box")
