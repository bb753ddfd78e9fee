"""Reads ground truth and predictions in the file formats of other systems."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
from pydantic import FiniteFloat, NonNegativeInt

from data.common.files import read_json, stream_json_lines, validate_content
from data.errors import InputError, prefix_errors
from data.formats import Box
from data.formats.matlab import read_cells
from data.formats.names import resolve_label_id
from data.vocabulary import Vocabulary
from visrel.recall.triplets import Triplets

_MAX_MATLAB_VALUE = 10**9
_EXPECTED_SCHEMA = (
    "{image, objects: [{name, box}], relationships: [{subject, predicate, object, score}]}"
)


class _Object(TypedDict):
    name: int | str
    box: Box


class _Relationship(TypedDict):
    subject: NonNegativeInt
    predicate: int | str
    object: NonNegativeInt
    score: FiniteFloat


class _Graph(TypedDict):
    image: str
    width: NotRequired[int]
    height: NotRequired[int]
    objects: list[_Object]
    relationships: list[_Relationship]


class ImagePredictions(NamedTuple):
    """The ranked predictions for one image.

    Attributes:
        location: the file and the record, for error messages.
        boxes: `(num_boxes, 4)`, including those that no relationship refers to.
        image_size: the `(width, height)` that the record states, or None.
    """

    location: str
    triplets: Triplets
    boxes: np.ndarray
    image_size: tuple[int, int] | None = None


def _convert_matlab_numbers(path: Path, cell: np.ndarray) -> np.ndarray:
    if not isinstance(cell, np.ndarray) or cell.dtype.kind not in "buif" or np.isnan(cell).any():
        raise InputError(f"{path} has a cell that contains NaN, or is not an array of numbers.")
    return cell.astype(np.float64)


def _convert_matlab_triplets(
    path: Path, labels: np.ndarray, subject_boxes: np.ndarray, object_boxes: np.ndarray
) -> Triplets:
    """Converts MATLAB's 1-based labels and pixel coordinates to 0-based ones."""
    arrays = [_convert_matlab_numbers(path, cell) for cell in (labels, subject_boxes, object_boxes)]
    if any((np.abs(array) > _MAX_MATLAB_VALUE).any() for array in arrays):
        raise InputError(f"{path} has a label or a coordinate above {_MAX_MATLAB_VALUE:,}.")
    try:
        labels = arrays[0].reshape(-1, 3).astype(np.int64) - 1
        endpoint_boxes = [boxes.reshape(len(labels), 4) - 1 for boxes in arrays[1:]]
    except ValueError as error:
        raise InputError(f"{path} has invalid or mismatched labels and boxes: {error}") from error
    if (labels < 0).any():
        raise InputError(f"{path} has a label below 1, but labels in this format are 1-based.")
    return Triplets(labels, np.ascontiguousarray(np.stack(endpoint_boxes, axis=1)))


def read_matlab_ground_truth(path: Path) -> list[Triplets]:
    """Returns the ground truth of each image in VRD's `gt.mat`."""
    cells = read_cells(path, "gt_tuple_label", "gt_sub_bboxes", "gt_obj_bboxes")
    return [_convert_matlab_triplets(path, *arrays) for arrays in zip(*cells, strict=True)]


def read_matlab_zero_shot(path: Path, ground_truths: list[Triplets]) -> list[np.ndarray]:
    """Returns a `(num_triplets,)` zero-shot mask for each image, from VRD's `zeroShot.mat`."""
    [cells] = read_cells(path, "zeroShot")
    masks = [_convert_matlab_numbers(path, cell).ravel() > 0 for cell in cells]
    if [len(mask) for mask in masks] != [len(triplets.labels) for triplets in ground_truths]:
        raise InputError(f"{path} does not have one zeroShot value for each ground-truth triplet.")
    return masks


def read_matlab_predictions(path: Path) -> list[ImagePredictions]:
    """Returns the predictions for each image, in descending order of score."""
    keys = "rlp_confs_ours", "rlp_labels_ours", "sub_bboxes_ours", "obj_bboxes_ours"
    ranked_predictions: list[ImagePredictions] = []
    for scores, *arrays in zip(*read_cells(path, *keys), strict=True):
        predictions = _convert_matlab_triplets(path, *arrays)
        scores = _convert_matlab_numbers(path, scores)
        if scores.size != len(predictions.labels):
            raise InputError(f"{path} does not have one score for each prediction.")
        order = np.argsort(-scores.ravel(), kind="stable")
        location = f"{path}, image {len(ranked_predictions) + 1}"
        # Viewing each box as one value makes this several times as fast as `axis=0`.
        boxes = np.unique(predictions.boxes.reshape(-1, 4).view("V32")).view(np.float64)
        ranked_predictions.append(
            ImagePredictions(location, predictions.take(order), boxes.reshape(-1, 4))
        )
    return ranked_predictions


def read_scene_graphs(path: Path, vocabulary: Vocabulary) -> Iterator[tuple[str, ImagePredictions]]:
    """Yields image names and ranked predictions from JSON Lines, a JSON list or a directory."""
    for location, record in _iterate_records(path):
        graph = validate_content(record, _Graph, location, _EXPECTED_SCHEMA)
        with prefix_errors(location):
            boxes = _convert_boxes(graph["objects"])
            triplets = _convert_graph_to_triplets(graph, boxes, vocabulary)
        size = (graph["width"], graph["height"]) if graph.keys() >= {"width", "height"} else None
        yield graph["image"], ImagePredictions(location, triplets, boxes, size)


def _iterate_records(path: Path) -> Iterator[tuple[str, object]]:
    """Yields each JSON record with its location, for error messages."""
    if path.is_dir():
        for file_path in sorted(path.rglob("*.prediction.json")) or sorted(path.rglob("*.json")):
            yield from _iterate_records(file_path)
    elif path.suffix.lower() in (".jsonl", ".ndjson"):
        yield from stream_json_lines(path)
    else:
        content = read_json(path, object, _EXPECTED_SCHEMA)
        for index, record in enumerate(content if isinstance(content, list) else [content]):
            yield f"{path}, record {index}", record


def _convert_boxes(objects: list[_Object]) -> np.ndarray:
    boxes = np.array([record["box"] for record in objects]).reshape(-1, 4)
    # Coordinates are inclusive, so a box with equal corners covers one pixel.
    is_inverted = (boxes[:, 2:] < boxes[:, :2]).any(axis=1)
    if is_inverted.any():
        raise InputError(
            f"The box {boxes[is_inverted][0].tolist()} is inverted. Expected [x1, y1, x2, y2]."
        )
    return boxes


def _convert_graph_to_triplets(
    graph: _Graph, boxes: np.ndarray, vocabulary: Vocabulary
) -> Triplets:
    objects = graph["objects"]
    labels = np.array(
        [resolve_label_id(record["name"], vocabulary.objects) for record in objects], int
    )
    rows = [
        (
            record["subject"],
            resolve_label_id(record["predicate"], vocabulary.predicates),
            record["object"],
        )
        for record in sorted(graph["relationships"], key=lambda record: -record["score"])
    ]
    if any(subject >= len(boxes) or object_ >= len(boxes) for subject, _, object_ in rows):
        raise InputError(
            f"A relationship's subject or object index is out of range for {len(boxes)} objects."
        )
    return Triplets.from_relations(boxes, labels, np.array(rows, int).reshape(-1, 3))
