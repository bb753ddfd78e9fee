"""Records the images that `predict` has finished, so that a killed job does only the remainder."""

import dataclasses
import hashlib
import threading
from pathlib import Path
from typing import NamedTuple

from visrel.inference.options import PredictOptions
from visrel.inference.result_files import append_to_log, read_log
from visrel.options import ADAPTER_PACKAGE_DIRECTORY
from visrel.results import JsonObject

_RUN_FILE_PATTERNS = "run.json", "*.npz", "*.safetensors"


class JournalEntry(NamedTuple):
    """The result for one image. `table` is its printed form, if the command prints tables."""

    record: JsonObject
    table: str


class Journal:
    """A hidden file that exists only while a job is unfinished.

    An entry's key covers the options, the model's and other input files, and the image's content,
    so a change of any of them makes the job predict the image again.

    Args:
        job_outputs: the outputs that distinguish this job from others that use `directory`.
        input_paths: the files and run directories that the job reads, other than its images.
    """

    def __init__(
        self, directory: Path, options: PredictOptions, job_outputs: object, input_paths: list[Path]
    ) -> None:
        job_id = _compute_digest([path.resolve() for path in options.images], job_outputs)
        self._path = directory / f".predict-{job_id[:16]}.partial"
        self._fingerprint = _compute_digest(
            type(options).__module__,
            dataclasses.astuple(options),
            [_describe_files(path) for path in (*input_paths, ADAPTER_PACKAGE_DIRECTORY)],
        )
        self._entries = dict(read_log(self._path, tuple[str, JournalEntry])[0])
        self._lock = threading.Lock()

    def compute_key(self, image_path: Path, encoded: bytes) -> str:
        return _compute_digest(self._fingerprint, image_path, hashlib.sha256(encoded).digest())

    def find_entry(self, key: str) -> JournalEntry | None:
        return self._entries.get(key)

    def add_entry(self, key: str, entry: JournalEntry) -> None:
        with self._lock:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            append_to_log(self._path, (key, entry))

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)


def _compute_digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()


def _describe_files(path: Path) -> list[tuple[object, ...]]:
    """Identifies the version of a file or a run, without reading gigabytes of weights."""
    paths = [file for pattern in _RUN_FILE_PATTERNS for file in path.rglob(pattern)]
    statuses = {file: file.stat() for file in sorted([path, *paths]) if file.is_file()}
    # Unlike the modification time, the status change time cannot be preserved by a copy.
    return [
        (file.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for file, status in statuses.items()
    ]
