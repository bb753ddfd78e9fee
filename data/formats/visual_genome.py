"""Reads Visual Genome's original JSON files, and Iterative Reasoning's splits of them.

The files are streamed one image at a time. Until all names have been counted, each image is stored
as a `_RawScene` of packed arrays, which takes a small fraction of the memory of its JSON record.
"""

import itertools
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, NotRequired, TypedDict

import numpy as np
from pydantic import AliasChoices, Field

from data.common.files import read_text, stream_json
from data.common.parallel import track_progress
from data.errors import InputError, prefix_errors
from data.formats import Annotations, Coordinate, Id, sort_corners
from data.formats.image_data import ImageData, ImageId, find_image_data, read_image_data
from data.formats.selection import MIN_LISTED_COUNT, Selection, parse_name_counts
from data.scene import Scene
from data.vocabulary import LabelMap, Vocabulary, canonicalize_name

LabelBy = Literal["name", "synset"]
_ObjectId = Annotated[int, Field(ge=0, lt=2**63)]
_MISSING_ID = -1
_DEFAULT_CLASS_COUNT, _DEFAULT_PREDICATE_COUNT = 150, 50
_EXPECTED_SCHEMA = (
    "Visual Genome's [{image_id, objects: [{x, y, w, h, names, synsets}], relationships}]"
)


class _Object(TypedDict):
    x: Coordinate
    y: Coordinate
    w: Coordinate
    h: Coordinate
    object_id: NotRequired[
        Annotated[_ObjectId, Field(validation_alias=AliasChoices("object_id", "id"))]
    ]
    merged_object_ids: NotRequired[list[_ObjectId]]
    name: NotRequired[str]
    names: NotRequired[list[str]]
    synsets: NotRequired[list[str]]


class _Relationship(TypedDict):
    """`relationships.json` inlines both endpoints, and `scene_graphs.json` contains their ids."""

    predicate: str
    synsets: NotRequired[list[str]]
    subject: NotRequired[_Object]
    object: NotRequired[_Object]
    subject_id: NotRequired[_ObjectId]
    object_id: NotRequired[_ObjectId]


class _Record(TypedDict):
    image_id: ImageId
    objects: NotRequired[list[_Object]]
    relationships: NotRequired[list[_Relationship]]


@dataclass(slots=True)
class _RawScene:
    """The annotations of one image as flattened rows. Names are indices of a `_NameCounter`.

    Attributes:
        regions: `(object id, class name index)` rows; an object has one row per class.
        boxes: `(x1, y1, x2, y2)` rows, one per region.
        relations: `(object id of the subject, predicate name index, object id of the object)` rows.
        merges: `(source id, target id)` rows, for objects that Visual Genome merged into others.
    """

    regions: array = field(default_factory=lambda: array("q"))
    boxes: array = field(default_factory=lambda: array("f"))
    relations: array = field(default_factory=lambda: array("q"))
    merges: array = field(default_factory=lambda: array("q"))


class _NameCounter:
    """Counts names, and assigns indices to them in order of first occurrence."""

    def __init__(self) -> None:
        self._indices: dict[str, int] = {}
        self._counts: Counter[str] = Counter()

    def add_name(self, name: str) -> int:
        """Counts one occurrence of `name`, and returns its index."""
        name = canonicalize_name(name)
        self._counts[name] += 1
        return self._indices.setdefault(name, len(self._indices))

    def get_counts(self) -> dict[str, int]:
        return {name: self._counts[name] for name in sorted(self._counts) if name}

    def find_label_ids(self, label_map: LabelMap) -> list[int | None]:
        """Returns, for each name index, the name's id in `label_map`, or None if it has none."""
        return [label_map.find_id(name) for name in self._indices]


class _SceneCollector:
    """Accumulates the raw scenes and the name counts of one or two files."""

    def __init__(self, label_by: LabelBy) -> None:
        self._use_synsets = label_by == "synset"
        self.raw_scenes: dict[Id, _RawScene] = {}
        self.class_counter, self.predicate_counter = _NameCounter(), _NameCounter()

    def add_file(self, path: Path, allow_new_images: bool) -> None:
        records = stream_json(path, _Record, _EXPECTED_SCHEMA)
        for index, record in enumerate(track_progress(records, f"Reading {path.name}")):
            with prefix_errors(f"{path}, record {index}"):
                if "objects" not in record and "relationships" not in record:
                    raise InputError("The keys objects and relationships are both missing.")
                if allow_new_images or record["image_id"] in self.raw_scenes:
                    raw_scene = self.raw_scenes.setdefault(record["image_id"], _RawScene())
                    self._add_record(raw_scene, record)

    def _add_record(self, raw_scene: _RawScene, record: _Record) -> None:
        for instance in record.get("objects", []):
            self._add_object(raw_scene, instance)
        canonical_ids = dict(zip(raw_scene.merges[::2], raw_scene.merges[1::2], strict=True))
        canonical_ids |= {object_id: object_id for object_id in raw_scene.regions[::2]}

        def resolve_endpoint(role: str, reference_id: int | None, inline: _Object | None) -> int:
            object_id = inline.get("object_id") if inline else reference_id
            if object_id is None:
                raise InputError(f"A relationship has no {role}_id, and no {role} with an id.")
            if inline and object_id not in canonical_ids:
                self._add_object(raw_scene, inline)
            return canonical_ids.setdefault(object_id, object_id)

        for edge in record.get("relationships", []):
            subject_id = resolve_endpoint("subject", edge.get("subject_id"), edge.get("subject"))
            object_id = resolve_endpoint("object", edge.get("object_id"), edge.get("object"))
            names = edge.get("synsets") if self._use_synsets else [edge["predicate"]]
            name_index = self.predicate_counter.add_name((names or [""])[0])
            raw_scene.relations.extend((subject_id, name_index, object_id))

    def _add_object(self, raw_scene: _RawScene, instance: _Object) -> None:
        object_id = instance.get("object_id", _MISSING_ID)
        x, y = instance["x"], instance["y"]
        for name in dict.fromkeys(self._get_class_names(instance)) or [""]:
            raw_scene.regions.extend((object_id, self.class_counter.add_name(name)))
            raw_scene.boxes.extend(sort_corners((x, y, x + instance["w"], y + instance["h"])))
        for merged_id in instance.get("merged_object_ids", []):
            raw_scene.merges.extend((merged_id, object_id))

    def _get_class_names(self, instance: _Object) -> list[str]:
        if self._use_synsets:
            if "synsets" not in instance:
                raise InputError("An object has no synsets. Try --label-by name.")
            return instance["synsets"]
        if "names" in instance:
            return instance["names"][:1]
        if "name" not in instance:
            raise InputError("An object has no names. Try --label-by synset.")
        return [instance["name"]]


def read(
    path: Path,
    class_selection: Selection,
    predicate_selection: Selection,
    label_by: LabelBy | None = None,
    relationships_path: Path | None = None,
    image_data_path: Path | None = None,
) -> Annotations:
    """Reads the images in file order, with the boxes and relationships of the selected names.

    Args:
        path: `objects.json`, `relationships.json`, `scene_graphs.json`, or a subset of one.
        label_by: defaults to `synset` if the directory of `path` contains `synsets.txt`, and
            otherwise to `name`.
        relationships_path: a second annotation file. For `objects.json`, it defaults to
            `relationships.json` in the same directory.
    """
    image_data_path = find_image_data(path, image_data_path)
    images = {image.id: image for image in read_image_data(image_data_path)}
    synsets_path, sibling_path = path.with_name("synsets.txt"), path.with_name("relationships.json")
    label_by = label_by or ("synset" if synsets_path.is_file() else "name")
    if not relationships_path and path.name == "objects.json" and sibling_path.is_file():
        relationships_path = sibling_path

    collector = _SceneCollector(label_by)
    collector.add_file(path, allow_new_images=True)
    if relationships_path:
        collector.add_file(relationships_path, allow_new_images=False)
    if label_by == "synset" and synsets_path.is_file():
        classes = class_selection.select_names(
            _read_synset_counts(synsets_path), "class", default_min_count=MIN_LISTED_COUNT
        )
    else:
        classes = class_selection.select_names(
            collector.class_counter.get_counts(), "class", _DEFAULT_CLASS_COUNT
        )
    predicates = predicate_selection.select_names(
        collector.predicate_counter.get_counts(), "predicate", _DEFAULT_PREDICATE_COUNT
    )

    class_ids = collector.class_counter.find_label_ids(classes)
    predicate_ids = collector.predicate_counter.find_label_ids(predicates)
    dropped_counts: Counter[str] = Counter()
    scenes = []
    with prefix_errors(path):
        for image_id in list(collector.raw_scenes):
            if image_id not in images:
                raise InputError(f"The image_id {image_id} is not in {image_data_path}.")
            image, raw_scene = images[image_id], collector.raw_scenes.pop(image_id)
            scenes.append(_build_scene(image, raw_scene, class_ids, predicate_ids, dropped_counts))
    return Annotations(Vocabulary(classes, predicates), scenes, dropped_counts)


def _read_synset_counts(path: Path) -> Counter[str]:
    lines = read_text(path).rstrip().splitlines()
    return parse_name_counts((line.rpartition(":")[::2] for line in lines), path)


def _build_scene(
    image: ImageData,
    raw_scene: _RawScene,
    class_ids: list[int | None],
    predicate_ids: list[int | None],
    dropped_counts: Counter[str],
) -> Scene:
    """If an object has several selected classes, its relationships use the box of the first."""
    region_labels = [class_ids[name_index] for name_index in raw_scene.regions[1::2]]
    keep_mask = [label is not None for label in region_labels]
    box_indices: dict[int, int] = {}
    for index, object_id in enumerate(itertools.compress(raw_scene.regions[::2], keep_mask)):
        box_indices.setdefault(object_id, index)
    relations = list(_filter_relations(raw_scene.relations, box_indices, predicate_ids))
    dropped_counts["boxes dropped as of no kept class"] += keep_mask.count(False)
    dropped_relation_count = len(raw_scene.relations) // 3 - len(relations)
    dropped_counts["relationships dropped as of no kept predicate or box"] += dropped_relation_count
    boxes = np.reshape(raw_scene.boxes, (-1, 4))[np.array(keep_mask, bool)]
    labels = [label for label in region_labels if label is not None]
    return Scene.from_lists(image.name, image.size, boxes, labels, relations)


def _filter_relations(
    flat_relations: array, box_indices: dict[int, int], predicate_ids: list[int | None]
) -> Iterator[tuple[int, int, int]]:
    rows = zip(flat_relations[::3], flat_relations[1::3], flat_relations[2::3], strict=True)
    for subject_id, name_index, object_id in rows:
        predicate_id = predicate_ids[name_index]
        if predicate_id is not None and subject_id in box_indices and object_id in box_indices:
            yield box_indices[subject_id], predicate_id, box_indices[object_id]
