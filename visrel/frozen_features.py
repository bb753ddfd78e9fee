"""Loads the per-image outputs of frozen layers from the run's cache, or computes them."""

import hashlib
import threading
from collections.abc import Callable, Container, Iterator
from typing import Any

import keras
import numpy as np

from data.common.parallel import map_with_prefetch
from data.sequence import Arrays
from data.store import Store
from visrel.cache import FeatureCache
from visrel.layers.graph import describe_architecture
from visrel.model_definition import Run
from visrel.variants import get_variant


def compute_weights_digest(model: keras.Model) -> str:
    digest = hashlib.sha256()
    for weight in model.weights:
        digest.update(weight.numpy().tobytes())
    return digest.hexdigest()


def _compute_backbone_digest(run: Run[Any]) -> str:
    digest = compute_weights_digest(run.backbone)
    if get_variant(run.options).backbone:
        # The same weights may follow other preprocessing.
        digest += repr((run.options.variant, describe_architecture(run.backbone)))
    return digest


def read_pixels(store: Store, index: int, flipped: bool = False) -> np.ndarray:
    """Returns `(height, width, 3)` uint8 pixels, flipped horizontally if `flipped` is True."""
    return np.asarray(store.read_image(index))[:, :: -1 if flipped else 1]


def create_feature_loader(
    run: Run[Any],
    store: Store,
    cache_key: tuple[object, ...],
    compute_features: Callable[[int, np.ndarray], Arrays],
    flipped: bool = False,
    required_keys: Container[str] | None = None,
) -> Callable[[int], Arrays]:
    """Returns a function from an image's index to `compute_features(index, pixels)`.

    Args:
        cache_key: everything that the result depends on, except the data, the backbone's weights
            and its precision.
        required_keys: the arrays to read from the cache. The default is all of them.
    """
    digest = run.get_or_create_resource(_compute_backbone_digest) if run.cache else None
    full_key = cache_key, digest, run.options.precision
    return _create_loader(run.cache, store, full_key, compute_features, flipped, required_keys)


def create_resized_image_loader(
    run: Run[Any],
    store: Store,
    cache_key: tuple[object, ...],
    compute_features: Callable[[int, np.ndarray], Arrays],
    flipped: bool = False,
) -> Callable[[int], Arrays]:
    """Like `create_feature_loader`, for a trainable backbone: `compute_features` only resizes.

    The result is cached only for the small backbone, whose training step is faster than decoding.
    """
    cache = run.cache if run.options.cnn == "small" else None
    return _create_loader(cache, store, ("resized", cache_key), compute_features, flipped)


def create_uncached_loader(
    store: Store, compute_features: Callable[[int, np.ndarray], Arrays], flipped: bool = False
) -> Callable[[int], Arrays]:
    """Returns a function from an image's index to `compute_features(index, pixels)`."""
    # Prefetching threads decode concurrently, but concurrent networks would multiply peak memory.
    lock = threading.Lock()

    def load_features(index: int) -> Arrays:
        pixels = read_pixels(store, index, flipped)
        with lock:
            return compute_features(index, pixels)

    return load_features


def _create_loader(
    cache: FeatureCache | None,
    store: Store,
    cache_key: object,
    compute_features: Callable[[int, np.ndarray], Arrays],
    flipped: bool,
    required_keys: Container[str] | None = None,
) -> Callable[[int], Arrays]:
    store.require_images()
    if not cache:
        return create_uncached_loader(store, compute_features, flipped)

    def compute_all_features() -> Iterator[Arrays]:
        decoded_images = map_with_prefetch(
            lambda index: read_pixels(store, index, flipped), range(len(store))
        )
        return (compute_features(index, pixels) for index, pixels in enumerate(decoded_images))

    features = cache.get_or_compute_features(store, (cache_key, flipped), compute_all_features)
    return lambda index: features.read_arrays(index, required_keys)
