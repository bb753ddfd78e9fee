"""A scene's queries and their ground-truth masks."""

from typing import NamedTuple

import numpy as np

from data.scene import Scene


class Queries(NamedTuple):
    """One row for each distinct triplet of a scene, in order of first occurrence.

    Attributes:
        triplets: `(num_queries, 3)` subject class, predicate and object class.
        masks: `(num_queries, 2, size * size)` float32: the union of the triplet's subject boxes,
            then that of its object boxes.
    """

    triplets: np.ndarray
    masks: np.ndarray


def rasterize_boxes(scene: Scene, heatmap_size: int) -> np.ndarray:
    """Returns `(num_boxes, heatmap_size**2)` Boolean masks that include both corner cells."""
    cells_per_pixel = heatmap_size / np.maximum([scene.width, scene.height] * 2, 1)
    x1, y1, x2, y2 = np.trunc(scene.boxes * cells_per_pixel).T[..., None]
    cells = np.arange(heatmap_size)
    rows, columns = (y1 <= cells) & (cells <= y2), (x1 <= cells) & (cells <= x2)
    return (rows[:, :, None] & columns[:, None, :]).reshape(-1, heatmap_size**2)


def count_queries(scene: Scene) -> int:
    return len(set(map(tuple, scene.triplets.tolist())))


def get_scene_queries(scene: Scene, heatmap_size: int) -> Queries:
    rows: dict[tuple[int, ...], int] = {}
    query_rows = [rows.setdefault(tuple(triplet), len(rows)) for triplet in scene.triplets.tolist()]
    masks = np.zeros((len(rows), 2, heatmap_size**2), bool)
    relation_masks = rasterize_boxes(scene, heatmap_size)[scene.relations[:, ::2]]
    for row, mask_pair in zip(query_rows, relation_masks, strict=True):
        masks[row] |= mask_pair
    return Queries(np.array(list(rows), np.int32).reshape(-1, 3), masks.astype(np.float32))
