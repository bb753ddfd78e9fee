"""Synthetic scenes of identical gray circles, whose class is the color of a related square."""

from collections.abc import Iterator

import numpy as np

from data.scene import Scene
from data.synthetic.shapes import COLORS, IMAGE_SIZE, render_scene
from data.vocabulary import Vocabulary

VOCABULARY = Vocabulary.from_names(
    [f"{color} square" for color in COLORS] + [f"circle of {color}" for color in COLORS],
    ["named after"],
)

_BOX_SIZE = 22
_NEAR_GAP_RANGE = 34, 41
_MIN_FAR_GAP = 140
_GRAY = 110, 110, 110


def generate_scenes(
    count: int, seed: int, split: str, is_far: bool
) -> Iterator[tuple[Scene, bytes]]:
    """Yields scenes and their PNG images.

    If `is_far`, a scene has one square, and two circles along the opposite image edge. Otherwise,
    it has two square-circle pairs along opposite edges.
    """
    rng = np.random.default_rng([seed, *split.encode()])
    class_styles = [(fill, "square") for fill in COLORS.values()]
    class_styles += [(_GRAY, "circle")] * len(COLORS)
    for index in range(count):
        corners, square_indices = _sample_far_layout(rng) if is_far else _sample_near_layout(rng)
        if rng.random() < 0.5:
            corners = corners[:, ::-1]
        corners = np.where(rng.random(2) < 0.5, IMAGE_SIZE - _BOX_SIZE - corners, corners)
        color_ids = rng.integers(len(COLORS), size=len(square_indices))[square_indices]
        box_indices = np.arange(len(square_indices))
        is_circle = square_indices != box_indices
        scene = Scene.from_lists(
            f"{split}_{index:06d}.png",
            (IMAGE_SIZE, IMAGE_SIZE),
            np.hstack([corners, corners + _BOX_SIZE]),
            color_ids + len(COLORS) * is_circle,
            np.stack([box_indices, 0 * square_indices, square_indices], axis=1)[is_circle],
        )
        yield scene, render_scene(scene, class_styles, rng)


def _sample_near_layout(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Returns `(num_boxes, 2)` top-left corners, and the index of each box's related square."""
    corners = []
    for y in (rng.integers(4, 30), IMAGE_SIZE - _BOX_SIZE - rng.integers(4, 30)):
        x_offset = _BOX_SIZE + rng.integers(*_NEAR_GAP_RANGE)
        x = rng.integers(4, IMAGE_SIZE - _BOX_SIZE - x_offset - 4)
        corners += [(x, y), (x + x_offset, y)][:: rng.choice([-1, 1])]
    return np.array(corners), np.array([0, 0, 2, 2])


def _sample_far_layout(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    margin = (IMAGE_SIZE - 2 * _BOX_SIZE - _MIN_FAR_GAP) // 2
    xs = rng.integers(
        [4, 4, IMAGE_SIZE // 2],
        [IMAGE_SIZE - _BOX_SIZE - 4, IMAGE_SIZE // 2 - _BOX_SIZE, IMAGE_SIZE - _BOX_SIZE - 4],
    )
    ys = rng.integers(4, margin, 3)
    ys[1:] = IMAGE_SIZE - _BOX_SIZE - ys[1:]
    return np.stack([xs, ys], axis=1), np.array([0, 0, 0])
