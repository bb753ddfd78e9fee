"""Reads and writes COCO instances files, with SGG-Benchmark's extension for relationships."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

from pydantic import BeforeValidator, NonNegativeInt

from data.common.files import parse_json, read_bytes, read_json, validate_content, write_json
from data.errors import InputError, format_truncated_list, prefix_errors
from data.formats import Annotations, Box, Id
from data.formats.coco_boxes import Annotation, BboxFormat, compute_box, has_bbox
from data.formats.coco_categories import (
    Category,
    assign_ids_to_names,
    build_category_labels,
    drop_root_categories,
    index_by_id,
)
from data.scene import Scene
from data.source_ids import SourceIds
from data.vocabulary import Vocabulary, canonicalize_name

type _JsonObject = dict[str, Any]

_EXPECTED_SCHEMA = (
    "a COCO file, {images, categories, annotations[, rel_categories, rel_annotations]}"
)
_RELATIONSHIP_KEYS = ("rel_categories", "rel_annotations")
_RELATIONSHIP_KEY_PATTERN = re.compile(r"relation|predicate|triplet|^(rels?|hois?)(?![a-z])", re.I)
# In COCO itself, about 1% of the boxes are crowds.
_MAX_CROWD_FRACTION = 0.5


class _Image(TypedDict):
    id: Id
    file_name: str
    width: NotRequired[NonNegativeInt | None]
    height: NotRequired[NonNegativeInt | None]


class _Relationship(TypedDict):
    image_id: Id
    subject_id: Id
    predicate_id: Id
    object_id: Id


class _IndexFile(TypedDict):
    images: list[_Image]
    categories: list[Category]


class _AnnotationFile(_IndexFile):
    annotations: list[Annotation]
    rel_categories: NotRequired[Annotated[list[Category], BeforeValidator(assign_ids_to_names)]]
    rel_annotations: NotRequired[list[_Relationship]]


@dataclass(slots=True)
class _RawScene:
    """Accumulates the annotations of one image.

    `box_indices` maps an annotation id to its index in `boxes`, or to None for a dropped box.
    """

    image: _Image
    boxes: list[Box] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    relations: list[tuple[int, int, int]] = field(default_factory=list)
    box_indices: dict[Id, int | None] = field(default_factory=dict)

    def build_scene(self) -> Scene:
        width, height = self.image.get("width"), self.image.get("height")
        image_size = (width, height) if width and height else (0, 0)
        return Scene.from_lists(
            self.image["file_name"], image_size, self.boxes, self.labels, self.relations
        )


def read(
    path: Path,
    bbox_format: BboxFormat | None = None,
    keep_crowd: bool | None = None,
    skip_bad_relationships: bool = False,
) -> Annotations:
    """Reads the images and the categories in file order.

    Args:
        bbox_format: the meaning of the four values of `bbox`. The default is `xywh`.
        keep_crowd: whether to keep the boxes that have `iscrowd`. By default they are dropped,
            unless they are the majority, which is an error.
        skip_bad_relationships: whether to drop the relationships that have an undefined id.
    """
    # Polygons are most of a typical file, so they are loaded only if a box requires them.
    content = _read_content(path, "segmentation")
    if not all(map(has_bbox, content["annotations"])):
        content = _read_content(path, None)
    annotations, relationships = content["annotations"], content.get("rel_annotations", [])
    with prefix_errors(path):
        if ("rel_categories" in content) != ("rel_annotations" in content):
            raise InputError("rel_categories and rel_annotations must both be present or absent.")
        if keep_crowd is None:
            _validate_crowd_count(annotations)
        source_ids = _collect_source_ids(content)
        used_ids = {annotation["category_id"] for annotation in annotations}
        classes = build_category_labels(
            drop_root_categories(content["categories"], used_ids), "class"
        )
        predicates = build_category_labels(content.get("rel_categories", []), "predicate")
    raw_scenes = {image["id"]: _RawScene(image) for image in content["images"]}
    dropped_counts: Counter[str] = Counter()

    for index, annotation in enumerate(annotations):
        with prefix_errors(f"{path}, at annotations > {index}"):
            raw_scene = _resolve_id(annotation, "image_id", raw_scenes, "an image")
            is_dropped = annotation.get("iscrowd") and not keep_crowd
            if relationships and "id" in annotation:
                if annotation["id"] in raw_scene.box_indices:
                    raise InputError(f"The id {annotation['id']} is used twice in one image.")
                raw_scene.box_indices[annotation["id"]] = (
                    None if is_dropped else len(raw_scene.boxes)
                )
            if is_dropped:
                dropped_counts["crowd boxes dropped"] += 1
                continue
            raw_scene.boxes.append(compute_box(annotation, bbox_format))
            raw_scene.labels.append(
                _resolve_id(annotation, "category_id", classes.label_ids, "a category")
            )

    for index, relationship in enumerate(relationships):
        try:
            _add_relationship(relationship, raw_scenes, predicates.label_ids, dropped_counts)
        except InputError as error:
            if not skip_bad_relationships:
                raise InputError(
                    f"{path}, at rel_annotations > {index}: {error} "
                    "Add --skip-bad-relationships to drop such relationships."
                ) from error
            dropped_counts["relationships dropped for an undefined id"] += 1

    with prefix_errors(path):
        scenes = [raw_scene.build_scene() for raw_scene in raw_scenes.values()]
    return Annotations(
        Vocabulary(classes.names, predicates.names),
        scenes,
        dropped_counts,
        source_ids=source_ids,
        notices=classes.merge_notices + predicates.merge_notices,
    )


def read_source_ids(path: Path) -> SourceIds:
    content = read_json(path, _IndexFile, "a COCO annotation file")
    with prefix_errors(path):
        return _collect_source_ids(content)


def _collect_source_ids(content: _IndexFile) -> SourceIds:
    images = index_by_id(content["images"], "image")
    categories = index_by_id(content["categories"], "class")
    return SourceIds(
        {str(image_id): image["file_name"] for image_id, image in images.items()},
        {str(category_id): category["name"] for category_id, category in categories.items()},
    )


def _read_content(path: Path, ignored_key: str | None) -> _AnnotationFile:
    raw_content = parse_json(read_bytes(path), path, ignored_key)
    content = validate_content(raw_content, _AnnotationFile, path, _EXPECTED_SCHEMA)
    if not content.get("rel_annotations"):
        records = [raw_content, *raw_content["images"], *raw_content["annotations"]]
        if unread_keys := _find_unread_relationship_keys(records):
            raise InputError(
                f"{path} has no rel_annotations, but has relationships under the unread keys "
                f"{format_truncated_list(list(map(repr, unread_keys)))}. Write them as "
                "rel_categories: [{id, name}] and rel_annotations: [{image_id, subject_id, "
                "predicate_id, object_id}], or remove those keys."
            )
    return content


def _find_unread_relationship_keys(records: Iterable[_JsonObject]) -> list[str]:
    """Returns the keys whose name, or whose first element's keys, suggest relationships."""
    first_elements = {
        key: value[0] if isinstance(value, list) else None
        for record in records
        for key, value in record.items()
        if isinstance(value, list | dict) and value and key not in _RELATIONSHIP_KEYS
    }
    return [
        key
        for key, element in first_elements.items()
        if _RELATIONSHIP_KEY_PATTERN.search(key)
        or (isinstance(element, dict) and _has_endpoint_keys(element))
    ]


def _has_endpoint_keys(record: _JsonObject) -> bool:
    return {"subject", "object"} <= {key.lower().removesuffix("id").rstrip("_") for key in record}


def _validate_crowd_count(annotations: list[Annotation]) -> None:
    crowd_count = sum(bool(annotation.get("iscrowd")) for annotation in annotations)
    if crowd_count > _MAX_CROWD_FRACTION * len(annotations):
        raise InputError(
            f"{crowd_count:,} of {len(annotations):,} annotations have iscrowd, which CVAT sets "
            "for every mask. Add --keep-crowd to keep their boxes, or --no-keep-crowd to drop them."
        )


def _add_relationship(
    relationship: _Relationship,
    raw_scenes: dict[Id, _RawScene],
    predicate_ids: dict[Id, int],
    dropped_counts: Counter[str],
) -> None:
    raw_scene = _resolve_id(relationship, "image_id", raw_scenes, "an image")
    predicate_id = _resolve_id(relationship, "predicate_id", predicate_ids, "a predicate")
    subject_index, object_index = (
        _resolve_id(relationship, key, raw_scene.box_indices, "a box in that image")
        for key in ("subject_id", "object_id")
    )
    if subject_index is None or object_index is None:
        dropped_counts["relationships dropped with their boxes"] += 1
    else:
        raw_scene.relations.append((subject_index, predicate_id, object_index))


def _resolve_id[T](
    record: Mapping[str, object], key: str, targets: Mapping[Id, T], target_description: str
) -> T:
    target_id = str(record[key])
    if target_id not in targets:
        raise InputError(f"{key} {target_id} is not the id of {target_description}.")
    return targets[target_id]


def write_predictions(
    path: Path,
    records: list[_JsonObject],
    class_names: Sequence[str],
    predicate_names: Sequence[str],
) -> None:
    """Writes predictions and their scores in the format that `read` accepts. Ids start at 1.

    Args:
        records: one `{"image", "width", "height", "objects", "relationships"}` per image. An
            object is `{"name", "box": [x1, y1, x2, y2], "score"}`. Relationships are optional,
            and have the form `{"subject": index, "predicate": name, "object": index, "score"}`.
        class_names, predicate_names: the initial categories. Other names are appended to them.
    """
    classes, predicates = _CategoryTable(class_names), _CategoryTable(predicate_names)
    images: list[_JsonObject] = []
    annotations: list[_JsonObject] = []
    relationships: list[_JsonObject] = []
    for image_id, record in enumerate(records, 1):
        image_size = {"width": record["width"], "height": record["height"]}
        images.append({"id": image_id, "file_name": str(record["image"]), **image_size})
        first_annotation_id = len(annotations) + 1
        for index, detection in enumerate(record["objects"]):
            x1, y1, x2, y2 = detection["box"]
            width, height = round(x2 - x1, 4), round(y2 - y1, 4)
            annotations.append(
                {
                    "id": first_annotation_id + index,
                    "image_id": image_id,
                    "category_id": classes.get_or_create_id(detection["name"]),
                    "bbox": [x1, y1, width, height],
                    "area": round(width * height, 4),
                    "iscrowd": 0,
                    "score": detection["score"],
                }
            )
        for relationship in record.get("relationships", []):
            relationships.append(
                {
                    "id": len(relationships) + 1,
                    "image_id": image_id,
                    "subject_id": first_annotation_id + relationship["subject"],
                    "predicate_id": predicates.get_or_create_id(relationship["predicate"]),
                    "object_id": first_annotation_id + relationship["object"],
                    "score": relationship["score"],
                }
            )
    content = {
        "images": images,
        "categories": list(classes.categories.values()),
        "annotations": annotations,
        "rel_categories": list(predicates.categories.values()),
        "rel_annotations": relationships,
    }
    write_json(path, content)


class _CategoryTable:
    """Assigns category ids to names in order of first occurrence."""

    def __init__(self, names: Sequence[str]) -> None:
        self.categories: dict[str, Category] = {}
        for name in names:
            self.get_or_create_id(name)

    def get_or_create_id(self, name: str) -> Id:
        new_category = Category(id=len(self.categories) + 1, name=name)
        return self.categories.setdefault(canonicalize_name(name), new_category)["id"]
