"""Training batches of consecutive queries, grouped by image."""

import functools
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from data.augmentation import HorizontalFlip
from data.sequence import Arrays, EpochBatches, Example
from data.store import Store
from referring_relationships.config import Options
from referring_relationships.features import create_backbone_feature_loader, create_image_loader
from referring_relationships.model import QUERY_FIELDS, ROLES, compute_query_loss
from referring_relationships.queries import count_queries, get_scene_queries
from visrel.model_definition import Run, TrainingTask

type BatchItem = tuple[int, slice]
"""An image index, and a slice of that image's queries."""


def split_into_batches(query_counts: Iterable[int], batch_size: int) -> list[list[BatchItem]]:
    """Splits the concatenated queries of all images. Only the last batch may be partial."""
    batches: list[list[BatchItem]] = []
    remaining_capacity = 0
    for image_index, query_count in enumerate(query_counts):
        start = 0
        while start < query_count:
            if not remaining_capacity:
                batches.append([])
                remaining_capacity = batch_size
            slice_length = min(remaining_capacity, query_count - start)
            batches[-1].append((image_index, slice(start, start + slice_length)))
            start += slice_length
            remaining_capacity -= slice_length
    return batches


def get_query_inputs(triplets: np.ndarray) -> Arrays:
    return {field: triplets[:, index] for index, field in enumerate(QUERY_FIELDS)}


def mask_query_entities(
    triplets: np.ndarray,
    unknown_id: int,
    mask_rates: tuple[float, float],
    masked_classes: ArrayLike,
    rng: np.random.Generator,
) -> np.ndarray:
    """Returns a copy of `(num_queries, 3)` triplets with some entities set to `unknown_id`.

    Args:
        mask_rates: the probability of masking a subject, and that of masking an object.
        masked_classes: the class ids that are always masked.
    """
    triplets, entities = triplets.copy(), triplets[:, ::2]
    is_masked = (rng.random(entities.shape) < mask_rates) | np.isin(entities, masked_classes)
    triplets[:, ::2] = np.where(is_masked, unknown_id, entities)
    return triplets


def build_training_task(run: Run[Options], store: Store) -> TrainingTask:
    options = run.options
    batches = split_into_batches(map(count_queries, store), options.batch_size)
    flip = HorizontalFlip(run.vocabulary, options.mirror, store)
    reads_images = run.is_fitted_on_pixels and not options.open_vocabulary
    create_loader = create_image_loader if reads_images else create_backbone_feature_loader
    loaders = [create_loader(run, store, is_flipped) for is_flipped in flip.flip_variants]
    max_steps = options.train_steps_per_epoch if options.train_steps_per_epoch > 0 else None

    def sample_batches(rng: np.random.Generator) -> EpochBatches:
        return [batches[index] for index in rng.permutation(len(batches))[:max_steps]]

    def load_example(item: BatchItem, rng: np.random.Generator) -> Example:
        image_index, rows = item
        scene, is_flipped = flip.flip_randomly(store[image_index], rng)
        triplets, masks = (array[rows] for array in get_scene_queries(scene, options.heatmap_size))
        if options.discovery:
            mask_rates = options.subject_droprate, options.object_droprate
            masked_classes = run.priors.get("always_hidden", ())
            triplets = mask_query_entities(
                triplets, options.num_objects, mask_rates, masked_classes, rng
            )
        fixed_inputs, row_inputs = loaders[is_flipped](image_index), get_query_inputs(triplets)
        if options.open_vocabulary:
            fixed_inputs, row_inputs = {}, {key: array[rows] for key, array in fixed_inputs.items()}
        return Example(
            fixed_inputs,
            row_inputs,
            {role: masks[:, index] for index, role in enumerate(ROLES)},
            dict.fromkeys(ROLES, np.ones(len(triplets), np.float32)),
        )

    model = run.fitted_model
    compute_loss = functools.partial(compute_query_loss, options)
    return TrainingTask(model, dict.fromkeys(ROLES, compute_loss), sample_batches, load_example)
