"""Limits the nesting depth of JSON before it is parsed.

The streaming parser's memory is quadratic in the depth, and the other parsers recurse.
"""

from typing import BinaryIO

import numpy as np

MAX_JSON_DEPTH = 100

_CHUNK_LENGTH = 1 << 20
_QUOTE = 0
# Maps a bracket to its change in depth as an int8, and a quote to 0.
_DEPTH_CHANGES = bytes.maketrans(b'[{]}"', bytes([1, 1, 255, 255, _QUOTE]))
_OTHER_BYTES = bytes(set(range(256)) - set(b'[{]}"'))


class JsonDepthError(ValueError):
    def __init__(self) -> None:
        super().__init__(f"it is nested more than {MAX_JSON_DEPTH} levels deep")


class _DepthCounter:
    """Tracks the depth over consecutive chunks of UTF-8, at a fraction of the cost of parsing."""

    def __init__(self) -> None:
        self._depth = 0
        self._is_in_string = False
        self._pending_escape = b""

    def update(self, chunk: bytes) -> None:
        chunk = self._pending_escape + chunk
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._pending_escape = b"\\" if chunk.endswith(b"\\") else b""
        changes = np.frombuffer(chunk.translate(_DEPTH_CHANGES, _OTHER_BYTES), np.int8)
        if not len(changes):
            return
        is_in_string = np.logical_xor.accumulate(changes == _QUOTE) ^ self._is_in_string
        depths = np.cumsum(changes * ~is_in_string, dtype=np.int32)
        if self._depth + int(depths.max()) > MAX_JSON_DEPTH:
            raise JsonDepthError
        self._depth += int(depths[-1])
        self._is_in_string = bool(is_in_string[-1])


def validate_json_depth(text: str) -> None:
    counter = _DepthCounter()
    for start in range(0, len(text), _CHUNK_LENGTH):
        counter.update(text[start : start + _CHUNK_LENGTH].encode(errors="replace"))


class DepthLimitedReader:
    """Wraps a UTF-8 file, and raises `JsonDepthError` instead of returning a too deep chunk."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._counter = _DepthCounter()

    def read(self, size: int = -1) -> bytes:
        chunk = self._file.read(size)
        self._counter.update(chunk)
        return chunk
