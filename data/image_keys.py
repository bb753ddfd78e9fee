"""Recognizes the same image in two splits, by hashes that reveal neither its name nor its content.

Two images are the same if two of these agree: the file's stem, its bytes, and its set of boxes.
One alone does not suffice: `0001.png` occurs in many directories, and a placeholder image under
many names. If the bytes of both are known and differ, the images are different.
"""

import hashlib
import zlib
from collections.abc import Iterable
from pathlib import PureWindowsPath

import numpy as np

from data.store import Store

KEY_DTYPE = np.dtype([("name_boxes", "<u8"), ("name_bytes", "<u8"), ("boxes_bytes", "<u8")])
"""One image's hashes. A hash is 0 if it needs boxes or bytes that the split does not have."""


def _hash_pair(first: bytes, second: bytes) -> int:
    if not (first and second):
        return 0
    return int.from_bytes(hashlib.blake2b(first + b"\0" + second, digest_size=8).digest())


def _compute_key(store: Store, index: int) -> tuple[int, int, int]:
    scene = store[index]
    name = PureWindowsPath(scene.name).stem.casefold().encode()  # Accepts both separators.
    boxes = b"".join(sorted({box.tobytes() for box in scene.boxes.round().astype("<i4")}))
    encoded = store.read_encoded_image(index) if store.has_images else b""
    checksum = f"{len(encoded)} {zlib.crc32(encoded)}".encode() if encoded else b""
    return _hash_pair(name, boxes), _hash_pair(name, checksum), _hash_pair(boxes, checksum)


def compute_image_keys(stores: Iterable[Store]) -> np.ndarray:
    """Returns `(num_images,)` keys of type `KEY_DTYPE`, for the images of all `stores`."""
    keys = (_compute_key(store, index) for store in stores for index in range(len(store)))
    return np.fromiter(keys, KEY_DTYPE)


def count_shared_images(keys: np.ndarray, other_keys: np.ndarray) -> int:
    """Returns how many of `keys` identify an image that `other_keys` also contains."""

    def match_field(field: str, candidates: np.ndarray) -> np.ndarray:
        return (keys[field] != 0) & np.isin(keys[field], candidates[field])

    is_shared = match_field("name_bytes", other_keys) | match_field("boxes_bytes", other_keys)
    is_shared |= match_field("name_boxes", other_keys[other_keys["boxes_bytes"] == 0])
    is_shared |= match_field("name_boxes", other_keys) & (keys["boxes_bytes"] == 0)
    return int(is_shared.sum())
