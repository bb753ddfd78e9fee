"""Runs ONNX models on the CPU, and caches converted models in the user's cache directory."""

import os
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import onnxruntime

from data.common.files import get_user_cache_directory, hold_lock, write_file_atomically

_FATAL_SEVERITY = 4
_CHECKSUM_BYTES = 4


def create_session(model: Path | bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_SEVERITY
    # The default counts the host's cores, even those that the process may not use.
    options.intra_op_num_threads = os.process_cpu_count()
    # Threads that spin after a call would take the cores from TensorFlow and from image decoding.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def get_or_convert_model(name: str, convert_model: Callable[[], bytes]) -> bytes:
    """Returns the cached model `name`. Calls `convert_model` if it is missing or corrupt.

    If the cache cannot be written, each process converts the model again.
    """
    path = _get_cache_path(name)
    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            # Concurrent processes block here, so only one converts the model.
            stack.enter_context(hold_lock(path.with_suffix(".lock")))
        if model := read_cached_model(name):
            return model
        model = convert_model()
        with suppress(OSError), write_file_atomically(path) as temporary_path:
            temporary_path.write_bytes(_compute_checksum(model) + model)
    return model


def _compute_checksum(model: bytes) -> bytes:
    return zlib.crc32(model).to_bytes(_CHECKSUM_BYTES)


def _get_cache_path(name: str) -> Path:
    return get_user_cache_directory() / "models" / f"{name}.bin"


def read_cached_model(name: str) -> bytes | None:
    """Returns None if the model is missing or corrupt."""
    with suppress(OSError), _get_cache_path(name).open("rb", buffering=0) as file:
        checksum, model = file.read(_CHECKSUM_BYTES), file.readall()
        if checksum == _compute_checksum(model):
            return model
    return None
