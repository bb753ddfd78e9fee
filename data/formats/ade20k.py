"""Reads ADE20K: the 2016 release (masks and text files) and the 2021 release (JSON files)."""

import itertools
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated, NamedTuple, TypedDict

import numpy as np
from pydantic import BeforeValidator, PositiveInt

from data import images
from data.common.files import parse_json, read_text, validate_content
from data.common.parallel import map_with_prefetch, track_progress
from data.errors import InputError, prefix_errors
from data.formats import Annotations, Coordinate, Id
from data.formats.selection import MIN_LISTED_COUNT, Selection, parse_name_counts
from data.scene import Scene
from data.vocabulary import LabelMap, Vocabulary, canonicalize_name

PART_OF = "part of"
_EXPECTED_SCHEMA = (
    "ADE20K's {annotation: {filename, imsize, object: [{id, raw_name, polygon, parts}]}}"
)
# MATLAB wrote these files, and it serializes a single-element list as the element itself.
_SCALAR_TO_LIST = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


class _Polygon(TypedDict):
    x: Annotated[list[Coordinate], _SCALAR_TO_LIST]
    y: Annotated[list[Coordinate], _SCALAR_TO_LIST]


class _Parts(TypedDict):
    ispartof: Annotated[list[Id], _SCALAR_TO_LIST]


class _Object(TypedDict):
    id: Id
    raw_name: str
    hypernym: Annotated[list[str], _SCALAR_TO_LIST]
    polygon: _Polygon
    parts: _Parts


class _Annotation(TypedDict):
    filename: str
    imsize: list[PositiveInt]
    object: Annotated[list[_Object], _SCALAR_TO_LIST]


class _AnnotationFile(TypedDict):
    annotation: _Annotation


class _RawScene(NamedTuple):
    """The instances of one image, before they are filtered by class.

    Attributes:
        image_size: `(width, height)`.
        boxes: `(num_boxes, 4)`, in the order of `class_names`.
        part_of_pairs: `(child index, parent index)` for each "part of" relation.
    """

    image_name: str
    image_size: tuple[int, int]
    boxes: np.ndarray
    class_names: list[str]
    part_of_pairs: list[tuple[int, int]]


def read(path: Path, class_selection: Selection) -> Annotations:
    """Reads an image list (2016), or one JSON file or a directory of JSON files (2021).

    The predicate "part of" relates each object part to its parent object.
    """
    hypernym_pairs: set[tuple[str, str]] = set()
    listed_counts = None
    if path.is_dir() or path.suffix.lower() == ".json":
        json_paths = sorted(path.rglob("[!.]*.json")) if path.is_dir() else [path]
        if not json_paths:
            raise InputError(
                f"{path} contains no JSON file. For the 2016 release, specify its train.txt."
            )
        raw_scenes = [
            _read_json_scene(json_path, hypernym_pairs)
            for json_path in track_progress(json_paths, "Reading polygons")
        ]
    else:
        listed_counts = _read_listed_counts(path.parent)
        lines = [line.strip().replace("\\", "/") for line in read_text(path).splitlines()]
        image_names = [line for line in lines if line]
        mask_scenes = map_with_prefetch(lambda name: _read_mask_scene(path, name), image_names)
        raw_scenes = list(track_progress(mask_scenes, "Reading masks", len(image_names)))

    if listed_counts:
        classes = class_selection.select_names(
            listed_counts, "class", default_min_count=MIN_LISTED_COUNT
        )
    else:
        class_counts = Counter(
            sorted(name for raw_scene in raw_scenes for name in raw_scene.class_names if name)
        )
        classes = class_selection.select_names(class_counts, "class")
    dropped_counts: Counter[str] = Counter()
    with prefix_errors(path):
        scenes = [_build_scene(raw_scene, classes, dropped_counts) for raw_scene in raw_scenes]
    selected_hypernym_pairs = [
        (classes[classes.get_id(name)], classes[classes.get_id(hypernym)])
        for name, hypernym in sorted(hypernym_pairs)
        if name != hypernym and None not in (classes.find_id(name), classes.find_id(hypernym))
    ]
    vocabulary = Vocabulary(classes, LabelMap([PART_OF], "predicate"))
    return Annotations(vocabulary, scenes, dropped_counts, selected_hypernym_pairs)


def _build_scene(raw_scene: _RawScene, classes: LabelMap, dropped_counts: Counter[str]) -> Scene:
    class_ids = [classes.find_id(name) for name in raw_scene.class_names]
    keep_indices = [index for index, class_id in enumerate(class_ids) if class_id is not None]
    new_indices = {old_index: new_index for new_index, old_index in enumerate(keep_indices)}
    relations = [
        (new_indices[child], 0, new_indices[parent])
        for child, parent in raw_scene.part_of_pairs
        if child in new_indices and parent in new_indices
    ]
    dropped_relation_count = len(raw_scene.part_of_pairs) - len(relations)
    dropped_counts["boxes dropped as of no kept class"] += len(class_ids) - len(keep_indices)
    dropped_counts["relationships dropped with their boxes"] += dropped_relation_count
    labels = [class_id for class_id in class_ids if class_id is not None]
    boxes = raw_scene.boxes[keep_indices]
    return Scene.from_lists(raw_scene.image_name, raw_scene.image_size, boxes, labels, relations)


def _intern_class_name(name: str) -> str:
    return sys.intern(canonicalize_name(name))


def _read_json_scene(path: Path, hypernym_pairs: set[tuple[str, str]]) -> _RawScene:
    """Reads a 2021 file, and adds its `(class name, hypernym)` pairs to `hypernym_pairs`."""
    # Some published files have a Latin-1 byte, which is invalid UTF-8, in a note.
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    content = validate_content(parse_json(text, path), _AnnotationFile, path, _EXPECTED_SCHEMA)
    annotation = content["annotation"]
    if len(annotation["imsize"]) < 2:
        raise InputError(f"{path}: imsize is {annotation['imsize']}. Expected a height and width.")
    height, width = annotation["imsize"][:2]
    instances = [record for record in annotation["object"] if all(record["polygon"].values())]
    indices_by_id = {instance["id"]: index for index, instance in enumerate(instances)}
    boxes, class_names, part_of_pairs = [], [], []
    for index, instance in enumerate(instances):
        x_values, y_values = instance["polygon"]["x"], instance["polygon"]["y"]
        boxes.append((min(x_values), min(y_values), max(x_values), max(y_values)))
        class_names.append(_intern_class_name(instance["raw_name"]))
        part_of_pairs += [
            (index, indices_by_id[parent_id])
            for parent_id in instance["parts"]["ispartof"]
            if parent_id in indices_by_id
        ]
        # A hypernym is a comma-separated list of synonyms, with the most common one first.
        hypernym_pairs.update(
            (class_names[-1], _intern_class_name(synonyms.split(",")[0]))
            for synonyms in instance["hypernym"]
        )
    box_array = np.array(boxes, np.float32).reshape(-1, 4)
    return _RawScene(annotation["filename"], (width, height), box_array, class_names, part_of_pairs)


def _read_listed_counts(directory: Path) -> Counter[str] | None:
    """Returns None unless both files exist, because neither defines the counts on its own."""
    paths = names_path, counts_path = directory / "objectnames.txt", directory / "objectcounts.txt"
    if not all(path.is_file() for path in paths):
        return None
    names, counts = (read_text(path).rstrip().splitlines() for path in paths)
    if len(names) != len(counts):
        raise InputError(
            f"{names_path} has {len(names):,} lines, but {counts_path} has {len(counts):,}."
        )
    return parse_name_counts(zip(names, counts, strict=True), counts_path)


def _read_mask_scene(image_list_path: Path, image_name: str) -> _RawScene:
    """Reads the 2016 masks of one image. Instances are ordered by part level, objects first."""
    if Path(image_name).suffix.lower() not in images.IMAGE_SUFFIXES or "\0" in image_name:
        raise InputError(
            f"{image_list_path} contains {image_name[:80]!r}. Expected one image path per line."
        )
    stem = (image_list_path.parent / image_name).with_suffix("")
    for required_path in (Path(f"{stem}_atr.txt"), Path(f"{stem}_seg.png")):
        if not required_path.is_file():
            raise InputError(
                f"{image_list_path} lists {image_name}, but {required_path} is missing."
            )
    instance_names = _read_instance_names(Path(f"{stem}_atr.txt"))
    boxes: list[tuple[int, int, int, int]] = []
    class_names: list[str] = []
    part_of_pairs: list[tuple[int, int]] = []
    parent_mask: np.ndarray = np.empty((0, 0), np.uint8)
    parent_indices: dict[int, int] = {}
    for level in itertools.count():
        path = Path(f"{stem}_parts_{level}.png" if level else f"{stem}_seg.png")
        if level and not path.exists():
            break
        instance_mask = np.asarray(images.decode_image(path.read_bytes(), path).getchannel("B"))
        if level and instance_mask.shape != parent_mask.shape:
            raise InputError(f"{path} and {stem}_seg.png differ in size.")
        box_indices = {}
        for number, (mask_value, slices) in enumerate(_find_instance_slices(instance_mask), 1):
            box_indices[mask_value] = len(boxes)
            boxes.append((slices[1].start, slices[0].start, slices[1].stop, slices[0].stop))
            class_names.append(instance_names.get((level, number), ""))
            if level:
                # The files do not specify parents, so use the instance with the largest overlap.
                parent_values = parent_mask[slices][instance_mask[slices] == mask_value]
                if parent_values.any():
                    parent_value = int(np.bincount(parent_values)[1:].argmax()) + 1
                    part_of_pairs.append((box_indices[mask_value], parent_indices[parent_value]))
        parent_mask, parent_indices = instance_mask, box_indices
    height, width = parent_mask.shape
    box_array = np.array(boxes, np.float32).reshape(-1, 4)
    return _RawScene(image_name, (width, height), box_array, class_names, part_of_pairs)


def _find_instance_slices(mask: np.ndarray) -> list[tuple[int, tuple[slice, slice]]]:
    """Returns the sorted nonzero values of a `(height, width)` mask, with their bounding slices."""
    import scipy.ndimage  # Slow to import, and only the 2016 release needs it.

    slices_per_value = scipy.ndimage.find_objects(mask)
    return [(mask_value, slices) for mask_value, slices in enumerate(slices_per_value, 1) if slices]


def _read_instance_names(path: Path) -> dict[tuple[int, int], str]:
    """Returns class names, keyed by `(part level, instance number)`."""
    instance_names = {}
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if line.strip():
            try:
                number, level, _, _, name, *_ = line.split("#")
                instance_names[int(level), int(number)] = _intern_class_name(name)
            except ValueError as error:
                raise InputError(
                    f"{path}, at line {line_number}: expected "
                    "instance # level # occluded # synonyms # name."
                ) from error
    if not instance_names:
        raise InputError(f"{path} lists no instances.")
    return instance_names
