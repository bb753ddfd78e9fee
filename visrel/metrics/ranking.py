"""Ranks the relations of one image by score."""

import numpy as np


def select_top_relations(
    pairs: np.ndarray, scores: np.ndarray, k: int | None = None, top: int = 100
) -> tuple[np.ndarray, np.ndarray]:
    """Selects the `top` highest-scoring relations. Ties go to the earlier pair and predicate.

    Args:
        pairs: `(num_pairs, 2)` box indices.
        scores: `(num_pairs, num_predicates)`.
        k: the maximum number of predicates per pair.

    Returns:
        `(top, 3)` rows of subject index, predicate and object index, by descending score, and
        their scores.
    """
    num_predicates = scores.shape[1]
    if k == 1:
        flat_indices = scores.argmax(axis=1) + num_predicates * np.arange(len(scores))
    elif k and k < num_predicates:
        top_predicates = np.sort(np.argsort(-scores, axis=1, kind="stable")[:, :k], axis=1)
        flat_indices = (top_predicates + num_predicates * np.arange(len(scores))[:, None]).ravel()
    else:
        flat_indices = np.arange(scores.size)
    flat_scores = scores.ravel()[flat_indices]
    if len(flat_scores) > top:
        keep_mask = flat_scores >= np.partition(flat_scores, -top)[-top]
        flat_indices, flat_scores = flat_indices[keep_mask], flat_scores[keep_mask]
    order = np.argsort(-flat_scores, kind="stable")[:top]
    pair_indices, predicates = np.divmod(flat_indices[order], num_predicates)
    relations = np.empty((len(order), 3), np.int32)
    relations[:, ::2], relations[:, 1] = pairs[pair_indices], predicates
    return relations, flat_scores[order]
