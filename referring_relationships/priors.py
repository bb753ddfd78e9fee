"""Priors from the annotations: mean masks, statistical shifts, and the classes to mask."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from scipy.special import expit, logit

from data.augmentation import HorizontalFlip
from data.common.files import read_json
from data.errors import InputError
from data.formats.names import resolve_label_id
from data.scene import Scene
from data.sequence import Arrays
from data.store import Store
from data.vocabulary import LabelMap
from referring_relationships.box_pairs import VECTOR_DIM
from referring_relationships.config import Options
from referring_relationships.metrics import compute_mask_iou
from referring_relationships.queries import get_scene_queries
from visrel.detector.owlvit.scorer import read_adapter_priors
from visrel.knowledge.class_vectors import load_class_vectors
from visrel.knowledge.priors import MAX_TABLE_CELLS, get_knowledge_scenes

STATISTICAL_SHIFT_SIZE = 10

_SMOOTHING_PSEUDOCOUNT = 8
_CANDIDATE_THRESHOLDS = np.linspace(0.02, 0.6, 30)
_MAX_CALIBRATION_SCENES = 2000
_ROLE_INDICES = np.arange(2)


def count_priors(options: Options, store: Store) -> Arrays:
    priors = {"class_masks": _compute_class_masks(options, store)}
    scenes = get_knowledge_scenes(options.knowledge_dir, store)
    if options.model == "statistical-shift":
        priors["shifts"] = compute_statistical_shifts(
            scenes, options.num_predicates, options.heatmap_size
        )
    if options.model == "refined":
        flip = HorizontalFlip(store.vocabulary, train_scenes=store)
        priors |= _accumulate_masks(options, scenes, flip)
    if options.open_vocabulary:
        vectors = load_class_vectors("minilm", store.vocabulary.objects, VECTOR_DIM)
        priors |= {"class_vectors": vectors} | read_adapter_priors(options)
    if options.always_drop_file:
        priors["always_hidden"] = read_masked_classes(
            options.always_drop_file, store.vocabulary.objects
        )
    return priors


def read_masked_classes(path: Path, classes: LabelMap) -> np.ndarray:
    entries = read_json(path, list[int | str], "a list of class names or ids")
    return np.array([resolve_label_id(entry, classes) for entry in entries], np.int32)


def compute_statistical_shifts(
    scenes: Iterable[Scene], num_predicates: int, heatmap_size: int
) -> np.ndarray:
    """Returns `(num_predicates, 2, 10, 10)` offset scores: subject to object, then the inverse.

    The score of offset `d` is the mean of d·v / max(|d|, |v|)², where `v` is the displacement from
    the subject's center to the object's.
    """
    size = STATISTICAL_SHIFT_SIZE
    offsets = np.indices((size, size)).transpose(1, 2, 0)[..., ::-1] - size // 2
    sums, counts = np.zeros((num_predicates, size, size)), np.zeros(num_predicates)
    for scene in scenes:
        image_size = np.maximum([scene.width, scene.height], 1)
        centers = (scene.boxes[:, :2] + scene.boxes[:, 2:]) / 2 * heatmap_size / image_size
        subjects, predicates, objects = scene.relations.T
        displacements = (centers[objects] - centers[subjects])[:, None, None]
        max_squared_norms = np.maximum((offsets**2).sum(-1), (displacements**2).sum(-1))
        scores = (offsets * displacements).sum(-1) / np.maximum(max_squared_norms, 1e-12)
        np.add.at(sums, predicates, scores)
        np.add.at(counts, predicates, 1)
    means = sums / np.maximum(counts, 1)[:, None, None]
    return np.stack([means, -means], axis=1).astype(np.float32)


def _accumulate_masks(options: Options, scenes: Iterable[Scene], flip: HorizontalFlip) -> Arrays:
    """Sums and counts masks by role, class and predicate, over `scenes` and their flips."""
    shape = 2, options.num_objects, options.num_predicates
    cell_count = options.heatmap_size**2
    if np.prod(shape) * cell_count > MAX_TABLE_CELLS:
        raise InputError(
            f"--model refined exceeds the limit of {MAX_TABLE_CELLS:,} position table cells with "
            f"{options.num_objects} classes and {options.num_predicates} predicates."
        )
    sums, counts = np.zeros((*shape, cell_count), np.float32), np.zeros(shape, np.float32)
    for scene in scenes:
        for variant in filter(None, (scene, flip(scene))):
            triplets, masks = get_scene_queries(variant, options.heatmap_size)
            indices = _ROLE_INDICES, triplets[:, ::2], triplets[:, 1:2]
            np.add.at(sums, indices, masks)
            np.add.at(counts, indices, 1)
    return {"mask_sums": sums, "mask_counts": counts}


def compute_position_tables(options: Options, priors: Arrays | None) -> Arrays:
    """Computes the log odds that a cell belongs to the subject or to the object.

    Each table is smoothed toward the more general ones, which dominate where counts are low.

    Returns:
        by_class: `(2, num_classes + 1, size, size)`; the last class is the unknown entity.
        by_predicate: `(2, num_predicates, size, size)`.
        by_both: `(2, num_classes + 1, num_predicates, size, size)`.
    """
    shape, size = (2, options.num_objects, options.num_predicates), options.heatmap_size
    sums = priors["mask_sums"] if priors else np.zeros((*shape, size**2), np.float32)
    counts = (priors["mask_counts"] if priors else np.zeros(shape, np.float32))[..., None]
    sums, counts = (np.pad(array, [(0, 0), (0, 1), (0, 0), (0, 0)]) for array in (sums, counts))

    def compute_log_odds(axes: tuple[int, ...], prior_log_odds: np.ndarray | float) -> np.ndarray:
        total, count = (array.sum(axis=axes, keepdims=True) for array in (sums, counts))
        smoothed_total = total + _SMOOTHING_PSEUDOCOUNT * expit(prior_log_odds)
        return logit(smoothed_total / (count + _SMOOTHING_PSEUDOCOUNT))

    overall = compute_log_odds((1, 2), 0.0)
    by_class, by_predicate = compute_log_odds((2,), overall), compute_log_odds((1,), overall)
    tables = {
        "by_class": by_class[:, :, 0],
        "by_predicate": by_predicate[:, 0],
        "by_both": compute_log_odds((), by_class + by_predicate - overall),
    }
    return {
        name: table.clip(-8, 8).reshape(*table.shape[:-1], size, size)
        for name, table in tables.items()
    }


def _compute_class_masks(options: Options, store: Store) -> np.ndarray:
    """Returns the baseline's `(num_classes, 2, size * size)` heatmaps, as subject and as object.

    Mean masks have low values, so they are rescaled to map their best threshold on `store` to 0.5.
    """
    sums = np.zeros((options.num_objects, 2, options.heatmap_size**2))
    counts = np.zeros((options.num_objects, 2, 1))
    for scene in store:
        triplets, masks = get_scene_queries(scene, options.heatmap_size)
        np.add.at(sums, (triplets[:, ::2], _ROLE_INDICES), masks)
        np.add.at(counts, (triplets[:, ::2], _ROLE_INDICES), 1)
    overall_means = sums.sum(axis=0) / np.maximum(counts.sum(axis=0), 1)
    means = np.where(counts > 0, sums / np.maximum(counts, 1), overall_means)

    iou_sums = np.zeros(len(_CANDIDATE_THRESHOLDS))
    for scene in store.get_subset(0, _MAX_CALIBRATION_SCENES):
        triplets, masks = get_scene_queries(scene, options.heatmap_size)
        heatmaps = get_baseline_heatmaps(means, triplets)
        predicted_masks = heatmaps > _CANDIDATE_THRESHOLDS[:, None, None, None]
        iou_sums += compute_mask_iou(masks, predicted_masks).sum(axis=(1, 2))
    best_threshold = _CANDIDATE_THRESHOLDS[iou_sums.argmax()]
    return np.interp(means, [0, best_threshold, 1], [0, 0.5, 1]).astype(np.float32)


def get_baseline_heatmaps(class_masks: np.ndarray, triplets: np.ndarray) -> np.ndarray:
    """Returns `(num_queries, 2, size * size)` heatmaps for `(num_queries, 3)` triplets."""
    return class_masks[triplets[:, ::2], _ROLE_INDICES]
