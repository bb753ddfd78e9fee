"""The persistent search index: an SQLite database with a fixed-size entry for each image.

Entries are keyed by the hash of an image's bytes, so a moved or copied file is not encoded again.
Each change is one short transaction. A killed process therefore loses only the images in progress,
and several processes may use one index.
"""

import hashlib
import os
import sqlite3
import stat
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from data.common.files import IMAGE_CREATOR, get_user_cache_directory, read_bytes
from data.common.parallel import map_with_prefetch, track_progress
from data.errors import InputError
from data.images import decode_image

_LOCK_TIMEOUT_SECONDS = 600
_SCHEMA = """
PRAGMA auto_vacuum = FULL;
CREATE TABLE IF NOT EXISTS files (path BLOB PRIMARY KEY, signature TEXT, digest BLOB);
CREATE TABLE IF NOT EXISTS entries (digest BLOB PRIMARY KEY, checksum INTEGER, content BLOB);
"""


@dataclass
class IndexUpdate:
    """What an update did. `errors` has a message for each unreadable image."""

    image_count: int = 0
    encoded_count: int = 0
    removed_count: int = 0
    errors: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return (
            f"Searching {self.image_count:,} image(s): {self.encoded_count:,} newly indexed, "
            f"{self.removed_count:,} removed, {len(self.errors):,} skipped as unreadable."
        )


class IndexedImages(NamedTuple):
    """`entries` is a structured array with one element for each of `paths`."""

    paths: list[Path]
    entries: np.ndarray


class _ImageFile(NamedTuple):
    signature: str
    digest: bytes
    encoded: bytes


def _get_signature(path: Path) -> str:
    """Returns a value that changes whenever the file's content does."""
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is not a regular file.")
    # Tools such as `cp -p` and `exiftool -P` preserve the modification time, but not `st_ctime`.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _read_file(path: Path) -> _ImageFile | InputError:
    try:
        signature, encoded = _get_signature(path), read_bytes(path)
    except InputError as error:
        return error
    return _ImageFile(signature, hashlib.sha256(encoded).digest(), encoded)


def _encode_path(path: Path) -> bytes:
    return os.fsencode(os.path.abspath(path))  # noqa: PTH100  `resolve` would follow file links.


class ImageIndex:
    """The entries that `compute_entry` returns for image files.

    Args:
        directory: where the database is stored. None selects the user's cache directory.
        key: identifies everything besides the image that determines an entry.
        entry_dtype: the structured dtype of an entry.
    """

    def __init__(
        self,
        directory: Path | None,
        key: str,
        entry_dtype: np.dtype,
        compute_entry: Callable[[Image.Image], np.ndarray],
    ) -> None:
        directory = directory or get_user_cache_directory() / "search"
        self.path = directory.absolute() / f"{key}.sqlite3"
        self._entry_dtype = entry_dtype
        self._compute_entry = compute_entry

    def update(
        self, paths: Sequence[Path], directories: Sequence[Path] = ()
    ) -> tuple[IndexedImages, IndexUpdate]:
        """Returns the entries of the readable images in `paths`, computing the missing ones.

        It also deletes the entries of files that no longer exist under `directories`. Other
        missing files keep theirs, because they may be on an unmounted drive.
        """
        paths = list({_encode_path(path): path for path in paths}.values())
        entries = np.empty(len(paths), self._entry_dtype)
        rows = entries.view(np.uint8).reshape(len(paths), self._entry_dtype.itemsize)
        is_valid = np.zeros(len(paths), bool)
        update = IndexUpdate()
        with self._connect() as connection:
            for index, path in enumerate(paths):
                if content := self._find_unchanged(connection, path):
                    rows[index], is_valid[index] = np.frombuffer(content, np.uint8), True
            pending = np.flatnonzero(~is_valid).tolist()
            files = map_with_prefetch(_read_file, [paths[index] for index in pending])
            progress = track_progress(files, "Indexing", len(pending))
            for index, file in zip(pending, progress, strict=True):
                if content := self._add_file(connection, paths[index], file, update):
                    rows[index], is_valid[index] = np.frombuffer(content, np.uint8), True
            update.removed_count = self._remove_missing(connection, directories)
        # Compacting in place avoids a second copy of all entries.
        valid_indices = np.flatnonzero(is_valid).tolist()
        for target, source in enumerate(valid_indices):
            if target != source:
                rows[target] = rows[source]
        update.image_count = len(valid_indices)
        valid_paths = [paths[index] for index in valid_indices]
        return IndexedImages(valid_paths, entries[: update.image_count]), update

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        try:
            # The index reveals the paths and the content of the user's images.
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"The index cannot be stored in {self.path.parent} ({error.strerror}). Choose "
                "another --index-dir."
            ) from error
        try:
            with closing(sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT_SECONDS)) as connection:
                connection.executescript(_SCHEMA)
                yield connection
        except sqlite3.OperationalError as error:
            raise InputError(
                f"The index {self.path} cannot be updated ({error}). Choose another --index-dir."
            ) from error
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"The index {self.path} is corrupt ({error}). Delete it to index the images again."
            ) from error

    def _find_unchanged(self, connection: sqlite3.Connection, path: Path) -> bytes | None:
        try:
            signature = _get_signature(path)
        except InputError:
            return None  # `_read_file` reports the error.
        statement = "SELECT digest FROM files WHERE path = ? AND signature = ?"
        rows = connection.execute(statement, (_encode_path(path), signature)).fetchall()
        return self._find_entry(connection, rows[0][0]) if rows else None

    def _find_entry(self, connection: sqlite3.Connection, digest: bytes) -> bytes | None:
        statement = "SELECT checksum, content FROM entries WHERE digest = ?"
        rows = connection.execute(statement, (digest,)).fetchall()
        return next((entry for checksum, entry in rows if checksum == zlib.crc32(entry)), None)

    def _add_file(
        self,
        connection: sqlite3.Connection,
        path: Path,
        file: _ImageFile | InputError,
        update: IndexUpdate,
    ) -> bytes | None:
        """Returns the file's entry, or None if it is unreadable or is one of visrel's outputs."""
        if isinstance(file, InputError):
            update.errors.append(str(file))
            return None
        if IMAGE_CREATOR.encode() in file.encoded[:256]:
            return None
        content = self._find_entry(connection, file.digest)
        if content is None:
            try:
                image = decode_image(file.encoded, path, upright=True)
            except InputError as error:
                update.errors.append(str(error))
                return None
            content = self._compute_entry(image).tobytes()
            update.encoded_count += 1
            entry_row = file.digest, zlib.crc32(content), content
            connection.execute("REPLACE INTO entries VALUES (?, ?, ?)", entry_row)
        file_row = _encode_path(path), file.signature, file.digest
        connection.execute("REPLACE INTO files VALUES (?, ?, ?)", file_row)
        connection.commit()
        return content

    def _remove_missing(self, connection: sqlite3.Connection, directories: Sequence[Path]) -> int:
        """Deletes the missing files and all unused entries. Returns the number of those files."""
        separator = os.fsencode(os.sep)
        prefixes = tuple(_encode_path(path).rstrip(separator) + separator for path in directories)
        missing_rows = [
            (path,)
            for (path,) in connection.execute("SELECT path FROM files").fetchall()
            if path.startswith(prefixes) and not os.path.lexists(path)
        ]
        connection.executemany("DELETE FROM files WHERE path = ?", missing_rows)
        # The subquery reads only the primary key's index, and not the entries.
        connection.execute(
            "DELETE FROM entries WHERE digest IN "
            "(SELECT digest FROM entries EXCEPT SELECT digest FROM files)"
        )
        connection.commit()
        return len(missing_rows)
