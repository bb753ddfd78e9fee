"""Matches names to the known names with the most similar meaning."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from data.vocabulary import LabelMap
from visrel.knowledge import minilm


class NameMatches(NamedTuple):
    """The `(num_names,)` ids of the nearest known names, and their cosine similarities."""

    ids: np.ndarray
    similarities: np.ndarray


def find_nearest_names(names: Sequence[str], known_names: LabelMap) -> NameMatches:
    """A name in `known_names` matches itself. Any other is matched by its MiniLM vector."""
    ids = known_names.find_ids(names)
    similarities = np.ones(len(names), np.float32)
    if new_indices := np.flatnonzero(ids < 0).tolist():
        vectors = minilm.encode_names([names[index] for index in new_indices])
        similarity_matrix = vectors @ minilm.encode_names(known_names).T
        ids[new_indices] = similarity_matrix.argmax(axis=1)
        similarities[new_indices] = similarity_matrix.max(axis=1)
    return NameMatches(ids, similarities)
