"""Writes the per-image files of `predict`, and never replaces the result of another image."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from data.common import files
from data.errors import InputError
from visrel.inference.scene_graphs import SceneGraph
from visrel.results import JsonObject, Prediction

# This suffix lets results share a directory with the images without replacing any of them.
RESULT_SUFFIX = ".prediction"
_SOURCES_FILE_NAME = ".prediction-sources"
_LOCK_FILE_NAME = ".prediction.lock"


class _Record(TypedDict):
    image: str
    width: int
    height: int


class ResultDirectory:
    """An `--output-dir`, which several jobs may write to at the same time.

    A record names its image as the job did. A relative path does not identify the image for a job
    in another working directory, so such an image is also listed in `_SOURCES_FILE_NAME`.

    Args:
        result_names: the base name of the result files of each image path.
    """

    def __init__(
        self,
        path: Path,
        result_names: Mapping[Path, str],
        has_visualizations: bool,
        has_diagrams: bool,
    ) -> None:
        self.path = path
        self._result_names = result_names
        self._has_visualizations = has_visualizations
        self._has_diagrams = has_visualizations and has_diagrams
        self._sources: dict[str, str] = {}
        self._sources_offset = 0

    def validate(self, input_paths: Iterable[Path]) -> None:
        """Raises `InputError` if a result would replace an input or another image's result."""
        files.validate_writable(self.path, f"--output-dir {self.path}")
        resolved_inputs = {path.resolve() for path in (*input_paths, *self._result_names)}
        for image_path in self._result_names:
            for path in self._list_paths(image_path):
                if path.exists() and path.resolve() in resolved_inputs:
                    raise InputError(
                        f"{path} is an input of this command, and a result would replace it. "
                        "Choose another --output-dir."
                    )
            self._validate_source(image_path)

    def has_result(self, image_path: Path, record: JsonObject) -> bool:
        """Returns whether all files of the image exist, and its JSON file contains `record`."""
        paths = self._list_paths(image_path)
        with suppress(InputError):
            return all(map(Path.is_file, paths)) and files.read_json(paths[0], object, "") == record
        return False

    def write_record(self, image_path: Path, record: JsonObject) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        lock_path = self.path / _LOCK_FILE_NAME
        with files.hold_lock(lock_path):
            try:
                # A concurrent job may have written this result since `validate`.
                self._validate_source(image_path)
                if not image_path.is_absolute():
                    self._add_source(image_path)
                files.write_json(self._list_paths(image_path)[0], record)
            finally:
                # A waiting job detects that its lock file was unlinked, and creates a new one.
                with suppress(OSError):
                    lock_path.unlink()

    def write_visualizations(self, image_path: Path, prediction: Prediction) -> None:
        paths = self._list_paths(image_path)
        if self._has_visualizations:
            with files.write_file_atomically(paths[1]) as path:
                # Chroma subsampling would blur thin boxes and labels.
                prediction.to_image().save(path, "JPEG", quality=90, subsampling=0)
        if self._has_diagrams and isinstance(prediction, SceneGraph):
            with files.write_file_atomically(paths[2]) as path:
                prediction.to_diagram().save(path, "PNG")

    def _list_paths(self, image_path: Path) -> list[Path]:
        """Returns the path of the record, and of the visualization and the diagram if enabled."""
        suffixes = f"{RESULT_SUFFIX}.json", f"{RESULT_SUFFIX}.jpg", f".diagram{RESULT_SUFFIX}.png"
        count = 1 + self._has_visualizations + self._has_diagrams
        return [
            self.path / (self._result_names[image_path] + suffix) for suffix in suffixes[:count]
        ]

    def _validate_source(self, image_path: Path) -> None:
        path = self._list_paths(image_path)[0]
        if not path.is_file():
            return
        advice = "Choose another --output-dir, or delete the file."
        try:
            source = Path(files.read_json(path, _Record, "a result")["image"])
        except InputError as error:
            raise InputError(f"{path} exists, and is not a result of predict. {advice}") from error
        self._read_new_sources()
        listed_source = self._sources.get(self._result_names[image_path])
        if listed_source and not source.is_absolute():
            source = self.path / listed_source
        if source.resolve() != image_path.resolve():
            raise InputError(
                f"{path} is the result for {source.resolve()}, and the result for {image_path} "
                f"would replace it. {advice}"
            )

    def _read_new_sources(self) -> None:
        path = self.path / _SOURCES_FILE_NAME
        entries, self._sources_offset = read_log(path, tuple[str, str], self._sources_offset)
        self._sources.update(entries)

    def _add_source(self, image_path: Path) -> None:
        # A relative path stays valid if the images and the results move together.
        source = os.path.relpath(image_path.resolve(), self.path.resolve())
        name = self._result_names[image_path]
        self._read_new_sources()
        if self._sources.get(name) != source:
            append_to_log(self.path / _SOURCES_FILE_NAME, (name, source))


def append_to_log(path: Path, entry: object) -> None:
    """Appends a line of JSON. It starts with a line break, which ends any truncated line."""
    with files.add_path_to_disk_errors(path), path.open("ab") as file:
        file.write(f"\n{json.dumps(entry)}\n".encode())


def read_log[T](path: Path, schema: type[T], offset: int = 0) -> tuple[list[T], int]:
    """Returns the complete entries after the byte `offset`, and the offset of the next entry."""
    entries = []
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset)
        for line in file:
            offset += len(line) if line.endswith(b"\n") else 0
            with suppress(ValueError):  # A blank line, or one that a killed job truncated.
                entries.append(files.validate_content(json.loads(line), schema, path, ""))
    return entries, offset
