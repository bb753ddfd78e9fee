"""Builds training batches from each image's annotated pairs and, optionally, unannotated ones."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from data.augmentation import HorizontalFlip
from data.boxes import list_ordered_pairs
from data.scene import Scene
from data.sequence import Arrays, Example, create_batch_sampler
from data.store import Store
from dsr.config import Options
from dsr.inference import PairScorer, resize_input_image
from dsr.losses import LOSSES
from dsr.priors import compute_predicate_prior, get_triplet_counts
from dsr.relatedness import MAX_UNANNOTATED_PAIRS
from visrel.frozen_features import create_feature_loader, create_resized_image_loader
from visrel.knowledge.pair_table import PairTable
from visrel.knowledge.priors import count_triplets, remap_scenes
from visrel.model_definition import Run, TrainingTask


def get_annotated_pairs(scene: Scene) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct `(num_pairs, 2)` pairs, and the index of each relation's pair.

    The pairs are in order of first occurrence.
    """
    pair_indices: dict[tuple[int, ...], int] = {}
    indices = [
        pair_indices.setdefault(tuple(pair), len(pair_indices))
        for pair in scene.relations[:, ::2].tolist()
    ]
    return np.array(list(pair_indices), np.int32).reshape(-1, 2), np.array(indices, int)


def sample_training_pairs(
    scene: Scene, max_unannotated: int, rng: np.random.Generator
) -> np.ndarray:
    """Returns the annotated pairs, followed by up to `max_unannotated` unannotated pairs."""
    pairs, _ = get_annotated_pairs(scene)
    if not max_unannotated:
        return pairs
    is_annotated = np.zeros((len(scene.boxes),) * 2, bool)
    is_annotated[*pairs.T] = True
    all_pairs = list_ordered_pairs(len(scene.boxes))
    unannotated_pairs = all_pairs[~is_annotated[*all_pairs.T]]
    sampled_indices = rng.permutation(len(unannotated_pairs))[:max_unannotated]
    return np.concatenate([pairs, unannotated_pairs[sampled_indices]])


def create_appearance_loader(
    run: Run[Options], store: Store, max_unannotated: int
) -> Callable[[int], Arrays]:
    """Returns a loader of an image's `pairs`, `box_features` and `union_features`.

    The unannotated pairs are sampled once per image, so that `run.cache` can store their features.
    """
    options = run.options
    scorer = run.get_or_create_resource(PairScorer)

    def compute_features(index: int, pixels: np.ndarray) -> Arrays:
        pairs = sample_training_pairs(store[index], max_unannotated, np.random.default_rng(index))
        features = scorer.compute_appearance_features(pixels, store[index].boxes, pairs)
        return {"pairs": pairs} | features

    cache_key = "dsr", options.short_side, options.long_side, max_unannotated
    return create_feature_loader(run, store, cache_key, compute_features)


def _create_image_loader(run: Run[Options], store: Store) -> Callable[[int], Arrays]:
    options = run.options

    def resize_pixels(_: int, pixels: np.ndarray) -> Arrays:
        return {"image": resize_input_image(pixels, options).numpy()}

    cache_key = "dsr", options.short_side, options.long_side
    return create_resized_image_loader(run, store, cache_key, resize_pixels)


def get_scene_inputs(run: Run[Options], scene: Scene) -> tuple[Arrays, Arrays]:
    """Returns the per-image and the per-box model inputs that come from the annotations."""
    image_size = np.array([scene.width, scene.height], np.float32)
    box_inputs = {"boxes": scene.boxes, "vectors": run.priors["class_vectors"][scene.labels]}
    return {"size": image_size}, box_inputs


def compute_pair_targets(scene: Scene, pairs: np.ndarray, margin_table: PairTable) -> np.ndarray:
    """Returns the `(num_pairs, 2, num_predicates)` targets that `dsr.losses` describes.

    `pairs` must start with the annotated pairs.
    """
    margins = margin_table[*scene.labels[pairs].T]
    annotated_mask = np.zeros_like(margins)
    annotated_mask[get_annotated_pairs(scene)[1], scene.relations[:, 1]] = 1
    return np.stack([annotated_mask, margins], axis=1).astype(np.float32)


def _collect_scenes(
    run: Run[Options], store: Store
) -> tuple[Sequence[Scene] | Store, list[int], list[np.ndarray]]:
    """Appends the scenes of `--extra-data-dirs` to those of `store`.

    Returns:
        The scenes; the index of each scene's extra split, or -1; and, for each split starting with
        `store`, a mask of the predicates that it never uses. It has no negatives for those.
    """
    if not run.options.extra_splits:
        return store, [], []
    extra_stores = map(Store, run.options.extra_data_dirs)
    splits = [list(store), *(list(remap_scenes(extra, run.vocabulary)) for extra in extra_stores)]
    sources = [index - 1 for index, scenes in enumerate(splits) for _ in scenes]
    masks = [~count_triplets(scenes, run.vocabulary).rows.any(axis=0) for scenes in splits]
    return list(itertools.chain(*splits)), sources, masks


def build_training_task(run: Run[Options], store: Store) -> TrainingTask:
    options = run.options
    scenes, sources, unused_predicate_masks = _collect_scenes(run, store)
    scene_indices = [
        index for index, scene in enumerate(scenes) if len(scene.boxes) > 1 and len(scene.relations)
    ]
    is_frozen = options.pixels and not options.trains_backbone
    reads_images = options.pixels and run.is_fitted_on_pixels
    load_features = (
        create_appearance_loader(run, store, options.unannotated_pairs)
        if is_frozen and not reads_images
        else None
    )
    prior = compute_predicate_prior(get_triplet_counts(run.priors), options.prior_smoothing)
    margin_table = prior.with_rows(options.prior_margin * prior.rows)
    horizontal_flip = HorizontalFlip(run.vocabulary, options.mirror, scenes)
    load_image = _create_image_loader(run, store) if reads_images else None

    def load_example(index: int, rng: np.random.Generator) -> Example:
        scene, _ = horizontal_flip.flip_randomly(scenes[index], rng)
        fixed_inputs, row_inputs = get_scene_inputs(run, scene)
        if load_features:
            row_inputs |= load_features(index)
        else:
            # With a frozen backbone, these are the pairs that `create_appearance_loader` samples.
            pair_rng = np.random.default_rng(index) if is_frozen else rng
            row_inputs["pairs"] = sample_training_pairs(scene, options.unannotated_pairs, pair_rng)
        spatial_inputs = load_image(index) if load_image else {}
        pair_count = len(row_inputs["pairs"])
        # The ranking loss compares scores within an image, so it weights all images equally. The
        # sigmoid loss weights all pairs equally.
        pair_weight = 1 / pair_count if options.loss == "ranking" else 1
        weights = {"scores": np.full(pair_count, pair_weight, np.float32)}
        targets = {"scores": compute_pair_targets(scene, row_inputs["pairs"], margin_table)}
        if options.extra_splits:
            row_inputs["sources"] = np.full(pair_count, sources[index], np.int32)
            targets["scores"][:, 0, unused_predicate_masks[sources[index] + 1]] = -1
        if options.relatedness:
            pairs = sample_training_pairs(scene, MAX_UNANNOTATED_PAIRS, rng)
            is_related = np.arange(len(pairs)) < len(get_annotated_pairs(scene)[0])
            row_inputs["candidate_pairs"] = pairs
            targets["relatedness"] = is_related.astype(np.float32).reshape(-1, 1, 1)
            weights["relatedness"] = np.ones(len(pairs), np.float32)
        return Example(fixed_inputs, row_inputs, targets, weights, spatial_inputs)

    model = run.fitted_model
    sample_batches = create_batch_sampler(scene_indices, options.batch_size, options.shuffle)
    losses = {"scores": LOSSES[options.loss], "relatedness": LOSSES["sigmoid"]}
    return TrainingTask(
        model, {name: losses[name] for name in model.output}, sample_batches, load_example
    )
