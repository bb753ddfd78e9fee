"""Builds training batches of images with all their boxes, optionally flipped horizontally."""

from collections.abc import Callable, Collection

import numpy as np

from data.augmentation import HorizontalFlip, flip_boxes
from data.sequence import Arrays, Example, create_batch_sampler
from data.store import Store
from reasoning.config import Options
from reasoning.inference import RegionClassifier, compute_model_inputs
from reasoning.losses import build_losses
from reasoning.token_matching import OpenClassifier
from visrel.frozen_features import (
    create_feature_loader,
    create_resized_image_loader,
    create_uncached_loader,
)
from visrel.inference.tracing import BOXES, PIXELS, trace_function
from visrel.model_definition import Run, TrainingTask

PER_IMAGE_INPUTS = ("grid", "class_ids")
"""The inputs of the head that do not have one row per box."""


def _load_boxes(store: Store, index: int, flipped: bool) -> np.ndarray:
    scene = store[index]
    return flip_boxes(scene.boxes, scene.width) if flipped else scene.boxes


def create_head_input_loader(
    run: Run[Options], store: Store, flipped: bool = False
) -> Callable[[int], Arrays]:
    """Maps an image index to `compute_region_features`, cached if the backbone is frozen."""
    options = run.options
    if options.open_vocabulary:
        return run.get_or_create_resource(OpenClassifier).create_input_loader(store)
    classifier = run.get_or_create_resource(RegionClassifier)

    def compute_features(index: int, pixels: np.ndarray) -> Arrays:
        return classifier.compute_region_features(pixels, _load_boxes(store, index, flipped))

    if options.trains_backbone:
        return create_uncached_loader(store, compute_features, flipped)
    cache_key = "regions", options.short_side, options.long_side, options.crop_size
    return create_feature_loader(
        run, store, cache_key, compute_features, flipped, required_keys=run.head.input
    )


def _create_model_input_loader(
    run: Run[Options], store: Store, flipped: bool
) -> Callable[[int], Arrays]:
    """Maps an image index to `compute_model_inputs`."""
    options = run.options
    resize_inputs = trace_function(
        lambda *tensors: compute_model_inputs(options, *tensors), PIXELS, BOXES
    )

    def compute_inputs(index: int, pixels: np.ndarray) -> Arrays:
        return resize_inputs(pixels, _load_boxes(store, index, flipped))

    cache_key = "regions", options.short_side, options.long_side
    return create_resized_image_loader(run, store, cache_key, compute_inputs, flipped)


def create_example(inputs: Arrays, labels: np.ndarray, output_names: Collection[str]) -> Example:
    """Weights the `(num_boxes,)` class ids so that each image contributes equally to the loss."""
    row_inputs = dict(inputs)
    fixed_inputs = {name: row_inputs.pop(name) for name in PER_IMAGE_INPUTS if name in inputs}
    spatial_inputs = {name: row_inputs.pop(name) for name in ["image"] if name in inputs}
    targets = dict.fromkeys(output_names, labels + 1)
    weights = dict.fromkeys(output_names, np.full(len(labels), 1 / len(labels), np.float32))
    return Example(fixed_inputs, row_inputs, targets, weights, spatial_inputs)


def build_training_task(run: Run[Options], store: Store) -> TrainingTask:
    options = run.options
    flip = HorizontalFlip(run.vocabulary, options.mirror)
    reads_images = run.is_fitted_on_pixels and not options.open_vocabulary
    create_loader = _create_model_input_loader if reads_images else create_head_input_loader
    loaders = [create_loader(run, store, flipped) for flipped in flip.flip_variants]
    losses = build_losses(options)

    def load_example(index: int, rng: np.random.Generator) -> Example:
        scene, flipped = flip.flip_randomly(store[index], rng)
        return create_example(loaders[flipped](index), scene.labels, losses)

    nonempty_indices = [index for index, scene in enumerate(store) if len(scene.boxes)]
    sample_batches = create_batch_sampler(nonempty_indices, options.batch_size)
    return TrainingTask(run.fitted_model, losses, sample_batches, load_example)
