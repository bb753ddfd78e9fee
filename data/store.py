"""The HDF5 file that contains one split: scenes, vocabulary and encoded images."""

import copy
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

from data import images
from data.common.files import write_file_atomically
from data.errors import InputError, format_truncated_list
from data.hdf5 import open_hdf5_file
from data.scene import Scene
from data.source_ids import SourceIds
from data.vocabulary import LabelMap, Vocabulary

FORMAT_VERSION = 1
FILE_NAME = "scenes.h5"
CACHE_DIRECTORY = "cache"
_OFFSET_KEYS = ("box_offsets", "relation_offsets", "image_offsets")
_CHUNK_LENGTH = 1024


def write_store(
    directory: Path,
    vocabulary: Vocabulary,
    entries: Iterable[tuple[Scene, bytes]],
    hypernyms: Sequence[tuple[str, str]] = (),
) -> None:
    """Atomically writes scenes and their encoded images, which are empty if there are no pixels."""
    with write_file_atomically(directory / FILE_NAME) as temporary_path:
        write_store_file(temporary_path, vocabulary, entries, hypernyms)


def write_store_file(
    path: Path,
    vocabulary: Vocabulary,
    entries: Iterable[tuple[Scene, bytes]],
    hypernyms: Sequence[tuple[str, str]] = (),
    source_ids: SourceIds | None = None,
) -> None:
    """Writes the HDF5 file directly to `path`, for callers that manage the atomic rename."""
    json_fields = {"vocabulary": json.dumps(vocabulary._asdict()), "kinds": json.dumps(hypernyms)}
    digest = hashlib.sha256("".join(json_fields.values()).encode())
    # Rows are only ever appended, so a chunk cache would only add a copy.
    with h5py.File(path, "w", rdcc_nbytes=0) as file:
        image_dataset = file.create_dataset(
            "images", (0,), np.uint8, maxshape=(None,), chunks=(1 << 16,)
        )

        def write_image(scene: Scene, encoded: bytes) -> tuple[Scene, int]:
            if encoded:
                append_rows(image_dataset, np.frombuffer(encoded, np.uint8))
                digest.update(encoded)
            return scene, len(encoded)

        offsets = np.zeros((1, len(_OFFSET_KEYS)), np.int64)
        _append_columns(file, dict(zip(_OFFSET_KEYS, offsets.T, strict=True)))
        written_entries = itertools.starmap(write_image, entries)
        for chunk in itertools.batched(written_entries, _CHUNK_LENGTH, strict=False):
            scenes = [scene for scene, _ in chunk]
            lengths = [(len(scene.boxes), len(scene.relations), size) for scene, size in chunk]
            offsets = offsets[-1] + np.cumsum(lengths, axis=0)
            columns = {
                "sizes": np.array([(scene.width, scene.height) for scene in scenes], np.int32),
                "upright": np.array([scene.upright for scene in scenes]),
                "boxes": np.concatenate([scene.boxes for scene in scenes]),
                "labels": np.concatenate([scene.labels for scene in scenes]),
                "relations": np.concatenate([scene.relations for scene in scenes]),
                **dict(zip(_OFFSET_KEYS, offsets.T, strict=True)),
            }
            for column in columns.values():
                digest.update(column.tobytes())
            names = np.array([scene.name for scene in scenes], h5py.string_dtype())
            _append_columns(file, columns | {"names": names})
        if "names" not in file:
            raise InputError(f"No images remain to write to {path.parent}.")
        file.update(json_fields)
        # The ids do not affect training, so they are not part of the fingerprint.
        if source_ids:
            file["source_ids"] = json.dumps(source_ids._asdict())
        file.attrs.update(format_version=FORMAT_VERSION, fingerprint=digest.hexdigest())


def _append_columns(file: h5py.File, columns: dict[str, np.ndarray]) -> None:
    for key, rows in columns.items():
        if key not in file:
            row_shape = rows.shape[1:]
            chunks = (_CHUNK_LENGTH, *row_shape)
            file.create_dataset(
                key, (0, *row_shape), rows.dtype, maxshape=(None, *row_shape), chunks=chunks
            )
        append_rows(file[key], rows)


def append_rows(dataset: h5py.Dataset, rows: np.ndarray) -> None:
    start = len(dataset)
    dataset.resize(start + len(rows), axis=0)
    dataset[start:] = rows


class Store:
    """A prepared split, read as a sequence of `Scene`. Images are read from disk on demand.

    Attributes:
        split: the split's name, for reports.
        fingerprint: changes whenever the scenes, their label ids or their pixels change.
        kinds: `(class name, hypernym)` pairs, if the annotations contain them.
        image_fingerprint: like `fingerprint`, but equal in views that differ only in label ids.
        parent_split: the store that this one is a subset of, or this store itself.
    """

    def __init__(self, folder: Path | str, *, file_name: str = FILE_NAME) -> None:
        self.directory = Path(folder)
        path = self.directory / file_name
        if not path.is_file():
            splits = sorted(
                split_file.parent for split_file in self.directory.glob(f"*/{FILE_NAME}")
            )
            hint = (
                f"Specify one of {format_truncated_list(splits)}"
                if splits
                else "Run data.prepare first"
            )
            raise InputError(f"{self.directory} is not a prepared split. {hint}.")
        try:
            self._load_annotations(open_hdf5_file(path))
        except (OSError, KeyError, json.JSONDecodeError, UnicodeDecodeError) as error:
            raise InputError(f"{path} is corrupt; prepare it again. ({error})") from error
        self.split = self.directory.resolve().name
        self.parent_split = self
        self.image_fingerprint = self.fingerprint
        self._rows = range(len(self._names))

    def _load_annotations(self, file: h5py.File) -> None:
        if file.attrs["format_version"] > FORMAT_VERSION:
            raise InputError(f"{self.directory} was written by a newer visrel. Upgrade to read it.")
        self.fingerprint: str = file.attrs["fingerprint"]
        self.vocabulary = Vocabulary.from_names(**json.loads(file["vocabulary"][()]))
        hypernyms = json.loads(file["kinds"][()]) if "kinds" in file else []
        self.kinds: list[tuple[str, str]] = [(name, hypernym) for name, hypernym in hypernyms]
        self._names = file["names"].asstr()[:]
        self._sizes = file["sizes"][:]
        self._upright = file.get("upright", np.zeros(len(self._names), bool))[:]
        self._boxes = file["boxes"][:]
        self._labels = file["labels"][:]
        self._relations = file["relations"][:]
        self._box_offsets = file["box_offsets"][:]
        self._relation_offsets = file["relation_offsets"][:]
        self._image_offsets = file["image_offsets"][:]
        self._images = file["images"]

    def close(self) -> None:
        """Releases the file. Scenes remain readable, but images do not."""
        self._images.file.close()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Scene:
        row = self._rows[index]
        boxes = slice(*self._box_offsets[row : row + 2])
        relations = slice(*self._relation_offsets[row : row + 2])
        width, height = self._sizes[row].tolist()
        return Scene(
            self._names[row],
            width,
            height,
            self._boxes[boxes],
            self._labels[boxes],
            self._relations[relations],
            bool(self._upright[row]),
        )

    def __iter__(self) -> Iterator[Scene]:
        return (self[index] for index in range(len(self)))

    @property
    def has_images(self) -> bool:
        return bool(self._image_offsets[-1])

    def require_images(self) -> None:
        if not self.has_images:
            raise InputError(
                f"This model requires images, but {self.directory} contains none. "
                "Prepare it with --img-dir."
            )

    def read_source_ids(self) -> SourceIds | None:
        """Returns the ids of the annotation file, or None if the store does not contain them."""
        dataset = self._images.file.get("source_ids")
        return None if dataset is None else SourceIds(**json.loads(dataset[()]))

    def read_encoded_image(self, index: int) -> bytes:
        self.require_images()
        row = self._rows[index]
        return self._images[slice(*self._image_offsets[row : row + 2])].tobytes()

    def read_image(self, index: int) -> Image.Image:
        """Returns the RGB image, in the coordinate frame of the scene's boxes."""
        row = self._rows[index]
        return images.decode_image(
            self.read_encoded_image(index), self._names[row], self._upright[row]
        )

    def read_image_or_blank(self, index: int) -> Image.Image:
        """Returns the image, or a blank image of the scene's size if the split has no pixels."""
        if self.has_images:
            return self.read_image(index)
        return Image.new("RGB", (self[index].width or 1, self[index].height or 1), "gainsboro")

    def get_subset(self, start: int, stop: int, split: str | None = None) -> Store:
        """Returns a view of the scenes from index `start` up to, but not including, `stop`."""
        view = copy.copy(self)
        view._rows = self._rows[start:stop]
        view.split = split or self.split
        view.fingerprint = f"{self.fingerprint}[{start}:{stop}]"
        view.image_fingerprint = f"{self.image_fingerprint}[{start}:{stop}]"
        return view

    def remap_labels(self, vocabulary: Vocabulary) -> Store:
        """Returns a view whose label ids follow `vocabulary`, matched by name."""
        if vocabulary == self.vocabulary:
            return self
        view = copy.copy(self)
        view.vocabulary, view.parent_split = vocabulary, view
        view._labels = self._remap_ids(self._labels, self.vocabulary.objects, vocabulary.objects)
        view._relations = self._relations.copy()
        view._relations[:, 1] = self._remap_ids(
            self._relations[:, 1], self.vocabulary.predicates, vocabulary.predicates
        )
        view.fingerprint = f"{self.fingerprint}{json.dumps(vocabulary)}"
        return view

    def select_predicates(self, predicates: LabelMap) -> Store:
        """Returns a view without the predicates, and their relations, that `predicates` lacks."""
        is_known = predicates.find_ids(self.vocabulary.predicates) >= 0
        keep_mask = is_known[self._relations[:, 1]]
        names = itertools.compress(self.vocabulary.predicates, is_known)
        view = copy.copy(self)
        view.vocabulary = Vocabulary.from_names(self.vocabulary.objects, names)
        view._relations = self._relations[keep_mask]
        view._relations[:, 1] = (np.cumsum(is_known) - 1)[view._relations[:, 1]]
        view._relation_offsets = np.append(0, np.cumsum(keep_mask))[self._relation_offsets]
        view.fingerprint = f"{self.fingerprint}{json.dumps(view.vocabulary)}"
        return view

    def _remap_ids(self, ids: np.ndarray, source: LabelMap, target: LabelMap) -> np.ndarray:
        used_ids, inverse_indices = np.unique(ids, return_inverse=True)
        unknown_names = [
            repr(source[index]) for index in used_ids if target.find_id(source[index]) is None
        ]
        if unknown_names:
            raise InputError(
                f"{self.directory} uses {source.label_type} names that the model's "
                f"vocabulary lacks: {format_truncated_list(unknown_names)}. To drop and count "
                "them, prepare this split in the training split's --save-dir with "
                "--drop-unknown-labels."
            )
        return target.get_ids(source[index] for index in used_ids)[inverse_indices]
