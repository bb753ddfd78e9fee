"""Validates the images and boxes that callers pass to a predictor."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from data import images
from data.boxes import validate_box_scale
from data.common.files import read_bytes
from data.detections import Detections
from data.errors import InputError
from data.formats.names import read_names
from visrel.results import InputImage

type ImageLike = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | InputImage
"""A path, an encoded image, a PIL image, or a `(height, width[, channels])` uint8 RGB array."""


def load_input_image(image: ImageLike) -> InputImage:
    """Returns `image` in RGB, with its EXIF orientation applied. The argument is not modified."""
    match image:
        case InputImage():
            return image
        case str() | os.PathLike():
            return decode_image_file(read_bytes(Path(image)), Path(image))
        case bytes() | bytearray() | memoryview():
            return InputImage(images.decode_image(bytes(image), "The image", upright=True))
        case Image.Image():
            return InputImage(images.convert_to_upright_rgb(image, "The image"))
    if not hasattr(image, "__array__"):
        raise InputError(
            f"image has type {type(image).__name__}. Expected a path, bytes, a PIL image or an "
            "array."
        )
    return load_input_image(_convert_array(np.asarray(image)))


def decode_image_file(encoded: bytes, path: Path) -> InputImage:
    return InputImage(images.decode_image(encoded, path, upright=True), str(path))


def _convert_array(pixels: np.ndarray) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    has_valid_shape = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (3, 4))
    # A float array could range from 0 to 1 or from 0 to 255.
    if pixels.dtype != np.uint8 or not has_valid_shape or not pixels.size:
        raise InputError(
            f"The image array has dtype {pixels.dtype} and shape {pixels.shape}. Expected uint8 "
            "values with shape (height, width) or (height, width, 1, 3 or 4), in RGB order."
        )
    return Image.fromarray(pixels)


def convert_to_detections(
    boxes: ArrayLike, names: Sequence[str] | None = None, scores: ArrayLike | None = None
) -> Detections:
    """Converts `(num_boxes, 4)` boxes. `names` default to "", and `scores` to 1."""
    box_array = _convert_numbers(boxes, "boxes")
    if box_array.shape != (0,) and box_array.shape[1:] != (4,):
        raise InputError(f"boxes has shape {box_array.shape}. Expected (num_boxes, 4).")
    box_count = len(box_array)
    name_list = [""] * box_count if names is None else convert_names(names, "names")
    score_array = np.ones(box_count) if scores is None else _convert_numbers(scores, "scores")
    for parameter, shape in (("names", (len(name_list),)), ("scores", score_array.shape)):
        if shape != (box_count,):
            raise InputError(f"{parameter} has shape {shape}, but there are {box_count} boxes.")
    if ((score_array < 0) | (score_array > 1)).any():
        raise InputError("scores must be between 0 and 1.")
    return Detections.from_rows(zip(box_array, name_list, score_array, strict=True))


def convert_names(names: Sequence[str], parameter: str) -> list[str]:
    """Returns `names` as a list. `parameter` identifies the argument in the error message."""
    if isinstance(names, str) or not np.iterable(names):
        raise InputError(f"{parameter} is {names!r}. Expected a list of strings.")
    name_list = list(names)
    if invalid_names := [name for name in name_list if not isinstance(name, str)]:
        raise InputError(f"{parameter} contains {invalid_names[0]!r}. Expected only strings.")
    return list(map(str, name_list))


def read_class_flag(entries: Sequence[str]) -> list[str]:
    """Expands the values of `--classes`: comma-separated names, or .txt and .json files."""
    return [
        name
        for entry in entries
        for name in (
            read_names(Path(entry), "class")
            if Path(entry).suffix.lower() in (".txt", ".json")
            else entry.split(",")
        )
    ]


def _convert_numbers(values: ArrayLike, parameter: str) -> np.ndarray:
    try:
        array = np.asarray(values, np.float32)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{parameter} is not an array of numbers: {error}") from error
    if not np.isfinite(array).all():
        raise InputError(f"{parameter} contains a value that is not finite.")
    return array


def validate_boxes_in_image(detections: Detections, image: InputImage) -> Detections:
    """Clips the boxes to the image. Raises `InputError` if one is empty or not in pixels."""
    width, height = image.content.size
    clipped = detections.clip_to_image(width, height)
    if len(clipped.boxes) < len(detections.boxes):
        raise InputError(
            f"{image.description} is {width}x{height}, and one of its boxes is empty, inverted or "
            "outside. Boxes are [x1, y1, x2, y2] in the pixels of the upright image."
        )
    validate_box_scale(detections.boxes, (width, height), image.description)
    return clipped
