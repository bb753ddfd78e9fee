"""Detects images that a new split shares with another split of the same data set."""

from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from data.errors import InputError
from data.image_keys import compute_image_keys, count_shared_images
from data.store import FILE_NAME, Store

# Splits with different roles must be disjoint. A split with another name, such as `trainval`, may
# be a union of these.
_ROLES_BY_SPLIT = {"train": "train", "val": "val", "test": "test", "multi-test": "test"}


def validate_disjoint_splits(root: Path, new_paths: dict[str, Path]) -> None:
    """Compares the store files in `new_paths`, by split name, with the other splits in `root`."""
    existing_keys: dict[str, np.ndarray] = {}
    for split, path in new_paths.items():
        role = _ROLES_BY_SPLIT.get(split)
        other_splits = [
            other
            for other, other_role in _ROLES_BY_SPLIT.items()
            if role and role != other_role and other not in new_paths
        ]
        for other in set(other_splits) - existing_keys.keys():
            # A split that is absent or corrupt cannot be used for training or evaluation.
            with suppress(InputError):
                existing_keys[other] = _read_image_keys(root / other / FILE_NAME)
        other_splits = [other for other in other_splits if other in existing_keys]
        if not other_splits:
            continue
        keys = _read_image_keys(path)
        for other in other_splits:
            if shared_count := count_shared_images(keys, existing_keys[other]):
                raise InputError(
                    f"{root / split} would share {shared_count:,} images with {root / other}. "
                    f"Remove them from the annotations, delete {root / other}, or use another "
                    "--save-dir."
                )


def _read_image_keys(path: Path) -> np.ndarray:
    with closing(Store(path.parent, file_name=path.name)) as store:
        return compute_image_keys([store])
