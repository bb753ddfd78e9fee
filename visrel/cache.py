"""Caches the per-image outputs of frozen layers on disk, so that they are computed only once."""

import hashlib
import io
import shutil
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from data.common.files import hold_lock, write_file_atomically
from data.common.parallel import track_progress
from data.errors import InputError
from data.sequence import Arrays
from data.store import CACHE_DIRECTORY, Store, append_rows

_VERSION = 2  # Increment this with any change to how features are computed or stored.
_CHUNK_BYTES = 1 << 16
_IMAGES_BEFORE_SIZE_ESTIMATE = 32
_READ_ERRORS = OSError, KeyError, ValueError, RuntimeError, TypeError, AttributeError
"""The exception types that h5py raises for a corrupt file."""


def _compute_checksum(array: np.ndarray) -> int:
    # The initial value is not 0, so that a zeroed checksum does not match an empty array.
    return zlib.crc32(array.ravel().view(np.uint8).data, 1)


class _Column(NamedTuple):
    """One array of each image. `pending_checksums` has the unverified checksums, by index."""

    values: h5py.Dataset
    shapes: np.ndarray
    offsets: np.ndarray
    pending_checksums: dict[int, int]

    @classmethod
    def from_group(cls, group: h5py.Group, image_count: int) -> _Column:
        shapes = group["shapes"][:]
        offsets = np.cumsum([0, *shapes.prod(axis=1)])
        if len(shapes) != image_count or offsets[-1] != len(group["values"]):
            raise ValueError("the shapes do not describe the values")
        # Version 0.1.0 stored no checksums.
        checksums = group["checksums"][:].tolist() if "checksums" in group else []
        return cls(group["values"], shapes, offsets, dict(enumerate(checksums)))

    def read_array(self, index: int) -> np.ndarray:
        array = self.values[self.offsets[index] : self.offsets[index + 1]]
        expected = self.pending_checksums.get(index)
        if expected is not None and expected != _compute_checksum(array):
            raise ValueError("the values do not match their checksum")
        self.pending_checksums.pop(index, None)
        return array.reshape(self.shapes[index])


class CachedFeatures:
    """An HDF5 file that contains each image's arrays, flattened and concatenated, with shapes.

    It calls `write_file` if the file is missing, and again if it turns out to be corrupt.
    """

    def __init__(self, path: Path, image_count: int, write_file: Callable[[], None]) -> None:
        self._path = path
        self._image_count = image_count
        self._write_file = write_file
        self._rebuild_lock = threading.Lock()
        self._columns: dict[str, _Column] = {}
        try:
            self._open_columns()
        except _READ_ERRORS:
            self._rebuild_file()

    def read_arrays(self, index: int, required_keys: Container[str] | None = None) -> Arrays:
        def read_columns() -> Arrays:
            return {
                key: column.read_array(index)
                for key, column in self._columns.items()
                if required_keys is None or key in required_keys
            }

        columns = self._columns
        try:
            return read_columns()
        except _READ_ERRORS:
            with self._rebuild_lock:
                if self._columns is columns:  # Otherwise, another thread has rebuilt the file.
                    self._rebuild_file()
            return read_columns()

    def _open_columns(self) -> None:
        self._opened_version = self._get_file_version()
        file = h5py.File(self._path, "r", locking=False, rdcc_nbytes=0)
        self._columns = {key: _Column.from_group(file[key], self._image_count) for key in file}
        if not self._columns:
            raise ValueError("the file has no arrays")

    def _rebuild_file(self) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # Concurrent runs on one dataset block here, so only one computes the features.
            with hold_lock(self._path.with_suffix(".lock")):
                if (version := self._get_file_version()) in (None, self._opened_version):
                    if version:
                        print(f"Rebuilding the corrupt cache {self._path}.", flush=True)
                    self._write_file()
        except OSError as error:
            raise InputError(
                f"Features cannot be cached in {self._path.parent} ({error.strerror or error}). "
                "Add --no-cache, or choose another --cache-dir."
            ) from error
        self._open_columns()

    def _get_file_version(self) -> tuple[int, int] | None:
        if not self._path.exists():
            return None
        stat = self._path.stat()
        return stat.st_ino, stat.st_mtime_ns


@dataclass(frozen=True)
class FeatureCache:
    """Stores its files in `directory`, or in each split's own directory if that is None."""

    directory: Path | None = None

    def get_or_compute_features(
        self,
        store: Store,
        cache_key: object,
        compute_features: Callable[[], Iterable[Arrays]],
        depends_on_labels: bool = True,
    ) -> CachedFeatures:
        """Opens the features of `store`, calling `compute_features` first if they are not cached.

        Args:
            cache_key: everything except the data that the features depend on. Its `repr` is
                hashed into the file name.
        """
        fingerprint = store.fingerprint if depends_on_labels else store.image_fingerprint
        digest = hashlib.sha256(repr((_VERSION, fingerprint, cache_key)).encode()).hexdigest()
        path = (self.directory or store.directory / CACHE_DIRECTORY) / f"{digest[:24]}.h5"

        def write_file() -> None:
            label = f"Caching {store.split} features"
            _write_features(path, track_progress(compute_features(), label, len(store)), len(store))

        return CachedFeatures(path, len(store), write_file)


class _DeferredErrorFile(io.FileIO):
    """Hides write errors from HDF5, which crashes when it closes a file after a failed write."""

    _error: OSError | None = None

    def write(self, content: Any) -> int:
        remaining = memoryview(content)
        try:
            while remaining and not self._error:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self._error = error
        return len(content)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._error = error
            return size or 0

    def raise_deferred_error(self) -> None:
        if self._error:
            raise self._error


def _write_features(path: Path, features: Iterable[Arrays], image_count: int) -> None:
    with (
        write_file_atomically(path) as temporary_path,
        _DeferredErrorFile(temporary_path, "w+") as stream,
        h5py.File(stream, "w") as file,
    ):
        index_columns: dict[str, list[object]] = defaultdict(list)
        written_bytes = 0
        for written_count, arrays in enumerate(features, start=1):
            for key, array in arrays.items():
                if key not in file:
                    chunk_shape = (_CHUNK_BYTES // array.itemsize,)
                    file.create_dataset(
                        f"{key}/values", (0,), array.dtype, maxshape=(None,), chunks=chunk_shape
                    )
                append_rows(file[key]["values"], array.ravel())
                stream.raise_deferred_error()
                index_columns[f"{key}/shapes"].append(array.shape)
                index_columns[f"{key}/checksums"].append(_compute_checksum(array))
                written_bytes += array.nbytes
            if written_count == _IMAGES_BEFORE_SIZE_ESTIMATE:
                remaining_bytes = written_bytes / written_count * (image_count - written_count)
                _require_disk_space(path.parent, remaining_bytes)
        file.update(index_columns)
        file.close()
        stream.raise_deferred_error()


def _require_disk_space(directory: Path, required_bytes: float) -> None:
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise OSError(
            f"about {required_bytes / 1e9:.1f} GB is required; {free_bytes / 1e9:.1f} GB is free"
        )
