"""Computes DSR's priors, and combines them with the network's scores."""

import numpy as np
import tensorflow as tf

from data.sequence import Arrays
from data.store import Store
from dsr.config import Options
from visrel.detector.owlvit.scorer import read_adapter_priors
from visrel.knowledge.class_vectors import load_class_vectors
from visrel.knowledge.debiasing import Debiaser
from visrel.knowledge.pair_table import PairTable
from visrel.knowledge.priors import compute_seen_triplets, count_triplets, get_knowledge_scenes
from visrel.layers.core import Tensor

_MIN_CONFIDENCE = 1e-12


def count_priors(options: Options, train_store: Store) -> Arrays:
    vocabulary = train_store.vocabulary
    counts = count_triplets(get_knowledge_scenes(options.knowledge_dir, train_store), vocabulary)
    source = options.class_vectors if options.use_obj else "random"
    priors = {
        **counts.to_priors("triplet_counts"),
        "class_vectors": load_class_vectors(source, vocabulary.objects, options.vector_dim),
    }
    seen_triplets = compute_seen_triplets(
        options.knowledge_dir, train_store, options.extra_data_dirs
    )
    return priors | seen_triplets | read_adapter_priors(options)


def get_triplet_counts(priors: Arrays) -> PairTable:
    return PairTable.from_priors(priors, "triplet_counts")


def create_debiaser(priors: Arrays, strength: float) -> Debiaser:
    return Debiaser(get_triplet_counts(priors).rows.sum(axis=0), strength)


def compute_predicate_prior(counts: PairTable, smoothing: float) -> PairTable:
    """Returns P(predicate | subject, object), or zeros for a pair whose counts are all 0."""
    rows = counts.rows + float(smoothing)
    return counts.with_rows(rows / np.maximum(rows.sum(axis=1, keepdims=True), 1e-12))


def compute_relationship_scores(
    scores: Tensor, prior: Tensor | None, pairs: Tensor, confidences: Tensor
) -> Tensor:
    """Adds the log of the smoothed prior and the log confidences of both boxes to raw scores.

    Args:
        scores, prior: `(num_pairs, num_predicates)`. If `prior` is None, `scores` are logits.
        pairs: `(num_pairs, 2)` box indices.
        confidences: `(num_boxes,)`.
    """
    if prior is None:
        scores = tf.math.log_sigmoid(scores)
    else:
        scores += tf.math.log(0.5 * (prior + 1 / prior.shape[-1]))
    log_confidences = tf.math.log(tf.maximum(tf.cast(confidences, scores.dtype), _MIN_CONFIDENCE))
    return scores + tf.reduce_sum(tf.gather(log_confidences, pairs), axis=1, keepdims=True)
