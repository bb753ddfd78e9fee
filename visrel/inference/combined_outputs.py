"""The outputs of `predict` that contain the results of all images: COCO and Label Studio files."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Protocol, TypedDict

import pydantic

from data.common import files
from data.errors import InputError, format_truncated_list
from data.formats import coco, label_studio_tasks
from data.formats.label_studio_urls import build_local_file_url, is_displayable
from data.vocabulary import Vocabulary
from visrel.inference.inputs import read_class_flag
from visrel.inference.options import ClassOptions, PredictOptions, ScenePredictOptions
from visrel.results import JsonObject, escape_controls


class CombinedOutput(Protocol):
    """A file that is validated before the model is loaded, and written after the last image."""

    path: Path

    def write_records(self, records: list[JsonObject], vocabulary: Vocabulary) -> None: ...


def create_combined_outputs(
    options: PredictOptions, image_paths: Sequence[Path], input_paths: Sequence[Path]
) -> list[CombinedOutput]:
    """Returns the requested outputs. Raises `InputError` if writing one would lose other data."""
    outputs: list[CombinedOutput] = []
    if isinstance(options, ScenePredictOptions):
        input_paths = [*input_paths, *image_paths]
        if path := options.coco_output:
            outputs.append(_CocoOutput(path, input_paths))
        if path := options.label_studio_output:
            outputs.append(_LabelStudioOutput(path, options, image_paths, input_paths))
    return outputs


@pydantic.with_config(extra="forbid")
class _PredictedAnnotation(TypedDict):
    id: int
    image_id: int
    category_id: int
    bbox: list[float]
    area: float
    iscrowd: int
    score: float


class _ScoredRelationship(TypedDict):
    score: float


class _PredictedCocoFile(TypedDict):
    """What distinguishes an earlier `--coco-output` from an annotation file."""

    annotations: list[_PredictedAnnotation]
    rel_annotations: list[_ScoredRelationship]


class _CocoOutput:
    def __init__(self, path: Path, input_paths: Sequence[Path]) -> None:
        files.validate_output_file(path, _PredictedCocoFile, "--coco-output", input_paths)
        self.path = path

    def write_records(self, records: list[JsonObject], vocabulary: Vocabulary) -> None:
        coco.write_predictions(self.path, records, *vocabulary)


@pydantic.with_config(extra="ignore")
class _Prediction(TypedDict):
    model_version: Literal["visrel"]


@pydantic.with_config(extra="forbid")
class _PredictedTask(TypedDict):
    """What distinguishes an earlier `--label-studio-output` from an export with annotations."""

    data: object
    predictions: tuple[_Prediction]


class _LabelStudioOutput:
    """The tasks, and the labeling configuration unless the tasks are written to a stream."""

    def __init__(
        self,
        path: Path,
        options: ScenePredictOptions,
        image_paths: Sequence[Path],
        input_paths: Sequence[Path],
    ) -> None:
        files.validate_output_file(path, list[_PredictedTask], "--label-studio-output", input_paths)
        self.path = path
        self._config_path = None if files.is_stream(path) else path.with_suffix(".xml")
        if self._config_path:
            _validate_config_path(self._config_path, path, options.coco_output)
        self._urls = {
            str(image_path): _build_image_url(image_path, options.label_studio_root)
            for image_path in image_paths
        }
        self._added_classes = read_class_flag(options.label_studio_classes or ())
        self._added_predicates = read_class_flag(options.label_studio_predicates or ())
        class_entries = options.classes if isinstance(options, ClassOptions) else None
        self._detected_classes = read_class_flag(class_entries or ())

    def write_records(self, records: list[JsonObject], vocabulary: Vocabulary) -> None:
        class_names, predicate_names = label_studio_tasks.list_predicted_names(records)
        offered_names = label_studio_tasks.build_vocabulary(
            [*self._added_classes, *class_names, *(self._detected_classes or vocabulary.objects)],
            [*self._added_predicates, *predicate_names, *vocabulary.predicates],
        )
        tasks = [
            label_studio_tasks.build_task(record, self._urls[record["image"]], offered_names)
            for record in records
        ]
        files.write_json(self.path, tasks)
        # Standard output may contain the records.
        print(f"Wrote {len(tasks):,} Label Studio task(s) to {self.path}", file=sys.stderr)
        if self._config_path:
            with files.write_file_atomically(self._config_path) as path:
                path.write_text(label_studio_tasks.format_config(offered_names), encoding="utf-8")
            print(f"Wrote their labeling configuration to {self._config_path}", file=sys.stderr)
        _report_undisplayable_images([Path(record["image"]) for record in records])


def _validate_config_path(config_path: Path, tasks_path: Path, coco_path: Path | None) -> None:
    paths = [path.resolve() for path in (config_path, tasks_path, coco_path) if path]
    if len(set(paths)) < len(paths) or config_path.is_dir():
        raise InputError(
            f"--label-studio-output writes both {tasks_path} and {config_path}. They must be files "
            "that differ from each other and from --coco-output. Choose another path."
        )
    files.validate_output_image(config_path, "--label-studio-output: the labeling configuration")


def _build_image_url(image_path: Path, root: Path | None) -> str:
    # Label Studio compares paths without resolving symbolic links.
    path = Path(os.path.normpath(image_path.absolute()))
    root = Path(os.path.normpath(root.absolute() if root else path.anchor))
    if root not in path.parents:
        raise InputError(f"{path} is not under --label-studio-root {root}.")
    return build_local_file_url(path.relative_to(root))


def _report_undisplayable_images(paths: Sequence[Path]) -> None:
    if names := [escape_controls(path.name) for path in paths if not is_displayable(path)]:
        print(
            f"Most browsers cannot display {format_truncated_list(names)} correctly. Convert TIFF, "
            "HEIC and EXIF-rotated WebP images to JPEG, and predict again.",
            file=sys.stderr,
        )
