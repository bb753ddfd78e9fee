"""Builds training batches from ground-truth or detected boxes and a sample of their pairs.

A relation is a row of subject index, predicate id and object index. Predicate ids and class labels
start at 1 here, and 0 is the background.
"""

from collections.abc import Callable

import numpy as np

from data.boxes import compute_iou
from data.scene import Scene
from data.sequence import Arrays, Example, create_batch_sampler
from data.store import Store
from kern.config import Options
from kern.knowledge import compute_predicate_weights, filter_overlapping_relations
from visrel.detector.inference import detect_objects
from visrel.detector.preprocessing import (
    TrainingImageLoader,
    compute_input_scale,
    create_feature_map_loader,
    get_feature_map_spec,
)
from visrel.frozen_features import compute_weights_digest, create_feature_loader
from visrel.inference.tracing import SIZE, get_image_size, trace_function
from visrel.layers.core import Tensor, compute_cross_entropy
from visrel.model_definition import Run, TrainingTask

_MIN_MATCH_IOU = 0.5


def _sample_rows(rows: np.ndarray, max_count: int, rng: np.random.Generator) -> np.ndarray:
    return rows[rng.permutation(len(rows))[:max_count]]


def _sample_relation_pairs(
    foreground: np.ndarray, background_mask: np.ndarray, max_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Returns up to `max_count` relations, of which up to a quarter come from `foreground`.

    The `(num_boxes, num_boxes)` `background_mask` marks the pairs that may get predicate 0.
    """
    foreground = _sample_rows(foreground, max(max_count // 4, 1), rng)
    background_pairs = _sample_rows(np.argwhere(background_mask), max_count - len(foreground), rng)
    return np.concatenate([foreground, np.insert(background_pairs, 1, 0, axis=1)]).astype(np.int32)


def _sample_one_predicate_per_pair(scene: Scene, rng: np.random.Generator) -> np.ndarray:
    relations = rng.permutation(scene.relations) + np.array([0, 1, 0])
    pair_keys = relations[:, 0] * len(scene.boxes) + relations[:, 2]
    return relations[np.unique(pair_keys, return_index=True)[1]]


def sample_ground_truth_pairs(scene: Scene, max_count: int, rng: np.random.Generator) -> np.ndarray:
    """Returns `(num_pairs, 3)` relations between the ground-truth boxes."""
    foreground = _sample_one_predicate_per_pair(scene, rng)
    background_mask = ~np.eye(len(scene.boxes), dtype=bool)
    background_mask[foreground[:, 0], foreground[:, 2]] = False
    return _sample_relation_pairs(foreground, background_mask, max_count, rng)


def sample_detected_pairs(
    scene: Scene, boxes: np.ndarray, max_count: int, require_overlap: bool, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Matches detected `boxes` to the ground truth.

    Returns:
        Their `(num_boxes,)` labels, and `(num_pairs, 3)` relations between them.
    """
    match_iou = compute_iou(boxes[:, None], scene.boxes)
    is_matched = match_iou.max(axis=1) >= _MIN_MATCH_IOU
    labels = np.where(is_matched, scene.labels[match_iou.argmax(axis=1)] + 1, 0)
    match_iou *= (match_iou >= _MIN_MATCH_IOU) & (labels[:, None] == scene.labels + 1)
    pair_iou = compute_iou(boxes[:, None], boxes)
    background_mask = (
        (pair_iou < 1)
        & np.outer(labels, labels).astype(bool)
        & ((pair_iou > 0) | (not require_overlap))
    )
    foreground = []
    for subject_index, predicate_id, object_index in _sample_one_predicate_per_pair(scene, rng):
        weights = np.outer(match_iou[:, subject_index], match_iou[:, object_index]).astype(float)
        np.fill_diagonal(weights, 0)
        if weights.any():
            background_mask &= weights == 0
            flat_index = rng.choice(weights.size, p=weights.ravel() / weights.sum())
            detected_subject, detected_object = divmod(flat_index, len(weights))
            foreground.append((detected_subject, predicate_id, detected_object))
    relations = _sample_relation_pairs(
        np.array(foreground, int).reshape(-1, 3), background_mask, max_count, rng
    )
    return labels.astype(np.int32), relations


def _create_proposal_loader(
    run: Run[Options], store: Store, is_flipped: bool
) -> Callable[[int], Arrays]:
    """Returns a loader of the `boxes` that the frozen detector selects, before box regression."""
    options = run.options
    load_feature_map = create_feature_map_loader(run, store, is_flipped)

    def compute_class_boxes(features: Tensor, image_size: Tensor) -> Tensor:
        scaled_size = image_size * compute_input_scale(options, image_size)
        return detect_objects(run, features, scaled_size).class_boxes

    detect_class_boxes = trace_function(compute_class_boxes, get_feature_map_spec(run), SIZE)

    def compute_proposals(index: int, pixels: np.ndarray) -> Arrays:
        features = load_feature_map(index)["features"]
        return {"boxes": detect_class_boxes(features, get_image_size(pixels))[:, 0]}

    digests = [
        compute_weights_digest(run.get_submodel(name)) for name in ("proposer", "classifier")
    ]
    anchors = options.anchor_sizes, options.anchor_ratios
    cache_key = "proposals", digests, anchors, options.image_size, options.proposals
    return create_feature_loader(run, store, cache_key, compute_proposals, is_flipped)


def build_training_task(run: Run[Options], store: Store) -> TrainingTask:
    options = run.options
    image_loader = TrainingImageLoader(run, store, options.pixels)
    is_sgdet = options.mode == "sgdet"
    proposal_loaders = [
        _create_proposal_loader(run, store, is_flipped)
        for is_flipped in image_loader.horizontal_flip.flip_variants
        if is_sgdet
    ]
    max_pairs = options.pairs or (64 if is_sgdet else 256)
    output_names = list(run.head.output)
    predicate_weights = compute_predicate_weights(run.priors, options.balance)

    def filter_relations(scene: Scene) -> Scene:
        if is_sgdet and options.require_overlap:
            return filter_overlapping_relations(scene)
        return scene

    def load_example(index: int, rng: np.random.Generator) -> Example:
        scene, fixed_inputs, is_flipped = image_loader(index, rng)
        if is_sgdet:
            boxes = proposal_loaders[is_flipped](index)["boxes"]
            labels, relations = sample_detected_pairs(
                filter_relations(scene), boxes, max_pairs, options.require_overlap, rng
            )
        else:
            boxes, labels = scene.boxes, scene.labels + 1
            relations = sample_ground_truth_pairs(scene, max_pairs, rng)
        row_inputs = {"boxes": boxes, "labels": labels, "pairs": relations[:, ::2]}
        if not options.pixels:
            row_inputs["vectors"] = run.priors["class_vectors"][scene.labels]
        all_targets = {"predicate_logits": relations[:, 1], "object_logits": labels}
        targets = {name: all_targets[name] for name in output_names}
        weights = {name: np.ones(len(target), np.float32) for name, target in targets.items()}
        weights["predicate_logits"] = predicate_weights[relations[:, 1]]
        return Example(fixed_inputs, row_inputs, targets, weights)

    scene_indices = [
        index for index, scene in enumerate(store) if len(filter_relations(scene).relations)
    ]
    sample_batches = create_batch_sampler(scene_indices, options.batch_size)
    losses = dict.fromkeys(output_names, compute_cross_entropy)
    return TrainingTask(run.fitted_model, losses, sample_batches, load_example)
