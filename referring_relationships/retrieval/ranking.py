"""Ranks index entries for a query, first by its names and then by its relationship."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy.special import expit

from data.boxes import compute_iou
from referring_relationships.config import UNKNOWN
from referring_relationships.query_parsing import ParsedQuery
from referring_relationships.retrieval.entries import EntryScorer
from visrel.inference.tracing import LABELS, trace_function
from visrel.knowledge.class_vectors import ClassEmbedder
from visrel.layers.core import Tensor
from visrel.layers.pair_geometry import compute_extended_geometry
from visrel.model_definition import Run
from visrel.options import CountingOptions

# These two were chosen on the training and validation splits of VRD photos.
_CANDIDATE_COUNT = 5
_PREDICATE_EXPONENT = 1.5

_WILDCARD_CANDIDATE_COUNT = 12
# Above this IoU, two boxes that may have the same name show one object.
_MAX_IOU = 0.7
_QUERIES_PER_SCAN = 8
_IMAGES_PER_BATCH = 128


class Ranking(NamedTuple):
    """The best pair of each image. Axis 1 is subject and then object.

    Attributes:
        indices, scores: `(num_images,)` indices of the entries, and their scores from 0 to 1.
        boxes, names: `(num_images, 2, 4)` pixels, and `(num_images, 2)` strings.
        predicates: `(num_images,)` strings.
    """

    indices: np.ndarray
    scores: np.ndarray
    boxes: np.ndarray
    names: np.ndarray
    predicates: np.ndarray


class _Candidates(NamedTuple):
    """The `(num_images, num_candidates)` tokens for one entity. `labels` index `names`."""

    tokens: np.ndarray
    probabilities: np.ndarray
    labels: np.ndarray
    names: Sequence[str]


def _get_entity_names(query: ParsedQuery) -> list[str]:
    return [name for name in (query.subject, query.object) if name != UNKNOWN]


class EntryRanker:
    """`run` is the result of `load_search_run`."""

    def __init__(self, run: Run[CountingOptions]) -> None:
        self._run = run
        scorer = EntryScorer.from_run(run)
        assert isinstance(scorer, EntryScorer)
        self.scorer = scorer
        self._embedder = ClassEmbedder(run)
        self._compute_predicate_logits = trace_function(
            self._apply_network,
            *(tf.TensorSpec((None, 2, 4)), tf.TensorSpec((None, 2))),
            *(tf.TensorSpec(run.model.input["name_vectors"].shape), LABELS),
        )

    def embed_queries(self, queries: Sequence[ParsedQuery]) -> np.ndarray:
        """Returns the `(num_names, 512)` text embeddings of all entities except wildcards."""
        return self.scorer.embed_names(
            [name for query in queries for name in _get_entity_names(query)]
        )

    def rank_entries(
        self, entries: np.ndarray, queries: Sequence[ParsedQuery], shortlist_size: int
    ) -> Iterator[Ranking]:
        """Yields, for each query, at most `shortlist_size` images in descending order of score."""
        for batch in itertools.batched(queries, _QUERIES_PER_SCAN, strict=False):
            embeddings = self.embed_queries(batch)
            logits = self.scorer.compute_linear_logits(entries, embeddings)
            offsets = np.cumsum([0, *(len(_get_entity_names(query)) for query in batch)])
            for query, (start, stop) in zip(batch, itertools.pairwise(offsets), strict=True):
                yield self._rank_shortlist(
                    entries, query, embeddings[start:stop], logits[..., start:stop], shortlist_size
                )

    def _rank_shortlist(
        self,
        entries: np.ndarray,
        query: ParsedQuery,
        text_embeddings: np.ndarray,
        linear_logits: np.ndarray,
        shortlist_size: int,
    ) -> Ranking:
        name_scores = expit(linear_logits.max(axis=1)).prod(axis=1)
        shortlist = np.sort(np.argsort(-name_scores, kind="stable")[:shortlist_size])
        batches = []
        for indices in np.array_split(shortlist, len(shortlist) // _IMAGES_PER_BATCH + 1):
            batch = entries[indices]
            logits = self.scorer.add_context_offsets(batch, text_embeddings, linear_logits[indices])
            batches.append(Ranking(indices, *self._score_pairs(batch, query, logits)))
        ranking = Ranking(*map(np.concatenate, zip(*batches, strict=True)))
        order = np.argsort(-ranking.scores, kind="stable")
        return Ranking(*(column[order] for column in ranking))

    def _select_candidates(self, entries: np.ndarray, name: str, logits: np.ndarray) -> _Candidates:
        """`logits` has shape `(num_images, num_tokens)`, and is ignored for a wildcard."""
        names, count, labels = [name], _CANDIDATE_COUNT, np.zeros(logits.shape, np.int32)
        if name == UNKNOWN:
            names, count = self.scorer.default_classes, _WILDCARD_CANDIDATE_COUNT
            logits, labels = entries["default_logits"], entries["default_labels"]
        tokens = np.argsort(-logits, axis=1, kind="stable")[:, :count]
        logits, labels = (np.take_along_axis(rows, tokens, axis=1) for rows in (logits, labels))
        return _Candidates(tokens, expit(logits), labels, names)

    def _score_pairs(
        self, entries: np.ndarray, query: ParsedQuery, logits: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Returns the fields of `Ranking` that follow `indices`."""
        subjects = self._select_candidates(entries, query.subject, logits[..., 0])
        objects = self._select_candidates(entries, query.object, logits[..., -1])
        rows = np.arange(len(entries))
        # These have shape (num_images, num_pairs, 2).
        tokens, probabilities, labels = (
            np.stack([first.repeat(second.shape[1], 1), np.tile(second, first.shape[1])], axis=2)
            for first, second in zip(subjects[:3], objects[:3], strict=True)
        )
        sizes = entries["size"]
        boxes = entries["boxes"][rows[:, None, None], tokens] * np.tile(sizes, 2)[:, None, None]

        name_pairs = list(itertools.product(subjects.names, objects.names))
        name_indices = labels[..., 0] * len(objects.names) + labels[..., 1]
        vectors = self._embedder.embed_names([name for pair in name_pairs for name in pair])[1]
        predicate_logits = self._compute_predicate_logits(
            boxes.reshape(-1, 2, 4),
            sizes.repeat(tokens.shape[1], axis=0),
            vectors.reshape(len(name_pairs), -1),
            name_indices.ravel(),
        ).reshape(*name_indices.shape, -1)
        predicates: Sequence[str] = self._run.vocabulary.predicates
        if query.predicate != UNKNOWN:
            predicate_logits = predicate_logits[..., [predicates.index(query.predicate)]]
            predicates = [query.predicate]

        predicate_scores = expit(predicate_logits.max(axis=2)) ** _PREDICATE_EXPONENT
        scores = probabilities.prod(axis=2) * predicate_scores
        scores[tokens[..., 0] == tokens[..., 1]] = 0
        if len(set(map(str.lower, _get_entity_names(query)))) == 1:
            scores[compute_iou(boxes[:, :, 0], boxes[:, :, 1]) > _MAX_IOU] = 0
        best = rows, scores.argmax(axis=1)
        # A noisy OR of the squared scores: the best pair dominates, and other good pairs add to it.
        log_complements = np.log1p(-np.minimum(np.square(scores, dtype=float), 1 - 1e-12))
        image_scores = np.sqrt(-np.expm1(log_complements.sum(axis=1)))
        return (
            # The root turns the product of three probabilities into their weighted geometric mean.
            image_scores ** (1 / (2 + _PREDICATE_EXPONENT)),
            boxes[best],
            np.array(name_pairs)[name_indices[best]],
            np.array(predicates)[predicate_logits[best].argmax(axis=1)],
        )

    def _apply_network(
        self, pair_boxes: Tensor, image_sizes: Tensor, name_vectors: Tensor, name_indices: Tensor
    ) -> Tensor:
        geometry = compute_extended_geometry(pair_boxes, image_sizes)
        inputs = {"geometry": geometry, "name_vectors": name_vectors, "name_indices": name_indices}
        return self._run.model(inputs, training=False)
