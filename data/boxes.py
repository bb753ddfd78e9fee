"""Box geometry. A box is `(x1, y1, x2, y2)` in pixels, on the last axis; leading axes broadcast."""

import numpy as np

from data.errors import InputError

# Fractional coordinates from a detector may overshoot the range 0 to 1 slightly.
MAX_FRACTIONAL_COORDINATE = 1.5
# In an image whose longer side is shorter than this, pixel coordinates are as small as fractions.
MIN_IMAGE_SIZE_FOR_FRACTION_CHECK = 8
# A coordinate beyond this multiple of the image's width or height belongs to a larger image.
MAX_COORDINATE_TO_SIZE_RATIO = 1.5
# Labeling tools round coordinates, so a valid box may exceed its image by this many pixels.
_OVERFLOW_TOLERANCE = 2


def clip_boxes(boxes: np.ndarray, width: float, height: float) -> np.ndarray:
    return np.clip(boxes, 0, np.array([width, height, width, height], boxes.dtype))


def is_empty(boxes: np.ndarray) -> np.ndarray:
    """Returns True for boxes that are inverted or have no area."""
    return np.any(boxes[..., 2:] <= boxes[..., :2], axis=-1)


def is_overflowing(boxes: np.ndarray, image_size: tuple[int, int]) -> np.ndarray:
    """Returns True for boxes that extend beyond the right or bottom edge of `(width, height)`."""
    return np.any(boxes[..., 2:] - _OVERFLOW_TOLERANCE > image_size, axis=-1)


def compute_union_boxes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the smallest box that encloses both `first` and `second`."""
    corners = np.minimum(first, second)[..., :2], np.maximum(first, second)[..., 2:]
    return np.concatenate(corners, axis=-1)


def compute_area(boxes: np.ndarray) -> np.ndarray:
    """Returns pixel counts with inclusive edges, as the VRD and Visual Genome evaluators do."""
    extents = np.maximum(boxes[..., 2:] - boxes[..., :2] + 1, 0)
    return extents[..., 0] * extents[..., 1]


def _compute_intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    corners = np.maximum(first, second)[..., :2], np.minimum(first, second)[..., 2:]
    return compute_area(np.concatenate(corners, axis=-1))


def compute_coverage(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the fraction of the area of `first` that is inside `second`."""
    return _compute_intersection(first, second) / np.maximum(compute_area(first), 1e-12)


def compute_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the intersection over union, with areas from `compute_area`."""
    intersection = _compute_intersection(first, second)
    union = compute_area(first) + compute_area(second) - intersection
    return intersection / np.maximum(union, 1e-12)


def list_ordered_pairs(count: int) -> np.ndarray:
    """Returns the `(count * (count - 1), 2)` pairs of distinct indices, in row-major order."""
    return np.argwhere(~np.eye(count, dtype=bool)).astype(np.int32)


def convert_xywh_to_xyxy(boxes: np.ndarray) -> np.ndarray:
    """Converts COCO's `x, y, width, height` to `x1, y1, x2, y2`."""
    return np.concatenate([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], axis=-1)


def has_fractional_scale(boxes: np.ndarray, image_size: tuple[int, int]) -> bool:
    """Returns whether all `(num_boxes, 4)` boxes look like fractions of `(width, height)`."""
    return bool(
        max(image_size) >= MIN_IMAGE_SIZE_FOR_FRACTION_CHECK
        and 0 < np.abs(boxes).max(initial=0) <= MAX_FRACTIONAL_COORDINATE
    )


def has_excessive_scale(boxes: np.ndarray, image_size: tuple[int, int]) -> bool:
    """Returns whether any of the `(num_boxes, 4)` boxes extends far beyond `(width, height)`."""
    return bool((boxes > MAX_COORDINATE_TO_SIZE_RATIO * np.tile(image_size, 2)).any())


def validate_box_scale(boxes: np.ndarray, image_size: tuple[int, int], source: object) -> None:
    """Raises `InputError` if the boxes of one image cannot be in that image's pixels.

    Args:
        boxes: `(num_boxes, 4)` `x1, y1, x2, y2`, before clipping. May be empty.
        image_size: `(width, height)`. A size of 0 is unknown, and skips the validation.
        source: the file or image that the error message names.
    """
    width, height = image_size
    if has_fractional_scale(boxes, image_size):
        raise InputError(
            f"{source}: the boxes look like fractions of the image size, because no coordinate "
            f"exceeds {boxes.max():g}. Convert them to pixels of the {width}x{height} image."
        )
    if width and height and has_excessive_scale(boxes, image_size):
        raise InputError(
            f"{source}: the boxes extend to x={boxes[:, ::2].max():g}, y={boxes[:, 1::2].max():g}, "
            f"far beyond the {width}x{height} image. Convert them to pixels of this image."
        )
