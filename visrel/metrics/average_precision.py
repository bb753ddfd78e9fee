"""Interpolated average precision."""

import numpy as np


def compute_average_precision(is_true_positive: np.ndarray, positive_count: int) -> float:
    """Averages the maximum precision at or after each true positive.

    Args:
        is_true_positive: `(num_predictions,)` booleans, by descending score.
        positive_count: the number of ground-truth instances.
    """
    return compute_average_precision_from_ranks(np.flatnonzero(is_true_positive), positive_count)


def compute_average_precision_from_ranks(ranks: np.ndarray, positive_count: int) -> float:
    """Like `compute_average_precision`, from the ascending 0-based ranks of the true positives."""
    precisions = np.arange(1, len(ranks) + 1) / (ranks + 1)
    return float(np.maximum.accumulate(precisions[::-1]).sum() / positive_count)
