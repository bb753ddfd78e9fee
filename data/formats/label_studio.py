"""Reads the JSON export of a Label Studio project."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NotRequired, TypedDict

from data.common.files import parse_json, read_bytes, validate_content
from data.errors import InputError, format_truncated_list, prefix_errors
from data.formats import Annotations, Id
from data.formats.label_studio_regions import NamedGraph, Result, convert_results
from data.formats.label_studio_urls import extract_path, has_image_suffix, restore_upload_names
from data.scene import Scene
from data.vocabulary import LabelMap, Vocabulary, canonicalize_name

_EXPECTED_SCHEMA = (
    "a Label Studio export in the format JSON, not JSON-MIN: [{data, annotations: [{result}]}]"
)


class _Annotation(TypedDict):
    result: list[Result] | None
    was_cancelled: NotRequired[bool | None]
    ground_truth: NotRequired[bool | None]
    updated_at: NotRequired[datetime | None]


class _Task(TypedDict):
    id: NotRequired[Id]
    data: dict[str, object]
    annotations: NotRequired[list[_Annotation] | None]


def read(
    path: Path, image_directory: Path | None = None, default_predicate: str | None = None
) -> Annotations:
    """Reads one submitted annotation per task, in file order. Predictions and drafts are ignored.

    Args:
        image_directory: the directory in which to find the names of uploaded files.
        default_predicate: the predicate of relations without a label. By default they are dropped.
    """
    # Masks are most of a file that has them.
    content = parse_json(read_bytes(path), path, "rle")
    tasks = validate_content(content, list[_Task], path, _EXPECTED_SCHEMA)
    dropped_counts: Counter[str] = Counter()
    image_paths, graphs = [], []
    for index, task in enumerate(tasks):
        if annotation := _select_annotation(task, dropped_counts):
            results = annotation["result"] or []
            location = f"the task with id {task['id']}" if "id" in task else f"record {index}"
            with prefix_errors(f"{path}, at {location}"):
                image_paths.append(_find_image_path(task["data"], results))
                graphs.append(convert_results(results, default_predicate, dropped_counts))
    if not graphs:
        raise InputError(
            f"{path} has no submitted annotation, and predictions are not read. Submit the tasks "
            "in Label Studio, and export them as JSON."
        )
    vocabulary = Vocabulary(
        _sort_names((name for graph in graphs for name in graph.class_names), "class"),
        _sort_names((name for graph in graphs for _, name, _ in graph.relations), "predicate"),
    )
    with prefix_errors(path):
        names = restore_upload_names(image_paths, image_directory)
        scenes = [_build_scene(*pair, vocabulary) for pair in zip(names, graphs, strict=True)]
    return Annotations(vocabulary, scenes, dropped_counts)


def _select_annotation(task: _Task, dropped_counts: Counter[str]) -> _Annotation | None:
    """Returns the most recently updated annotation, among the ground truths if there are any."""
    annotations = task.get("annotations") or []
    submitted = [annotation for annotation in annotations if not annotation.get("was_cancelled")]
    if not submitted:
        reason = "as cancelled" if annotations else "without an annotation"
        dropped_counts[f"tasks dropped {reason}"] += 1
        return None
    dropped_counts["annotations dropped for a preferred one"] += len(submitted) - 1
    return max(reversed(submitted), key=_compute_priority)


def _compute_priority(annotation: _Annotation) -> tuple[bool, float]:
    time = annotation.get("updated_at")
    timestamp = time.replace(tzinfo=time.tzinfo or UTC).timestamp() if time else -math.inf
    return bool(annotation.get("ground_truth")), timestamp


def _find_image_path(task_data: dict[str, object], results: Sequence[Result]) -> str:
    """The labeling configuration defines the image's key, but an export does not include it."""
    regions = [result for result in results if "original_width" in result]
    tag_names = {region.get("to_name", "image") for region in regions} or {"image"}
    if len(tag_names) > 1 or any(region.get("item_index") is not None for region in regions):
        raise InputError(
            "The regions belong to several images, according to their to_name or item_index. Only "
            "one image per task is supported."
        )
    urls = {
        key: value
        for key, value in task_data.items()
        if isinstance(value, str) and value.strip() and not value.startswith("data:")
    }
    keys = (
        list(tag_names & urls.keys())
        or [key for key, url in urls.items() if has_image_suffix(url)]
        or list({"image"} & urls.keys())
    )
    if len(keys) != 1:
        raise InputError(
            f"data must have the path or URL of exactly one image, but has {len(keys)}. Its keys "
            f"are {format_truncated_list(list(map(repr, task_data))) or 'missing'}."
        )
    return extract_path(urls[keys[0]])


def _sort_names(names: Iterable[str], label_type: str) -> LabelMap:
    return LabelMap.from_distinct(sorted(names, key=canonicalize_name), label_type)


def _build_scene(name: str, graph: NamedGraph, vocabulary: Vocabulary) -> Scene:
    relations = [
        (subject_index, vocabulary.predicates.get_id(predicate), object_index)
        for subject_index, predicate, object_index in graph.relations
    ]
    labels = vocabulary.objects.get_ids(graph.class_names)
    return Scene.from_lists(name, graph.size, graph.boxes, labels, relations)
