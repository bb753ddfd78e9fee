"""Detects files whose boxes are not in the coordinates that their format defines."""

import numpy as np

from data import boxes as geometry
from data.errors import InputError

# Valid files have a few boxes outside their images, which are clipped. These limits separate such
# outliers from an error in the entire file.
_MIN_INVALID_BOX_COUNT = 2
_MAX_MISPLACED_FRACTION = 0.5
_MIN_CORNER_LIKE_FRACTION = 0.9
_MIN_OVERFLOW_FRACTION = 0.1


class BoxValidator:
    """Accumulates statistics of unclipped boxes, one image at a time.

    Args:
        source: the file that error messages name.
        detect_corners: whether the reader assumed that a box is `x, y, width, height`.
    """

    def __init__(self, source: object, detect_corners: bool = False) -> None:
        self._source, self._detect_corners = source, detect_corners
        self._box_count = self._misplaced_count = self._corner_like_count = 0
        self._overflow_count = 0
        self._first_misplaced_image = ""

    def add_boxes(self, boxes: np.ndarray, image_size: tuple[int, int], image_name: str) -> None:
        """Raises `InputError` if the `(num_boxes, 4)` boxes are fractions of `(width, height)`."""
        # A placeholder such as [0, 0, 1, 1] is in pixels, and an empty box is dropped anyway.
        if (
            geometry.has_fractional_scale(boxes, image_size)
            and (boxes[~geometry.is_empty(boxes)] % 1).any()
        ):
            geometry.validate_box_scale(boxes, image_size, f"{self._source}, at {image_name}")
        self._box_count += len(boxes)
        top_left, bottom_right = boxes[:, :2], boxes[:, 2:]
        if self._detect_corners:
            as_corners = np.concatenate([top_left, bottom_right - top_left], axis=1)
            is_invalid = geometry.is_empty(as_corners) | geometry.is_overflowing(
                as_corners, image_size
            )
            self._corner_like_count += int((~is_invalid).sum())
        if overflow_count := int(geometry.is_overflowing(boxes, image_size).sum()):
            self._overflow_count += overflow_count
            is_misplaced = ((top_left + bottom_right) / 2 > image_size).any(axis=1)
            self._misplaced_count += int(is_misplaced.sum())
            if is_misplaced.any() and not self._first_misplaced_image:
                self._first_misplaced_image = f"{image_name} ({image_size[0]}x{image_size[1]})"

    def validate_totals(self) -> None:
        """Raises `InputError` if the boxes of all added images have a systematic error."""
        if self._corner_like_count >= _MIN_CORNER_LIKE_FRACTION * self._box_count and (
            self._is_frequent(self._overflow_count, _MIN_OVERFLOW_FRACTION)
        ):
            raise InputError(
                f"{self._source}: the boxes look like corners, [x1, y1, x2, y2]. As [x, y, width, "
                f"height], {self._overflow_count:,} of {self._box_count:,} extend beyond their "
                "images. Add --bbox-format xyxy to read corners, or --bbox-format xywh to clip "
                "the boxes."
            )
        if self._is_frequent(self._misplaced_count, _MAX_MISPLACED_FRACTION):
            raise InputError(
                f"{self._source}: {self._misplaced_count:,} of {self._box_count:,} boxes are "
                f"centered outside their images, such as {self._first_misplaced_image}. "
                "If the images were resized, scale the boxes by the same factor."
            )

    def _is_frequent(self, count: int, max_fraction: float) -> bool:
        return count >= _MIN_INVALID_BOX_COUNT and count > max_fraction * self._box_count
