"""Validated reading of JSON and text files, atomic writes, and directory locks."""

import codecs
import errno
import functools
import json
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from io import BufferedReader, TextIOWrapper
from pathlib import Path
from typing import Any

import filelock
import ijson
import platformdirs
import pydantic

from data.common.json_depth import DepthLimitedReader, JsonDepthError, validate_json_depth
from data.errors import InputError

_DISK_FULL_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
# 524 is the Linux kernel's ENOTSUPP, which some cluster file systems return.
_FLOCK_UNSUPPORTED_ERRNOS = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524
_LEASE_SECONDS = 20.0


@contextmanager
def open_input_file(path: Path) -> Iterator[BufferedReader]:
    """Opens `path` for binary reading, or raises `InputError` with the cause."""
    with ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("rb"))
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from error
        yield file


IMAGE_CREATOR = "Created by visrel"


def read_bytes(path: Path) -> bytes:
    with open_input_file(path) as file:
        return file.read()


def read_text(path: Path) -> str:
    with _open_text_file(path) as file:
        return file.read()


@contextmanager
def _open_text_file(path: Path) -> Iterator[TextIOWrapper]:
    try:
        with open_input_file(path) as file, TextIOWrapper(file, "utf-8-sig") as text_file:
            yield text_file
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_json[T](path: Path, schema: type[T], expected: str) -> T:
    """Reads a JSON file and validates it against `schema`, which `expected` describes."""
    return validate_content(parse_json(read_bytes(path), path), schema, path, expected)


def parse_json(text: str | bytes, source: Path | str, ignored_key: str | None = None) -> Any:
    """Parses `text`. To save memory, drops `ignored_key` from each object as it is parsed."""

    def build_filtered_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
        return _build_object([pair for pair in pairs if pair[0] != ignored_key])

    hook = build_filtered_object if ignored_key else _build_object
    try:
        if isinstance(text, bytes):
            text = text.decode(json.detect_encoding(text), "surrogatepass")
        validate_json_depth(text)
        return json.loads(text, object_pairs_hook=hook)
    except ValueError as error:
        raise InputError(f"{source} cannot be read as JSON: {error}") from error


def stream_json[T](path: Path, schema: type[T], expected: str, key: str = "") -> Iterator[T]:
    """Yields the records of a JSON list, or of the list under `key`, parsing incrementally."""
    record_count = 0
    with open_input_file(path) as file:
        if file.peek().startswith(codecs.BOM_UTF8):
            file.read(len(codecs.BOM_UTF8))
        prefix = f"{key}.item" if key else "item"
        try:
            for record in ijson.items(DepthLimitedReader(file), prefix, use_float=True):
                yield validate_content(record, schema, f"{path}, record {record_count}", expected)
                record_count += 1
        except (ijson.JSONError, UnicodeDecodeError, JsonDepthError) as error:
            reason = str(error).partition("\n")[0][:100]
            raise InputError(
                f"{path} cannot be read as UTF-8 JSON after {record_count:,} records: {reason}"
            ) from error
    if not record_count:
        raise InputError(f"{path} has no records. Expected {expected}.")


def stream_json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields the location and the content of each line that is not blank."""
    with _open_text_file(path) as lines:
        for line_number, line in enumerate(lines, start=1):
            if line.strip():
                location = f"{path}, line {line_number}"
                yield location, parse_json(line, location)


def validate_content[T](content: object, schema: type[T], source: Path | str, expected: str) -> T:
    """Converts `content` to `schema`, or raises `InputError` naming the first invalid key."""
    try:
        return get_type_adapter(schema).validate_python(content)
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        location = " > ".join(map(str, first_error["loc"])) or "the top level"
        raise InputError(
            f"{source}, at {location}: {first_error['msg']}. Expected {expected}."
        ) from error


def get_type_adapter(schema: Any) -> pydantic.TypeAdapter[Any]:
    return _create_type_adapter(schema)


_create_type_adapter = functools.cache(pydantic.TypeAdapter)


def _build_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Converts `pairs` to a dict, and rejects duplicate keys."""
    record = dict(pairs)
    if len(record) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice in one object")
    return record


def get_user_cache_directory() -> Path:
    return platformdirs.user_cache_path("visrel", appauthor=False)


def get_temporary_path(path: Path) -> Path:
    """Returns the temporary path that an atomic write to `path` uses."""
    return path.with_name(f".{path.name}.partial")


def validate_output_file(
    path: Path | None, schema: type, flag_name: str, input_paths: Iterable[Path | None] = ()
) -> None:
    """Raises `InputError` if `path` is not writable, or if writing it would lose other data.

    Call it before any work: `validate_output_file(options.output, Report, "--output")`.

    Args:
        schema: the type of the JSON that the command writes. An existing file is replaced only if
            it is empty or has this type.
        flag_name: the flag that specifies `path`, for the error message.
        input_paths: the files that the command reads, which are never replaced.
    """
    if path is None or is_stream(path):
        return
    validate_writable(path.resolve().parent, f"{flag_name} {path}")
    if path.is_dir():
        raise InputError(f"{flag_name} {path} is a directory. Specify a file path.")
    if not path.exists():
        return
    if any(other and other.exists() and path.samefile(other) for other in input_paths):
        raise InputError(f"{flag_name} {path} is an input of this command. Choose another path.")
    try:
        if path.stat().st_size:
            read_json(path, schema, "an earlier output")
    except InputError as error:
        raise InputError(
            f"{flag_name} {path} exists, and is not an earlier output of this command. Choose "
            "another path, or delete the file."
        ) from error


def validate_output_image(path: Path | None, flag_name: str) -> None:
    """Like `validate_output_file`, for an image whose metadata starts with `IMAGE_CREATOR`."""
    if path is None or is_stream(path):
        return
    validate_writable(path.resolve().parent, f"{flag_name} {path}")
    if path.is_file():
        with path.open("rb") as file:
            header = file.read(256)
        if header and IMAGE_CREATOR.encode() not in header:
            raise InputError(
                f"{flag_name} {path} exists, and is not an earlier output of this command. Choose "
                "another path, or delete the file."
            )


def validate_writable(directory: Path, description: str) -> None:
    """Raises `InputError` unless files can be created in `directory`, which may not exist yet."""
    ancestor = next(path for path in (directory, *directory.parents) if path.exists())
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK | os.X_OK)):
        raise InputError(
            f"{description} cannot be written: {ancestor} is not a writable directory."
        )


def is_stream(path: Path) -> bool:
    """Returns True for a FIFO, a device, or an alias of a file descriptor such as /dev/stdout."""
    is_alias = path.absolute().parent in (Path("/dev"), Path("/dev/fd"))
    return path.exists() and not path.is_dir() and (is_alias or not path.is_file())


def write_file_atomically(path: Path) -> AbstractContextManager[Path]:
    """Yields a temporary path, whose content `path` receives only if the block succeeds.

    A symbolic link, a FIFO or a device is written through, and is not replaced.
    """
    if path.is_dir():
        raise InputError(f"{path} is a directory. Specify a file path.")
    if is_stream(path):
        return _copy_to_stream_on_success(path)
    return _rename_on_success(path.resolve() if path.is_symlink() else path)


@contextmanager
def _rename_on_success(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = get_temporary_path(path)
    try:
        with add_path_to_disk_errors(path):
            yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def _copy_to_stream_on_success(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        temporary_path = Path(directory, path.name)
        yield temporary_path
        sys.stdout.flush()  # The stream may be standard output.
        with (
            add_path_to_disk_errors(path),
            temporary_path.open("rb") as source,
            path.open("ab") as stream,
        ):
            shutil.copyfileobj(source, stream)


@contextmanager
def add_path_to_disk_errors(path: Path) -> Iterator[None]:
    """Names `path` in the error of a full disk, because a failed `write` call has no file name."""
    try:
        yield
    except OSError as error:
        if error.errno in _DISK_FULL_ERRNOS and not error.filename:
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
        raise


def write_json(path: Path, content: object) -> None:
    with write_file_atomically(path) as temporary_path:
        text = json.dumps(content, indent=2, ensure_ascii=False)
        temporary_path.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Holds an exclusive write lock on `directory`. Raises `InputError` if it is already locked."""
    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(hold_lock(directory / ".lock", blocking=False))
        except filelock.Timeout as error:
            raise InputError(
                f"Another process is writing to {directory}, and holds {error.lock_file}. Wait "
                "for it to finish, or stop it."
            ) from error
        yield


@contextmanager
def hold_lock(path: Path, blocking: bool = True) -> Iterator[None]:
    """Holds the lock file `path`. Unless `blocking`, raises `filelock.Timeout` if it is held."""
    lock: filelock.BaseFileLock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(blocking=blocking)
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED_ERRNOS:
            raise
        # Unlike a plain marker file, a lease expires after its holder is killed on another host.
        # Expiry is observed by waiting, so even a non-blocking call waits for one lease period.
        lock = filelock.SoftFileLease(f"{path}.lease", lease_duration=_LEASE_SECONDS)
        lock.acquire(timeout=-1 if blocking else 1.25 * _LEASE_SECONDS)
    try:
        yield
    finally:
        lock.release()
