"""Reads `train.pkl` and `test.pkl` of the Deep Structural Ranking release."""

from pathlib import Path, PurePosixPath
from typing import TypedDict

from pydantic import NonNegativeInt

from data.common.files import validate_content
from data.errors import InputError, prefix_errors
from data.formats import Annotations, Box, find_sibling_file
from data.formats.names import read_names, resolve_label_id
from data.formats.pickles import convert_arrays_to_lists, read_pickle
from data.scene import Scene
from data.vocabulary import Vocabulary

_EXPECTED_SCHEMA = "a list of None or {img_path, boxes, classes, ix1, ix2, rel_classes}"


class _Record(TypedDict):
    img_path: str
    boxes: list[Box]
    classes: list[int]
    ix1: list[NonNegativeInt]
    ix2: list[NonNegativeInt]
    rel_classes: list[list[int]]


def _read_records(path: Path) -> list[_Record | None]:
    return validate_content(
        convert_arrays_to_lists(read_pickle(path)), list[_Record | None], path, _EXPECTED_SCHEMA
    )


def read_image_names(path: Path) -> list[str | None]:
    """Returns the image order of the release's other files, with None for unannotated images."""
    records = _read_records(path)
    return [PurePosixPath(record["img_path"]).name if record else None for record in records]


def read(
    path: Path, objects_path: Path | None = None, predicates_path: Path | None = None
) -> Annotations:
    """Reads the scenes in file order. Skips records that are None, which have no image name."""
    records = _read_records(path)
    vocabulary = Vocabulary(
        read_names(objects_path or find_sibling_file(path, "obj.txt", "--objects"), "class"),
        read_names(
            predicates_path or find_sibling_file(path, "rel.txt", "--predicates"), "predicate"
        ),
    )
    scenes = []
    for index, record in enumerate(records):
        with prefix_errors(f"{path}, at record {index}"):
            scenes += [_build_scene(record, vocabulary)] if record else []
    return Annotations(vocabulary, scenes, {"empty records skipped": records.count(None)})


def _build_scene(record: _Record, vocabulary: Vocabulary) -> Scene:
    subject_indices, object_indices = record["ix1"], record["ix2"]
    predicates_per_pair, box_count = record["rel_classes"], len(record["boxes"])
    if box_count != len(record["classes"]):
        raise InputError("boxes and classes differ in length.")
    if not len(subject_indices) == len(object_indices) == len(predicates_per_pair):
        raise InputError("ix1, ix2 and rel_classes differ in length.")
    max_index = max(subject_indices + object_indices, default=-1)
    if max_index >= box_count:
        raise InputError(f"ix1 or ix2 has the index {max_index}, but there are {box_count} boxes.")
    pairs = zip(subject_indices, object_indices, predicates_per_pair, strict=True)
    relations = [
        (subject_index, resolve_label_id(predicate, vocabulary.predicates), object_index)
        for subject_index, object_index, predicates in pairs
        for predicate in predicates
    ]
    labels = [resolve_label_id(label, vocabulary.objects) for label in record["classes"]]
    image_name = PurePosixPath(record["img_path"]).name
    return Scene.from_lists(image_name, (0, 0), record["boxes"], labels, relations)
