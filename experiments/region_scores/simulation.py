"""Simulates a classifier that sees each box's appearance, and nothing else."""

import numpy as np
from scipy.special import softmax

_DIAGONAL_JITTER = 1e-5


class SimulatedClassifier:
    """A box's feature is `signal` times its class's unit vector, plus standard normal noise.

    Classes with similar vectors are therefore confused more often. The scores are the exact
    posterior of this model, so recalibration cannot improve them.

    Args:
        class_vectors: `(num_classes, vector_dim)`.
        class_counts: `(num_classes,)` training boxes, for the prior.
    """

    def __init__(self, class_vectors: np.ndarray, class_counts: np.ndarray, signal: float) -> None:
        unit_vectors = class_vectors / np.linalg.norm(class_vectors, axis=1, keepdims=True)
        cosines = unit_vectors.astype(np.float64) @ unit_vectors.T
        # The posterior depends only on the feature's products with the class vectors. Those are
        # normal with the covariance `cosines`, so they are sampled directly.
        covariance = cosines + _DIAGONAL_JITTER * np.eye(len(cosines))
        self._noise_matrix = signal * np.linalg.cholesky(covariance).T
        self._mean_logits = signal**2 * cosines + np.log(class_counts + 1)

    def sample_scores(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns `(num_boxes, num_classes)` probabilities for `(num_boxes,)` class ids."""
        noise = rng.standard_normal((len(labels), len(self._noise_matrix))) @ self._noise_matrix
        return softmax(self._mean_logits[labels] + noise, axis=1)
