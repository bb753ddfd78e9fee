"""Views of arbitrary scenes of a split."""

import hashlib

from data.store import Store


class _IndexedSubset(Store):
    """A view of the scenes at arbitrary indices."""

    def __init__(self, store: Store, indices: list[int], split: str | None) -> None:
        vars(self).update(vars(store))
        self._rows = [self._rows[index] for index in indices]  # type: ignore[assignment]
        self.split = split or self.split
        suffix = f"[{hashlib.sha256(repr(indices).encode()).hexdigest()[:16]}]"
        self.fingerprint += suffix
        self.image_fingerprint += suffix


def select_scenes(store: Store, indices: list[int], split: str | None = None) -> Store:
    """Returns a view of the scenes at the ascending `indices`, which must not be empty."""
    if indices[-1] - indices[0] == len(indices) - 1:
        return store.get_subset(indices[0], indices[-1] + 1, split)
    return _IndexedSubset(store, indices, split)
