"""Reads the 150-class Visual Genome of Xu et al. (2017): `VG-SGG.h5` and its two JSON files."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict

import h5py
import numpy as np

from data.common.files import read_json
from data.errors import InputError, prefix_errors
from data.formats import BACKGROUND, Annotations, find_sibling_file
from data.formats.image_data import ImageData, find_image_data, read_image_data
from data.hdf5 import open_hdf5_file
from data.scene import Scene
from data.vocabulary import LabelMap, Vocabulary, normalize_name

SPLITS = ("train", "val", "test")
VAL_SIZE = 5000
# Visual Genome's image_data.json lists these undecodable images, but its HDF5 file omits them.
_CORRUPT_IMAGE_IDS = {"1592", "1722", "4616", "4617"}
# boxes_1024 is scaled so that the larger dimension of each image has this size.
_SCALED_IMAGE_SIZE = 1024
# The code of a split in the HDF5 file is its index in SPLITS.
_TRAIN_CODE, _VAL_CODE = 0, 1
_COLUMN_COUNTS = {"labels": 1, "boxes_1024": 4, "predicates": 1, "relationships": 2}
_PER_IMAGE_KEYS = (
    "split",
    "img_to_first_box",
    "img_to_last_box",
    "img_to_first_rel",
    "img_to_last_rel",
)


class _DictsFile(TypedDict):
    label_to_idx: dict[str, int]
    predicate_to_idx: dict[str, int]


class _LabelTable:
    """Sorts names by their ids in `VG-SGG-dicts.json`, and maps those ids to 0-based label ids."""

    def __init__(self, file_ids: dict[str, int], label_type: str) -> None:
        names = sorted((name for name in file_ids if name != BACKGROUND), key=file_ids.__getitem__)
        self.names = LabelMap(map(normalize_name, names), label_type)
        self._label_ids = {file_ids[name]: label_id for label_id, name in enumerate(names)}
        if len(self._label_ids) < len(names):
            raise InputError(f"Two {label_type} names have the same id.")

    def get_label_ids(self, file_ids: np.ndarray) -> list[int]:
        try:
            return [self._label_ids[file_id] for file_id in file_ids.ravel().tolist()]
        except KeyError as error:
            raise InputError(f"No {self.names.label_type} has the id {error}.") from error


def read(
    path: Path,
    split: str = "train",
    val_size: int | None = None,
    dicts_path: Path | None = None,
    image_data_path: Path | None = None,
) -> Annotations:
    """Reads the images of `split` that have a relationship. Boxes are in original image pixels.

    The scenes are lazy: an image's rows are read from disk when the iterator reaches it.

    Args:
        val_size: the number of training images, from the start, that belong to `val`. It defaults
            to `VAL_SIZE`, or to 0 if the file has no more training images than that, or has
            validation images of its own.
    """
    with _open_hdf5_file(path) as file, np.errstate(invalid="raise"):
        image_table = np.column_stack([file[key][:] for key in _PER_IMAGE_KEYS]).astype(np.int32)
    dicts_path = dicts_path or find_sibling_file(path, "VG-SGG-dicts.json", "--dicts")
    dicts = read_json(dicts_path, _DictsFile, "VG-SGG's {label_to_idx, predicate_to_idx}")
    with prefix_errors(dicts_path):
        classes = _LabelTable(dicts["label_to_idx"], "class")
        predicates = _LabelTable(dicts["predicate_to_idx"], "predicate")

    split_codes, row_ranges = image_table[:, 0], image_table[:, 1:]
    annotated_mask = (row_ranges >= 0).all(axis=1)
    with prefix_errors(path):
        keep_mask = _select_split(split_codes, annotated_mask, split, val_size)

    metadata_path = find_image_data(path, image_data_path)
    omitted_ids = _find_omitted_ids(metadata_path, path, len(image_table))

    def iterate_scenes() -> Iterator[Scene]:
        with _open_hdf5_file(path) as file:
            datasets = {key: file[key] for key in _COLUMN_COUNTS}
            images = (
                image for image in read_image_data(metadata_path) if image.id not in omitted_ids
            )
            for index, image in itertools.compress(enumerate(images), keep_mask):
                with prefix_errors(f"{path}, at image {index}"):
                    scene = _read_scene(
                        image, row_ranges[index].tolist(), datasets, classes, predicates
                    )
                yield scene

    unannotated_count = int((~annotated_mask[split_codes == SPLITS.index(split)]).sum())
    dropped_counts = {"images skipped for want of a relationship": unannotated_count}
    vocabulary = Vocabulary(classes.names, predicates.names)
    return Annotations(vocabulary, iterate_scenes(), dropped_counts)


def _select_split(
    split_codes: np.ndarray, annotated_mask: np.ndarray, split: str, val_size: int | None
) -> np.ndarray:
    """Returns the `(num_images,)` mask of the annotated images in `split`."""
    train_indices = np.flatnonzero(annotated_mask & (split_codes == _TRAIN_CODE))
    if val_size is None:
        needs_holdout = len(train_indices) > VAL_SIZE and _VAL_CODE not in split_codes
        val_size = VAL_SIZE if needs_holdout else 0
    if split == "train" and 0 < len(train_indices) <= val_size:
        raise InputError(
            f"--val-size {val_size} must be less than the number of training images, "
            f"{len(train_indices):,}."
        )
    split_codes = split_codes.copy()
    split_codes[train_indices[:val_size]] = _VAL_CODE
    keep_mask = annotated_mask & (split_codes == SPLITS.index(split))
    if not keep_mask.any():
        hint = "Set --val-size to hold out training images" if split == "val" else "See --split"
        raise InputError(f"The split {split} has no image with a relationship. {hint}.")
    return keep_mask


def _find_omitted_ids(metadata_path: Path, path: Path, row_count: int) -> set[str]:
    """Returns the ids in `metadata_path` that have no row in the HDF5 file at `path`."""
    is_corrupt = [image.id in _CORRUPT_IMAGE_IDS for image in read_image_data(metadata_path)]
    if len(is_corrupt) == row_count:
        return set()
    if is_corrupt.count(False) == row_count:
        return _CORRUPT_IMAGE_IDS
    raise InputError(
        f"{path} has {row_count:,} images, but {metadata_path} has {len(is_corrupt):,}, "
        "so their rows cannot be aligned."
    )


@contextmanager
def _open_hdf5_file(path: Path) -> Iterator[h5py.File]:
    try:
        with open_hdf5_file(path) as file:
            for key in (*_PER_IMAGE_KEYS, *_COLUMN_COUNTS):
                if not isinstance(file.get(key), h5py.Dataset):
                    raise ValueError(f"it has no dataset {key}")
            yield file
    except InputError:
        raise
    except (
        OSError,
        ValueError,
        TypeError,
        KeyError,
        RuntimeError,
        MemoryError,
        FloatingPointError,
    ) as error:
        raise InputError(f"{path} cannot be read as VG-SGG.h5: {error}") from error


def _read_scene(
    image: ImageData,
    row_ranges: list[int],
    datasets: dict[str, h5py.Dataset],
    classes: _LabelTable,
    predicates: _LabelTable,
) -> Scene:
    """`row_ranges` contains the first and last row of the image's boxes and of its relations."""
    first_box, last_box, first_relation, last_relation = row_ranges

    def read_rows(key: str, first_row: int, last_row: int) -> np.ndarray:
        rows = datasets[key][first_row : last_row + 1]
        if not 0 < len(rows) == last_row + 1 - first_row:
            raise InputError(f"{key} does not have the rows {first_row} to {last_row}.")
        return rows.reshape(len(rows), _COLUMN_COUNTS[key])

    endpoints = read_rows("relationships", first_relation, last_relation).astype(np.int64)
    if endpoints.min() < first_box or endpoints.max() > last_box:
        raise InputError("A relationship references a box of another image.")
    relations = np.empty((len(endpoints), 3), np.int32)
    relations[:, ::2] = endpoints - first_box
    predicate_file_ids = read_rows("predicates", first_relation, last_relation)
    relations[:, 1] = predicates.get_label_ids(predicate_file_ids)
    labels = classes.get_label_ids(read_rows("labels", first_box, last_box))

    scaled_boxes = read_rows("boxes_1024", first_box, last_box)
    if not np.isfinite(scaled_boxes).all():
        raise InputError("boxes_1024 contains a value that is not finite.")
    centers, box_sizes = scaled_boxes[:, :2], scaled_boxes[:, 2:]
    top_left = centers - box_sizes / 2
    if np.issubdtype(scaled_boxes.dtype, np.integer):
        top_left = np.trunc(top_left)  # The released readers convert in place, which truncates.
    scale = max(image.size) / _SCALED_IMAGE_SIZE
    boxes = np.concatenate([top_left, top_left + box_sizes], axis=1) * scale
    return Scene.from_lists(image.name, image.size, boxes, labels, relations)
