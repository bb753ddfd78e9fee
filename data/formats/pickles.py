"""Reads pickles of NumPy arrays, with an allowlist that prevents arbitrary code execution.

NumPy trusts the pickled state of a dtype or an array, and a corrupt state can crash the
interpreter. The allowlist therefore maps NumPy's names to constructors that validate it.
"""

import io
import math
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np

from data.common.files import read_bytes
from data.errors import InputError

_MAX_DEPTH = 20
# A pickle can reference one list many times, so its size does not bound the size of its content.
_MAX_ELEMENTS_PER_BYTE = 100
_DTYPE_PATTERN = re.compile(r"[biufOSU]\d{1,4}")


class _Dtype:
    """A boolean, numeric, string or object dtype. Of its state, only the byte order is read."""

    def __init__(self, code: str, *_flags: object) -> None:
        if not _DTYPE_PATTERN.fullmatch(code):
            raise pickle.UnpicklingError(f"the dtype {code!r} is not supported")
        self.value = np.dtype(object if code.startswith("O") else code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.value = self.value.newbyteorder(state[1])


class _Array(np.ndarray):
    def __setstate__(self, state: Any, /) -> None:
        _, shape, dtype, is_fortran, content = state
        if dtype.value.hasobject and len(content) != math.prod(shape):
            raise pickle.UnpicklingError(f"an array does not have the shape {shape}")
        super().__setstate__((1, shape, dtype.value, is_fortran, content))


def _create_array(buffer: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> _Array:
    return np.frombuffer(buffer, dtype.value).reshape(shape, order=order).view(_Array)


def _create_scalar(dtype: _Dtype, buffer: bytes | str) -> object:
    return np.frombuffer(
        buffer.encode("latin1") if isinstance(buffer, str) else buffer, dtype.value
    ).item()


_ALLOWED_GLOBALS = {
    ("numpy", "ndarray"): None,  # It occurs only as an argument of `_reconstruct`.
    ("numpy", "dtype"): _Dtype,
    ("numpy._core.multiarray", "_reconstruct"): lambda *_: _Array(0),
    ("numpy._core.multiarray", "scalar"): _create_scalar,
    ("numpy._core.numeric", "_frombuffer"): _create_array,
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
    ("builtins", "bytes"): lambda: b"",
}
_RENAMED_MODULES = {
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "__builtin__": "builtins",
}


# The C implementation allocates a table as large as a corrupt memo index.
class _RestrictedUnpickler(pickle._Unpickler):
    # A bytearray is allocated before its length is validated, whereas bytes are not.
    dispatch = pickle._Unpickler.dispatch | {
        pickle.BYTEARRAY8[0]: pickle._Unpickler.dispatch[pickle.BINBYTES8[0]]
    }

    def find_class(self, module: str, name: str) -> object:
        key = _RENAMED_MODULES.get(module, module), name
        if key not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"it calls {module}.{name}, which is not allowed")
        return _ALLOWED_GLOBALS[key]


def read_pickle(path: Path) -> object:
    """Reads a pickle that Python 2 or Python 3 wrote."""
    serialized = read_bytes(path)
    try:
        content = _RestrictedUnpickler(io.BytesIO(serialized), encoding="latin1").load()
        _validate_structure(content, _MAX_ELEMENTS_PER_BYTE * len(serialized))
    except Exception as error:  # A corrupt pickle can raise any exception type.
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise InputError(f"{path} cannot be read as a pickle of arrays: {reason}") from error
    return content


def _validate_structure(value: object, max_element_count: int, depth: int = 0) -> int:
    """Returns the number of nested elements in `value`. Raises if it is cyclic or too large."""
    if depth > _MAX_DEPTH:
        raise pickle.UnpicklingError(f"it is nested more than {_MAX_DEPTH} levels deep")
    element_count = 1
    if isinstance(value, np.ndarray):
        element_count = math.prod(max(length, 1) for length in value.shape)
        # Converting strings detects invalid code points.
        if element_count <= max_element_count and value.dtype.kind in "OU":
            value = value.tolist()
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for element in value:
            element_count += _validate_structure(
                element, max_element_count - element_count, depth + 1
            )
    if element_count > max_element_count:
        raise pickle.UnpicklingError("its content is far larger than the file")
    return element_count


def convert_arrays_to_lists(value: object) -> object:
    """Recursively converts the arrays and tuples in `value` to lists, as in parsed JSON."""
    if isinstance(value, dict):
        return {key: convert_arrays_to_lists(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_arrays_to_lists(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray) else value
