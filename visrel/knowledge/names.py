"""Keeps the vectors of different names apart."""

from collections.abc import Sequence

import numpy as np

from data.vocabulary import canonicalize_name


def add_name_offsets(vectors: np.ndarray, names: Sequence[str], mask: np.ndarray) -> np.ndarray:
    """Adds to each masked row of `(num_names, dim)` a random vector that its name determines."""
    vectors = vectors.copy()
    for index in np.flatnonzero(mask):
        seed = list(canonicalize_name(names[int(index)]).encode(errors="surrogatepass"))
        offset = np.random.default_rng(seed).normal(size=vectors.shape[1])
        vectors[index] += (
            offset * (float(np.linalg.norm(vectors[index])) or 1) / np.linalg.norm(offset)
        )
    return vectors


def separate_equal_vectors(vectors: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Offsets every row of `(num_names, dim)` that equals the row of another name."""
    # Rounding absorbs the differences that come from the order of summation.
    _, groups, counts = np.unique(vectors.round(4), axis=0, return_inverse=True, return_counts=True)
    return add_name_offsets(vectors, names, counts[groups] > 1)
