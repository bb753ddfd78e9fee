"""Resizes and pads images to the detector's square input, and computes their feature maps."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from data.augmentation import HorizontalFlip
from data.scene import Scene
from data.sequence import Arrays
from data.store import Store
from visrel.detector.config import RegionOptions
from visrel.frozen_features import (
    create_feature_loader,
    create_resized_image_loader,
    create_uncached_loader,
)
from visrel.inference.tracing import PIXELS, call_unbatched, get_image_size, trace_function
from visrel.layers.core import Tensor
from visrel.model_definition import Run

_PADDING_COLOR = np.array([124, 116, 103], np.float32)


def compute_input_scale(options: RegionOptions, image_size: Tensor) -> Tensor:
    """Returns the scale from an image of `image_size` (width, height) to the square input."""
    return options.image_size / tf.reduce_max(image_size)


def resize_and_pad_image(options: RegionOptions, pixels: Tensor) -> Tensor:
    """Returns `(image_size, image_size, 3)` float32, padded right or below with the mean color."""
    input_size, image_size = options.image_size, get_image_size(pixels)
    resized_size = tf.round(image_size * compute_input_scale(options, image_size))
    resized_shape = tf.maximum(tf.cast(resized_size, tf.int32), 1)[::-1]
    resized = tf.image.resize(pixels, resized_shape, antialias=True) - _PADDING_COLOR
    paddings = [(0, input_size - resized_shape[0]), (0, input_size - resized_shape[1]), (0, 0)]
    padded = tf.pad(resized, paddings) + _PADDING_COLOR
    return tf.ensure_shape(padded, (input_size, input_size, 3))


def compute_feature_map(run: Run[Any], pixels: Tensor) -> Tensor:
    """Maps `(height, width, 3)` pixels to `(map_size, map_size, channels)` features."""
    image = resize_and_pad_image(run.options, pixels)
    return call_unbatched(run.backbone, {"image": image})["features"]


def get_feature_map_spec(run: Run[Any]) -> tf.TensorSpec:
    return tf.TensorSpec(run.backbone.output["features"].shape[1:])


def trace_feature_map(run: Run[Any]) -> Callable[[np.ndarray], np.ndarray]:
    return trace_function(lambda pixels: compute_feature_map(run, pixels), PIXELS)


def create_feature_map_loader(
    run: Run[Any], store: Store, flipped: bool = False
) -> Callable[[int], Arrays]:
    """Returns a function from a scene index to its `features`, cached if the backbone is frozen."""
    compute_features = run.get_or_create_resource(trace_feature_map)

    def compute_inputs(_: int, pixels: np.ndarray) -> Arrays:
        return {"features": compute_features(pixels)}

    if run.options.trains_backbone:
        return create_uncached_loader(store, compute_inputs, flipped)
    cache_key = "framed", run.options.image_size
    return create_feature_loader(run, store, cache_key, compute_inputs, flipped)


def _create_padded_image_loader(
    run: Run[Any], store: Store, flipped: bool = False
) -> Callable[[int], Arrays]:
    preprocess_image = trace_function(
        lambda pixels: {"image": resize_and_pad_image(run.options, pixels)}, PIXELS
    )
    cache_key = "framed", run.options.image_size
    return create_resized_image_loader(
        run, store, cache_key, lambda _, pixels: preprocess_image(pixels), flipped
    )


class TrainingImageLoader:
    """Loads training images with a random horizontal flip, and scales their boxes to the input."""

    def __init__(self, run: Run[Any], store: Store, reads_pixels: bool = True) -> None:
        self._options = options = run.options
        self._store = store
        self.horizontal_flip = HorizontalFlip(run.vocabulary, options.mirror, store)
        create_loader = (
            _create_padded_image_loader if run.is_fitted_on_pixels else create_feature_map_loader
        )
        self._loaders = [
            create_loader(run, store, flipped)
            for flipped in self.horizontal_flip.flip_variants
            if reads_pixels
        ]

    def __call__(self, index: int, rng: np.random.Generator) -> tuple[Scene, Arrays, bool]:
        """Returns the scene, its `size` and `image` or `features`, and whether it is flipped."""
        scene, flipped = self.horizontal_flip.flip_randomly(self._store[index], rng)
        image_size = np.array([scene.width, scene.height], np.float32)
        scale = self._options.image_size / image_size.max()
        image_inputs = self._loaders[flipped](index) if self._loaders else {}
        inputs = {"size": image_size * scale} | image_inputs
        return replace(scene, boxes=scene.boxes * scale), inputs, flipped
