"""Logit adjustment at inference, which favors the predicates that are rare in training."""

import numpy as np
import tensorflow as tf

from visrel.layers.core import Tensor

# Without a floor, a predicate with almost no examples would win on noise alone.
_MIN_RELATIVE_COUNT = 1e-3


class Debiaser:
    """Subtracts `strength` times each predicate's log frequency from its log score.

    Each pair keeps its highest score. Only the order of the predicates within a pair changes, so
    an unrelated pair does not rise in the ranking, and a probability does not exceed 1.

    Args:
        counts: `(num_predicates,)` occurrences in the training annotations.
    """

    def __init__(self, counts: np.ndarray, strength: float) -> None:
        self._strength = strength
        frequencies = np.maximum(counts / max(counts.max(), 1), _MIN_RELATIVE_COUNT)
        # A predicate that the counts lack is not evidently rare: another split may have taught it.
        self._offsets = (-strength * np.log(frequencies) * (counts > 0)).astype(np.float32)

    def extend_protocol(self, protocol: str) -> str:
        return f"{protocol} Logit adjustment: {self._strength:g}." if self._strength else protocol

    def adjust_log_scores(self, log_scores: Tensor) -> Tensor:
        """Maps `(num_pairs, num_predicates)` to the same shape, and an array to an array."""
        if not self._strength:
            return log_scores
        adjusted = log_scores + self._offsets
        return adjusted + (_get_row_maxima(log_scores) - _get_row_maxima(adjusted))

    def adjust_probabilities(self, probabilities: Tensor) -> Tensor:
        """Like `adjust_log_scores`, for their exponentials."""
        if not self._strength:
            return probabilities
        adjusted = probabilities * np.exp(self._offsets)
        tiny = np.finfo(np.float32).tiny
        return adjusted * (_get_row_maxima(probabilities) / (_get_row_maxima(adjusted) + tiny))


def _get_row_maxima(scores: Tensor) -> Tensor:
    reduce_max = np.max if isinstance(scores, np.ndarray) else tf.reduce_max
    return reduce_max(scores, axis=1, keepdims=True)
