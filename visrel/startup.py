"""Configures TensorFlow for the host's hardware, and imports it without its start-up log."""

import functools
import gc
import importlib
import logging
import os
import platform
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import numpy as np

from data.common import flags
from data.errors import InputError

_DATA_FORMAT, _FLOAT_TYPE = "channels_last", "float32"
_REPLAY_PROGRAM = "import sys; sys.stderr.buffer.write(sys.stdin.buffer.read())"


def get_cpu_features() -> set[str]:
    """Returns NumPy's names for the host CPU's instruction sets, such as `X86_V3` for AVX2."""
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    return {*extensions.get("baseline", ()), *extensions.get("found", ())}


def choose_onednn_setting(cpu_features: Collection[str]) -> str | None:
    """Returns the faster value of `TF_ENABLE_ONEDNN_OPTS`, or None to keep TensorFlow's default.

    With AVX-512 (`X86_V4`), oneDNN computes small batched products three times as fast, and
    bfloat16 is no faster than float32 without it. On AMD CPUs with only AVX2, some of its
    convolutions are hundreds of times slower than TensorFlow's own.
    """
    if not any(feature.startswith("X86") for feature in cpu_features):
        return None
    return "1" if "X86_V4" in cpu_features else "0"


def configure_environment() -> None:
    """Sets the variables that the runtimes read once. Existing values take precedence."""
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # By default, TensorFlow reserves nearly all memory of every visible GPU.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    # cuDNN would benchmark its algorithms for each new image size and each new region count.
    os.environ.setdefault("TF_CUDNN_USE_AUTOTUNE", "0")
    # By default, ONNX Runtime stores a device identifier and sends usage events to Microsoft.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if onednn_setting := choose_onednn_setting(get_cpu_features()):
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", onednn_setting)
    if os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "0":
        # oneDNN has its own pool. Without one, each large tensor is mapped and zeroed in each step.
        os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
        # The pool grows on demand, but by default only to 64 GiB.
        os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(1 << 24))


@contextmanager
def _suppress_stderr_on_success() -> Iterator[None]:
    """Buffers file descriptor 2, and prints its content only if the block fails.

    The buffer is in a child process, so it also survives an abort in a native library.
    """
    original_stderr = os.dup(2)
    command = [sys.executable, "-I", "-S", "-c", _REPLAY_PROGRAM]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as buffer:
        assert buffer.stdin
        os.dup2(buffer.stdin.fileno(), 2)
        try:
            yield
            buffer.kill()
        finally:
            os.dup2(original_stderr, 2)
            os.close(original_stderr)


def _import_tensorflow() -> None:
    try:
        importlib.import_module("tensorflow")
        importlib.import_module("keras")
    except Exception as error:  # An incompatible dependency can raise any exception type.
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise ImportError(
            f"TensorFlow cannot be imported with Python {platform.python_version()} and NumPy "
            f"{np.__version__} ({cause}). Reinstall visrel to restore compatible versions."
        ) from error


def _import_tensorflow_quietly() -> None:
    """Hides what native libraries print before any log level applies. Affects the whole process."""
    if "tensorflow" in sys.modules:
        return
    # The import allocates many long-lived objects, which the collector would scan repeatedly.
    gc.disable()
    try:
        with _suppress_stderr_on_success():
            _import_tensorflow()
    finally:
        gc.freeze()
        gc.enable()
    logging.getLogger("tensorflow").setLevel(logging.ERROR)


def require_default_keras_config() -> None:
    """Rejects global Keras settings that the layers do not support, and leaves them unchanged."""
    import keras

    if (keras.config.image_data_format(), keras.config.floatx()) != (_DATA_FORMAT, _FLOAT_TYPE):
        raise InputError(
            f"visrel requires image_data_format {_DATA_FORMAT} and floatx {_FLOAT_TYPE}, but Keras "
            f"has {keras.config.image_data_format()} and {keras.config.floatx()}. Change them in "
            "keras.json, or with keras.config."
        )


def _reset_keras_config() -> None:
    """Overrides `keras.json`. Affects the whole process."""
    import keras

    keras.config.set_image_data_format(_DATA_FORMAT)
    keras.config.set_floatx(_FLOAT_TYPE)
    keras.config.set_dtype_policy(_FLOAT_TYPE)


def run_model_command(command: Callable[..., object], options_type: type[flags.Flags]) -> None:
    """Like `run_command`, and imports TensorFlow quietly once the flags have been validated."""

    @functools.wraps(command)
    def import_and_run(**keywords: object) -> None:
        options_type.validate_early(keywords)
        options_type.start_preloading(keywords)
        _import_tensorflow_quietly()
        _reset_keras_config()
        command(**keywords)

    flags.run_command(import_and_run, options_type)
