"""A sparse table with one row of values for each ordered pair of classes."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class PairTable:
    """Indexes like a `(num_classes, num_classes, width)` array: `table[subjects, objects]`.

    Few pairs of a large vocabulary occur together, and all others share row 0.

    Attributes:
        index: `(num_classes, num_classes)` int32 row of each subject and object class.
        rows: `(num_rows, width)`.
    """

    index: np.ndarray
    rows: np.ndarray

    @classmethod
    def from_counts(
        cls, entries: np.ndarray, class_count: int, width: int, counts: np.ndarray | int = 1
    ) -> PairTable:
        """Adds `counts` at the `(n, 3)` subject classes, columns and object classes."""
        subjects, columns, objects = entries.astype(np.int64).T
        pair_keys, row_indices = np.unique(subjects * class_count + objects, return_inverse=True)
        index = np.zeros((class_count, class_count), np.int32)
        index.flat[pair_keys] = 1 + np.arange(len(pair_keys))
        rows = np.zeros((1 + len(pair_keys), width), np.int32)
        np.add.at(rows, (1 + row_indices, columns), counts)
        return cls(index, rows)

    @classmethod
    def from_dense(cls, array: np.ndarray) -> PairTable:
        is_present = array.any(axis=2)
        index = np.cumsum(is_present, dtype=np.int32).reshape(is_present.shape) * is_present
        return cls(index, np.pad(array[is_present], [(1, 0), (0, 0)]))

    @classmethod
    def from_priors(cls, priors: dict[str, np.ndarray], name: str) -> PairTable:
        """Reads the result of `to_priors`, or the dense array of format version 1."""
        if priors[name].ndim == 3:
            return cls.from_dense(priors[name])
        return cls(priors[f"{name}_index"], priors[name])

    def to_priors(self, name: str) -> dict[str, np.ndarray]:
        return {name: self.rows, f"{name}_index": self.index}

    def to_dense(self) -> np.ndarray:
        return self.rows[self.index]

    def with_rows(self, rows: np.ndarray) -> PairTable:
        return PairTable(self.index, rows)

    def select_classes(self, labels: np.ndarray) -> PairTable:
        """Returns the table of the classes `labels`. The label -1 gets row 0."""
        return PairTable(np.pad(self.index, (0, 1))[np.ix_(labels, labels)], self.rows)

    def __getitem__(self, key: tuple[np.ndarray, ...]) -> np.ndarray:
        subjects, objects, *columns = key
        return self.rows[self.index[subjects, objects], *columns]
