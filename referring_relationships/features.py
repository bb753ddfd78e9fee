"""Loaders for the resized images of a split, and for their backbone features."""

from collections.abc import Callable

import numpy as np
from PIL import Image

from data import images
from data.sequence import Arrays
from data.store import Store
from referring_relationships.candidates import BoxPairLocator
from referring_relationships.config import Options
from referring_relationships.inference import HeatmapModel
from visrel.frozen_features import create_feature_loader, create_resized_image_loader
from visrel.model_definition import Run


def resize_input_image(pixels: np.ndarray, options: Options) -> np.ndarray:
    return images.resize_to_square(Image.fromarray(pixels), options.input_dim)


def create_image_loader(
    run: Run[Options], store: Store, is_flipped: bool = False
) -> Callable[[int], Arrays]:
    """Returns a loader of the `(input_dim, input_dim, 3)` `image`, for a trainable backbone."""
    options = run.options

    def compute_inputs(_: int, pixels: np.ndarray) -> Arrays:
        return {"image": resize_input_image(pixels, options)}

    recipe = "square", options.input_dim
    return create_resized_image_loader(run, store, recipe, compute_inputs, is_flipped)


def create_backbone_feature_loader(
    run: Run[Options], store: Store, is_flipped: bool = False
) -> Callable[[int], Arrays]:
    """Returns a loader of `(size, size, channels)` `features`, cached if the backbone is frozen.

    For `--model box-pairs`, it loads the inputs of the scene's queries instead.
    """
    options = run.options
    if options.open_vocabulary:
        return run.get_or_create_resource(BoxPairLocator).create_input_loader(store)
    model = run.get_or_create_resource(HeatmapModel)

    def extract_features(image: np.ndarray) -> Arrays:
        return {"features": model.call_backbone({"image": image[None]})["features"][0]}

    def resize_and_extract_features(_: int, pixels: np.ndarray) -> Arrays:
        return extract_features(resize_input_image(pixels, options))

    if options.trains_backbone:
        load_image = create_image_loader(run, store, is_flipped)
        return lambda index: extract_features(load_image(index)["image"])
    recipe = "square", options.input_dim, options.feature_layer, options.released_backbone
    return create_feature_loader(run, store, recipe, resize_and_extract_features, is_flipped)
