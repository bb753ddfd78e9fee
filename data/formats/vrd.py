"""Reads Stanford VRD's JSON format, which Referring Relationships uses for all its datasets."""

from pathlib import Path
from typing import TypedDict

from data.common.files import read_json
from data.errors import prefix_errors
from data.formats import Annotations, Box, find_sibling_file
from data.formats.names import read_names, resolve_label_id
from data.scene import Scene
from data.vocabulary import Vocabulary

_EXPECTED_SCHEMA = (
    "VRD annotations, {image: [{predicate, subject: {category, bbox}, object: {category, bbox}}]}"
)


class _Entity(TypedDict):
    category: int | str
    bbox: Box


class _Relationship(TypedDict):
    subject: _Entity
    predicate: int | str
    object: _Entity


def read(
    path: Path, objects_path: Path | None = None, predicates_path: Path | None = None
) -> Annotations:
    """Reads the scenes, sorted by image name. The file contains no image sizes."""
    records = read_json(path, dict[str, list[_Relationship]], _EXPECTED_SCHEMA)
    vocabulary = Vocabulary(
        read_names(objects_path or find_sibling_file(path, "objects.json", "--objects"), "class"),
        read_names(
            predicates_path or find_sibling_file(path, "predicates.json", "--predicates"),
            "predicate",
        ),
    )
    scenes = []
    for image_name in sorted(records):
        with prefix_errors(f"{path}, at {image_name}"):
            scenes.append(_build_scene(image_name, records[image_name], vocabulary))
    return Annotations(vocabulary, scenes)


def _build_scene(
    image_name: str, relationships: list[_Relationship], vocabulary: Vocabulary
) -> Scene:
    box_indices: dict[tuple[int, tuple[float, ...]], int] = {}

    def get_or_create_index(entity: _Entity) -> int:
        top, bottom, left, right = entity["bbox"]
        label = resolve_label_id(entity["category"], vocabulary.objects)
        return box_indices.setdefault((label, (left, top, right, bottom)), len(box_indices))

    relations = [
        (
            get_or_create_index(relationship["subject"]),
            resolve_label_id(relationship["predicate"], vocabulary.predicates),
            get_or_create_index(relationship["object"]),
        )
        for relationship in relationships
    ]
    boxes, labels = [box for _, box in box_indices], [label for label, _ in box_indices]
    return Scene.from_lists(image_name, (0, 0), boxes, labels, relations)
