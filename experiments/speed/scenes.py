"""Random data with the dimensions of Stanford VRD, so that benchmarks need no data set."""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from data.scene import Scene
from data.store import Store, write_store
from data.vocabulary import Vocabulary

CLASS_COUNT, PREDICATE_COUNT = 100, 70
VOCABULARY = Vocabulary.from_names(
    (f"class {index}" for index in range(CLASS_COUNT)),
    (f"predicate {index}" for index in range(PREDICATE_COUNT)),
)
_IMAGE_SIZES = (1024, 768), (1024, 683), (768, 1024), (500, 375)


def _sample_zipf_ids(
    rng: np.random.Generator, id_count: int, sample_count: int, exponent: float
) -> np.ndarray:
    weights = 1 / np.arange(1, id_count + 1) ** exponent
    return rng.choice(id_count, sample_count, p=weights / weights.sum())


def generate_scene(rng: np.random.Generator, name: str, box_count: int | None = None) -> Scene:
    """Without `box_count`, a scene has 6.7 boxes and 7.6 relationships on average."""
    image_size = _IMAGE_SIZES[rng.integers(len(_IMAGE_SIZES))]
    box_count = box_count or 2 + rng.poisson(4.7)
    box_sizes = rng.uniform(0.05, 0.7, (box_count, 2)) * image_size
    top_left = rng.uniform(0, 1, (box_count, 2)) * (image_size - box_sizes)
    relation_count = 1 + rng.poisson(box_count - 0.1)
    subjects = rng.integers(box_count, size=relation_count)
    objects = (subjects + rng.integers(1, box_count, relation_count)) % box_count
    predicates = _sample_zipf_ids(rng, PREDICATE_COUNT, relation_count, 1.4)
    return Scene.from_lists(
        name,
        image_size,
        np.hstack([top_left, top_left + box_sizes]).round(),
        _sample_zipf_ids(rng, CLASS_COUNT, box_count, 1.0),
        np.stack([subjects, predicates, objects], axis=1),
    )


def generate_jpeg(rng: np.random.Generator, scene: Scene) -> bytes:
    """Encodes upsampled noise, which compresses about as well as a natural image."""
    noise = rng.integers(0, 256, (scene.height // 12, scene.width // 12, 3), np.uint8)
    image = Image.fromarray(noise).resize((scene.width, scene.height), Image.Resampling.BICUBIC)
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=85)
    return encoded.getvalue()


def generate_split(
    directory: Path, scene_count: int, pixels: bool = True, boxes: int | None = None
) -> Store:
    """Writes a split with `boxes` boxes per scene, if set. The name of `directory` is the seed."""
    rng = np.random.default_rng(list(directory.name.encode()))

    def generate_entries() -> Iterator[tuple[Scene, bytes]]:
        for index in range(scene_count):
            scene = generate_scene(rng, f"{index:06d}.jpg", boxes)
            yield scene, generate_jpeg(rng, scene) if pixels else b""

    write_store(directory, VOCABULARY, generate_entries())
    return Store(directory)
