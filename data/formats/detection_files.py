"""Reads named boxes from a file that a detector or a user wrote."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

import numpy as np
from pydantic import Field

from data import boxes as geometry
from data.common.files import read_json, read_text, validate_content
from data.detections import Detections
from data.errors import InputError, prefix_errors
from data.formats import Box, Id, coco, dsr, find_sibling_file
from data.formats.matlab import read_cells
from data.formats.names import resolve_label_id
from data.formats.pickles import convert_arrays_to_lists, read_pickle
from data.images import NameIndex
from data.source_ids import SourceIds
from data.vocabulary import LabelMap

_Score = Annotated[float, Field(ge=0, le=1)]
_EXPECTED_SCHEMA = (
    'a list of {"name", "box": [x1, y1, x2, y2]}, an object that maps images to such lists, '
    "or COCO results"
)
_NAME_KEY_PATTERN = re.compile("name|label|class|cls|categ", re.IGNORECASE)
_SCORE_KEY_PATTERN = re.compile("score|conf|prob", re.IGNORECASE)


class NamedBox(TypedDict):
    box: Box
    name: NotRequired[str]
    score: NotRequired[_Score]


class _CocoResult(TypedDict):
    image_id: Id
    category_id: Id
    bbox: Box
    score: NotRequired[_Score]


class _Proposals(TypedDict):
    boxes: list[list[Box]]
    cls: list[list[tuple[int]]]
    confs: list[list[tuple[_Score]]]


def read_detections(
    path: Path,
    image_names: list[str],
    classes: LabelMap,
    index_path: Path | None = None,
    source_ids: SourceIds | None = None,
) -> dict[str, Detections]:
    """Returns the detections of each image in `image_names` that has an entry in the file.

    Args:
        classes: the names of the class ids in a pickle.
        index_path: for COCO results, the annotation file that defines their ids. For a pickle,
            the list of its images, by default `test.pkl` in the same directory.
        source_ids: defines the ids of COCO results if there is no `index_path`.
    """
    defined_names: Iterable[str] = ()
    if path.suffix.lower() == ".pkl":
        index_path = index_path or find_sibling_file(path, "test.pkl", "--detections-index")
        detections_by_image = _read_proposals(path, classes, index_path)
    else:
        content: Any = read_json(path, object, _EXPECTED_SCHEMA)
        if isinstance(content, dict) and isinstance(content.get("objects"), list):
            # The output of `predict` applies only to the image in its "image" key, if it has one.
            content = (
                {content["image"]: content["objects"]}
                if isinstance(content.get("image"), str)
                else content["objects"]
            )
        if isinstance(content, dict):
            boxes_by_image = validate_content(
                content, dict[str, list[NamedBox]], path, _EXPECTED_SCHEMA
            )
            for name, records in content.items():
                _validate_box_keys(records, f"{path}, at {name}")
            detections_by_image = {
                name: convert_named_boxes(boxes) for name, boxes in boxes_by_image.items()
            }
        elif _is_coco_results(content):
            source_ids = coco.read_source_ids(index_path) if index_path else source_ids
            defined_names = source_ids.image_names.values() if source_ids else ()
            detections_by_image = _convert_coco_results(content, path, source_ids)
        else:
            named_boxes = validate_content(content, list[NamedBox], path, _EXPECTED_SCHEMA)
            _validate_box_keys(content, path)
            detections = convert_named_boxes(named_boxes)
            if len(image_names) > 1:
                raise InputError(
                    f"{path} lists the boxes of one image, but there are {len(image_names):,} "
                    'images. Use the format {"image.jpg": [...]}.'
                )
            return dict.fromkeys(image_names, detections)
    # An image without results is indexed too, so that it cannot match another image's name.
    indexed_names = list(dict.fromkeys([*detections_by_image, *defined_names]))
    matched_detections = {
        name: detections_by_image[matched_name]
        for name, matched_name in NameIndex(indexed_names, path).match(image_names).items()
        if matched_name in detections_by_image
    }
    if not matched_detections:
        raise InputError(f"{path} has no entry for any of the images, such as {image_names[0]}.")
    return matched_detections


def _validate_box_keys(
    records: Iterable[Mapping[str, object]], source: object, name_key: str = "name"
) -> None:
    """Raises `InputError` if a box appears to have its name or score under an unread key."""
    for record in records:
        replacements = []
        for key, value in record.items():
            if _SCORE_KEY_PATTERN.search(key):
                expected_key = "score"
            elif _NAME_KEY_PATTERN.search(key) or (isinstance(value, str) and key != "id"):
                expected_key = name_key
            else:
                continue
            if expected_key not in record:
                replacements.append(f"{key!r} to {expected_key!r}")
        if replacements:
            raise InputError(
                f"{source}: a box has keys that are not read. Rename {' and '.join(replacements)}, "
                "or remove them."
            )


def _is_coco_results(content: object) -> bool:
    first_record = content[0] if isinstance(content, list) and content else None
    return isinstance(first_record, dict) and "image_id" in first_record


def convert_named_boxes(named_boxes: list[NamedBox]) -> Detections:
    return Detections.from_rows(
        (record["box"], record.get("name", ""), record.get("score", 1.0)) for record in named_boxes
    )


def read_image_order(path: Path) -> list[str | None]:
    """Reads image names from DSR's `test.pkl`, VRD's `imagePath.mat`, or a text file's lines."""
    if path.suffix.lower() == ".pkl":
        return dsr.read_image_names(path)
    if path.suffix.lower() == ".mat":
        cells = [np.ravel(cell).tolist() for cell in read_cells(path, "imagePath")[0]]
        return [
            name
            for (name,) in validate_content(
                cells, list[tuple[str]], path, "one image name per cell"
            )
        ]
    return [line.strip() for line in read_text(path).strip().splitlines()]


def _read_proposals(path: Path, classes: LabelMap, index_path: Path) -> dict[str, Detections]:
    content = validate_content(
        convert_arrays_to_lists(read_pickle(path)), _Proposals, path, "DSR's proposal.pkl"
    )
    image_names = read_image_order(index_path)
    try:
        records = zip(image_names, content["boxes"], content["cls"], content["confs"], strict=True)
        return {
            image_name: Detections.from_rows(
                (box, classes[resolve_label_id(label, classes)], score)
                for box, (label,), (score,) in zip(*columns, strict=True)
            )
            for image_name, *columns in records
            if image_name
        }
    except ValueError as error:
        raise InputError(f"{path} does not match {index_path} and the classes: {error}") from error


def _convert_coco_results(
    content: Any, path: Path, source_ids: SourceIds | None
) -> dict[str, Detections]:
    results = validate_content(content, list[_CocoResult], path, "COCO results")
    _validate_box_keys(content, path, "category_id")
    image_names, class_names = source_ids or (None, None)
    rows_by_image = defaultdict(list)
    boxes = geometry.convert_xywh_to_xyxy(np.array([result["bbox"] for result in results]))
    for index, (result, box) in enumerate(zip(results, boxes, strict=True)):
        with prefix_errors(f"{path}, at {index}"):
            image_name = _resolve_name("image_id", result["image_id"], image_names)
            class_name = _resolve_name("category_id", result["category_id"], class_names)
        rows_by_image[image_name].append((box, class_name, result.get("score", 1)))
    return {image_name: Detections.from_rows(rows) for image_name, rows in rows_by_image.items()}


def _resolve_name(key: str, source_id: Id, names_by_id: dict[str, str] | None) -> str:
    """Returns the name that `source_id` refers to. An undefined id that is no number is a name."""
    if names_by_id and source_id in names_by_id:
        return names_by_id[source_id]
    if not str(source_id).removeprefix("-").isdecimal():
        return str(source_id)
    reason = "is ambiguous on its own" if names_by_id is None else "is not in the annotation file"
    raise InputError(
        f"{key} {source_id} {reason}. Specify the COCO annotation file that defines the ids with "
        "--detections-index, or use file names and class names as ids."
    )
