"""Computes the two tables that route KERN's messages. Index 0 of each axis is the background."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from data.boxes import compute_iou
from data.errors import InputError
from data.scene import Scene
from data.sequence import Arrays
from data.store import Store
from data.vocabulary import Vocabulary
from kern.config import Options
from visrel.detector.owlvit.scorer import read_adapter_priors
from visrel.knowledge.class_vectors import load_class_vectors
from visrel.knowledge.debiasing import Debiaser
from visrel.knowledge.pair_table import PairTable
from visrel.knowledge.priors import compute_seen_triplets, get_knowledge_scenes, validate_table_size


def filter_overlapping_relations(scene: Scene) -> Scene:
    """Returns `scene` with only the relations whose subject and object boxes overlap."""
    subject_indices, _, object_indices = scene.relations.T
    overlap_mask = compute_iou(scene.boxes[subject_indices], scene.boxes[object_indices]) > 0
    return replace(scene, relations=scene.relations[overlap_mask])


def count_knowledge(
    scenes: Iterable[Scene], vocabulary: Vocabulary, require_overlap: bool
) -> Arrays:
    """Counts both tables in one pass over `scenes`.

    Returns:
        cooccurrence: `[a, b]` is the fraction of the images with a box of class `a` that contain
            another box of class `b`.
        relation_counts: a `PairTable`. `[a, b, p]` is the number of relations with predicate `p`.
            `[a, b, 0]` is 1 plus the number of box pairs of these classes, related or not. With
            `require_overlap`, only overlapping pairs count, unless an image has none.
    """
    validate_table_size(vocabulary)
    class_count, predicate_count = (len(names) + 1 for names in vocabulary)
    image_counts = np.zeros(class_count)
    cooccurrence_counts = np.zeros((class_count, class_count))
    pair_counts = np.zeros((class_count, class_count), np.int32)
    triplets = [np.empty((0, 3), np.int32)]
    for scene in scenes:
        labels, box_counts = np.unique(scene.labels + 1, return_counts=True)
        image_counts[labels] += 1
        cooccurrence_counts[np.ix_(labels, labels)] += 1 - np.diag(box_counts == 1)
        pair_mask = ~np.eye(len(scene.boxes), dtype=bool)
        overlap_mask = pair_mask & (compute_iou(scene.boxes[:, None], scene.boxes) > 0)
        if require_overlap and overlap_mask.any():
            pair_mask = overlap_mask
        np.add.at(pair_counts, tuple(scene.labels[np.argwhere(pair_mask)].T + 1), 1)
        triplets.append(scene.triplets + 1)
    table = PairTable.from_counts(np.concatenate(triplets), class_count, predicate_count)
    # Pairs that are never related share row 0, whose prior is all background whatever its count.
    is_related = table.index > 0
    table.rows[table.index[is_related], 0] = pair_counts[is_related]
    table.rows[:, 0] += 1
    cooccurrence = cooccurrence_counts / np.maximum(image_counts, 1)[:, None]
    return {"cooccurrence": cooccurrence.astype(np.float32)} | table.to_priors("relation_counts")


def _report_filtered_relations(scenes: Iterable[Scene]) -> None:
    counts = [
        (len(scene.relations), len(filter_overlapping_relations(scene).relations))
        for scene in scenes
    ]
    total_count, kept_count = np.sum(counts, axis=0)
    print(
        f"--require-overlap drops {total_count - kept_count:,} of {total_count:,} relationships "
        f"({1 - kept_count / max(total_count, 1):.1%}), whose boxes do not overlap."
    )


def count_priors(options: Options, train_store: Store) -> Arrays:
    scenes = get_knowledge_scenes(options.knowledge_dir, train_store)
    if options.require_overlap:
        _report_filtered_relations(train_store)
        scenes = map(filter_overlapping_relations, scenes)
    annotated_scenes = (scene for scene in scenes if len(scene.relations))
    priors = count_knowledge(annotated_scenes, train_store.vocabulary, options.require_overlap)
    if not priors["relation_counts"][..., 1:].any():
        raise InputError(
            "The data has no relationships to count priors from."
            + " Try --no-require-overlap." * options.require_overlap
        )
    class_names = train_store.vocabulary.objects
    if not options.use_class_vectors:
        priors["class_vectors"] = np.zeros((len(class_names), options.vector_dim), np.float32)
    elif not options.pixels:
        priors["class_vectors"] = load_class_vectors(
            options.class_vectors, class_names, options.vector_dim
        )
    return (
        priors
        | compute_seen_triplets(options.knowledge_dir, train_store)
        | read_adapter_priors(options)
    )


def _count_predicates(priors: Arrays) -> np.ndarray:
    return PairTable.from_priors(priors, "relation_counts").rows[:, 1:].sum(axis=0)


def create_debiaser(priors: Arrays, strength: float) -> Debiaser:
    return Debiaser(_count_predicates(priors), strength)


def compute_predicate_weights(priors: Arrays, exponent: float) -> np.ndarray:
    """Returns `(1 + num_predicates,)` loss weights: inverse frequencies raised to `exponent`.

    The background and the most frequent predicate have weight 1.
    """
    counts = np.maximum(_count_predicates(priors), 1)
    return np.insert((counts.max() / counts) ** exponent, 0, 1).astype(np.float32)


def compute_predicate_prior(priors: Arrays, min_count: int = 1) -> PairTable:
    table = PairTable.from_priors(priors, "relation_counts")
    counts = table.rows.copy()
    # Unlike `< min_count`, this comparison keeps fractional counts when `min_count` is 1.
    counts[:, 1:][counts[:, 1:] <= min_count - 1] = 0
    totals = np.maximum(counts.sum(axis=1, keepdims=True), 1e-12)
    return table.with_rows((counts / totals).astype(np.float32))


def compute_routing_tables(options: Options, priors: Arrays | None) -> tuple[np.ndarray, PairTable]:
    """Returns the co-occurrence table and the predicate prior. A disabled table is uniform."""
    class_count, predicate_count = options.num_objects + 1, options.num_predicates + 1
    cooccurrence = np.full((class_count, class_count), 1 / class_count, np.float32)
    prior = PairTable(
        np.zeros((class_count, class_count), np.int32),
        np.full((1, predicate_count), 1 / predicate_count, np.float32),
    )
    return (
        priors["cooccurrence"] if priors and options.use_obj_knowledge else cooccurrence,
        compute_predicate_prior(priors, options.prior_min_count)
        if priors and options.use_rel_knowledge
        else prior,
    )
