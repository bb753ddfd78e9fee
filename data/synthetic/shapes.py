"""Synthetic CLEVR-style scenes, in which the class alone does not identify an object."""

import io
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image, ImageDraw

from data.scene import Scene
from data.vocabulary import Vocabulary

IMAGE_SIZE = 224
COLORS = {"red": (214, 60, 52), "green": (52, 160, 80), "blue": (56, 100, 220)}
SHAPES = ("circle", "square", "triangle")
PREDICATES = ("left of", "right of", "above", "below")
_CLASSES = list(itertools.product(COLORS, SHAPES))
VOCABULARY = Vocabulary.from_names((f"{color} {shape}" for color, shape in _CLASSES), PREDICATES)

_CLASS_STYLES = [(COLORS[color], shape) for color, shape in _CLASSES]
_CLASSES_PER_SCENE = 3
_RADIUS_RANGE = 13, 20
_NEIGHBOR_DISTANCE = 72


def generate_scenes(count: int, seed: int, split: str) -> Iterator[tuple[Scene, bytes]]:
    """Yields scenes and their PNG images. `seed` and `split` together seed the generator."""
    rng = np.random.default_rng([seed, *split.encode()])
    for index in range(count):
        boxes = _sample_boxes(rng)
        classes = rng.choice(len(_CLASSES), _CLASSES_PER_SCENE, replace=False)
        labels = np.resize(classes, len(boxes))
        name = f"{split}_{index:06d}.png"
        scene = Scene.from_lists(
            name, (IMAGE_SIZE, IMAGE_SIZE), boxes, labels, _compute_neighbor_relations(boxes)
        )
        yield scene, render_scene(scene, _CLASS_STYLES, rng)


def _sample_boxes(rng: np.random.Generator) -> np.ndarray:
    """Returns 6 to 9 disjoint square boxes, as `(num_boxes, 4)`."""
    box_count = rng.integers(6, 10)
    boxes = np.empty((0, 4), int)
    while len(boxes) < box_count:
        radius = rng.integers(*_RADIUS_RANGE)
        center = rng.integers(radius, IMAGE_SIZE - radius, 2)
        box = np.concatenate([center - radius, center + radius])
        gaps = np.maximum(boxes[:, :2] - box[2:], box[:2] - boxes[:, 2:]).max(axis=1)
        if (gaps > 3).all():
            boxes = np.vstack([boxes, box])
    return boxes


def _compute_neighbor_relations(boxes: np.ndarray) -> np.ndarray:
    """Returns `(num_relations, 3)`: each pair of neighbors, labeled by its dominant direction."""
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    dx, dy = (centers[None] - centers[:, None]).transpose(2, 0, 1)
    predicates = np.where(abs(dx) >= abs(dy), np.where(dx > 0, 0, 1), np.where(dy > 0, 2, 3))
    distances = np.hypot(dx, dy)
    subjects, objects = np.nonzero((distances > 0) & (distances < _NEIGHBOR_DISTANCE))
    return np.stack([subjects, predicates[subjects, objects], objects], axis=1)


def render_scene(
    scene: Scene, class_styles: Sequence[tuple[tuple[int, int, int], str]], rng: np.random.Generator
) -> bytes:
    """Renders `scene` as PNG. `class_styles` contains the color and shape of each class."""
    gray_level = int(rng.integers(200, 240))
    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), (gray_level, gray_level, gray_level))
    draw = ImageDraw.Draw(image)
    for (x1, y1, x2, y2), label in zip(scene.boxes.tolist(), scene.labels, strict=True):
        color, shape = class_styles[label]
        fill = tuple((color + rng.integers(-20, 21, 3)).tolist())
        if shape == "circle":
            draw.ellipse((x1, y1, x2, y2), fill)
        elif shape == "square":
            draw.rectangle((x1, y1, x2, y2), fill)
        else:
            draw.polygon([(x1, y2), (x2, y2), ((x1 + x2) / 2, y1)], fill)
    encoded = io.BytesIO()
    image.save(encoded, "PNG", compress_level=3)
    return encoded.getvalue()
