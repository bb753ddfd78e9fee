"""Reads released dataset directories: masks in `dataset.hdf5`, and pixels in `images.hdf5`."""

import hashlib
import io
import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from data.common.files import lock_directory, validate_writable
from data.common.parallel import track_progress
from data.errors import InputError
from data.hdf5 import open_hdf5_file
from data.scene import Scene
from data.store import CACHE_DIRECTORY, FILE_NAME, write_store
from data.vocabulary import Vocabulary
from referring_relationships.released.backbone import BGR_MEAN

_QUERY_FILE, _IMAGE_FILE = "dataset.hdf5", "images.hdf5"

type _ReleasedQuery = tuple[np.ndarray, np.ndarray, np.ndarray]
"""A `(3,)` triplet, and the `(size, size)` masks of its subject and its object."""


def is_released(directory: Path) -> bool:
    return (directory / _QUERY_FILE).is_file() and not (directory / FILE_NAME).exists()


def convert_to_split(
    directory: Path, vocabulary: Vocabulary, heatmap_size: int, cache_directory: Path | None = None
) -> Path:
    """Returns a prepared split with the same pixels and masks.

    It is stored under `cache_directory`, or under `directory` if that is None.
    """
    stats = [(directory / name).stat() for name in (_QUERY_FILE, _IMAGE_FILE)]
    versions = [(stat.st_size, stat.st_mtime_ns) for stat in stats]
    key: tuple[object, ...] = versions, vocabulary, heatmap_size
    if cache_directory:
        key += (directory.resolve(),)  # Other datasets may have the same sizes and timestamps.
    digest = hashlib.sha256(repr(key).encode()).hexdigest()[:12]
    split_path = (
        (cache_directory or directory / CACHE_DIRECTORY) / digest / directory.resolve().name
    )
    if not (split_path / FILE_NAME).exists():
        validate_writable(split_path, f"The converted copy of {directory} (see --cache-dir)")
        with lock_directory(split_path):
            write_store(split_path, vocabulary, _read_scenes(directory, vocabulary, heatmap_size))
    return split_path


def _read_scenes(
    directory: Path, vocabulary: Vocabulary, heatmap_size: int
) -> Iterator[tuple[Scene, bytes]]:
    """Yields each scene with its PNG-encoded image."""
    try:
        with (
            open_hdf5_file(directory / _QUERY_FILE) as query_file,
            open_hdf5_file(directory / _IMAGE_FILE) as image_file,
        ):
            categories, pixels = query_file["categories"][:].astype(int), image_file["images"]
            subject_masks = query_file["subject_locations"]
            object_masks = query_file["object_locations"]
            image_count = len(pixels)
            _validate_mask_size(directory, subject_masks.shape[1], heatmap_size)
            _validate_ids(directory, categories, vocabulary, image_count)
            rows_by_image = defaultdict(list)
            for row, index in enumerate(categories[:, 3].tolist()):
                rows_by_image[index].append(row)
            for index in track_progress(range(image_count), f"Reading {directory}", image_count):
                rgb = (pixels[index] + BGR_MEAN)[..., ::-1].round().clip(0, 255).astype(np.uint8)
                encoded = io.BytesIO()
                Image.fromarray(rgb).save(encoded, "PNG", compress_level=1)
                queries = [
                    (categories[row, :3], subject_masks[row], object_masks[row])
                    for row in rows_by_image[index]
                ]
                yield _reconstruct_scene(f"{index}.png", len(rgb), queries), encoded.getvalue()
    except (KeyError, OSError) as error:
        raise InputError(f"{directory} is not a valid released dataset: {error}") from error


def _validate_mask_size(directory: Path, mask_size: int, heatmap_size: int) -> None:
    if mask_size != heatmap_size:
        raise InputError(
            f"{directory} has masks of size {mask_size}, "
            f"but the model's heatmaps have size {heatmap_size}."
        )


def _validate_ids(
    directory: Path, categories: np.ndarray, vocabulary: Vocabulary, image_count: int
) -> None:
    """The columns of `categories` are subject class, predicate, object class and image index."""
    class_count, predicate_count = map(len, vocabulary)
    limits = class_count, predicate_count, class_count, image_count
    if ((categories < 0) | (categories >= limits)).any():
        raise InputError(
            f"{directory} has ids out of range for {class_count} classes, {predicate_count} "
            f"predicates and {image_count} images. See --num-objects and --num-predicates."
        )


def _reconstruct_scene(name: str, image_size: int, queries: list[_ReleasedQuery]) -> Scene:
    """Builds a scene for which `get_scene_queries` returns these triplets and masks."""
    boxes: list[np.ndarray] = []
    labels, relations = [], []
    for (subject_class, predicate, object_class), *masks in queries:
        if not np.any(masks):
            continue  # The released code leaves rows of zeros when it caps the relationship count.
        role_box_indices = []
        for label, mask in zip((subject_class, object_class), masks, strict=True):
            cell_boxes = _decompose_into_rectangles(mask) + np.array([0.25, 0.25, 0.75, 0.75])
            role_box_indices.append(range(len(boxes), len(boxes) + len(cell_boxes)))
            boxes += list(cell_boxes * image_size / len(mask))
            labels += [label] * len(cell_boxes)
        pairs = zip(*map(itertools.cycle, role_box_indices), strict=True)
        pair_count = max(map(len, role_box_indices))
        relations += [
            (subject_index, predicate, object_index)
            for subject_index, object_index in itertools.islice(pairs, pair_count)
        ]
    return Scene.from_lists(name, (image_size, image_size), boxes, labels, relations)


def _decompose_into_rectangles(mask: np.ndarray) -> np.ndarray:
    """Returns `(n, 4)` inclusive cell coordinates; for an empty mask, one cell outside the grid."""
    rectangles, top = [], 0
    for row, equal_rows in itertools.groupby((mask > 0).tolist()):
        bottom = top + len(list(equal_rows))
        edges = np.flatnonzero(np.diff([0, *row, 0])).reshape(-1, 2)
        rectangles += [(left, top, right - 1, bottom - 1) for left, right in edges]
        top = bottom
    return np.array(rectangles or [(len(mask),) * 4])
