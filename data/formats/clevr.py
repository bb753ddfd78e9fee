"""Reads CLEVR's scene files, and computes each box by projecting the object's 3D shape."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, TypedDict

import numpy as np
from pydantic import Field, NonNegativeInt

from data.common.files import stream_json
from data.errors import InputError, prefix_errors
from data.formats import Annotations, Coordinate
from data.scene import Scene
from data.vocabulary import Vocabulary, canonicalize_name

_COLORS = ("gray", "red", "blue", "green", "brown", "purple", "cyan", "yellow")
_MATERIALS = ("rubber", "metal")
_SHAPES = ("cube", "sphere", "cylinder")
VOCABULARY = Vocabulary.from_names(
    map(" ".join, itertools.product(_COLORS, _MATERIALS, _SHAPES)),
    ("left", "right", "front", "behind"),
)
_EXPECTED_SCHEMA = "CLEVR's {scenes: [{image_filename, objects, relationships, directions}]}"

# Every image uses the same camera: a 35 mm lens on a 32 mm sensor, pitched down by 28 degrees.
_IMAGE_SIZE = (480, 320)
_FOCAL_LENGTH = _IMAGE_SIZE[0] * 35 / 32
_CAMERA_PITCH = np.radians(28)
_HALF_HEIGHTS = {"small": 0.35, "large": 0.7}


def _sample_surface_points() -> dict[str, np.ndarray]:
    """Returns `(num_points, 3)` points per shape of half-height 1, which bound any projection."""
    azimuths = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    polar_angles = np.linspace(0, np.pi, 13)

    def sample_circle(radius: float, height: float) -> np.ndarray:
        x, y = radius * np.cos(azimuths), radius * np.sin(azimuths)
        return np.column_stack([x, y, 0 * azimuths + height])

    return {
        "cube": np.array(list(itertools.product((-1.0, 1.0), repeat=3))),
        "cylinder": np.concatenate([sample_circle(1, -1), sample_circle(1, 1)]),
        "sphere": np.concatenate(
            [sample_circle(np.sin(angle), np.cos(angle)) for angle in polar_angles]
        ),
    }


_SURFACE_POINTS = _sample_surface_points()


class _Object(TypedDict):
    color: str
    material: str
    shape: str
    size: Literal["small", "large"]
    rotation: Coordinate
    # The lower bound on the depth ensures that the entire object is in front of the camera.
    pixel_coords: tuple[Coordinate, Coordinate, Annotated[Coordinate, Field(gt=2)]]


class _Directions(TypedDict):
    right: tuple[Coordinate, Coordinate, Coordinate]


class _SceneRecord(TypedDict):
    image_filename: str
    objects: list[_Object]
    relationships: dict[str, list[list[NonNegativeInt]]]
    directions: _Directions


def read(path: Path) -> Annotations:
    """Reads the scenes in file order. Class names have the form `red metal cube`."""
    return Annotations(VOCABULARY, _iterate_scenes(path))


def _iterate_scenes(path: Path) -> Iterator[Scene]:
    for index, record in enumerate(stream_json(path, _SceneRecord, _EXPECTED_SCHEMA, "scenes")):
        with prefix_errors(f"{path}, record {index}"):
            scene = _build_scene(record)
        yield scene


def _build_scene(record: _SceneRecord) -> Scene:
    instances = record["objects"]
    labels = VOCABULARY.objects.get_ids(
        f"{instance['color']} {instance['material']} {instance['shape']}" for instance in instances
    )
    relations = []
    for predicate_name, adjacency_lists in record["relationships"].items():
        max_index = max(itertools.chain(*adjacency_lists), default=-1)
        if len(adjacency_lists) != len(instances) or max_index >= len(instances):
            raise InputError(
                f"relationships > {predicate_name} must have {len(instances)} lists, one per "
                f"object, of indices less than {len(instances)}."
            )
        predicate_id = VOCABULARY.predicates.get_id(predicate_name)
        # For "left", list i contains the objects that are to the left of object i.
        relations += [
            (subject_index, predicate_id, object_index)
            for object_index, subject_indices in enumerate(adjacency_lists)
            for subject_index in subject_indices
        ]
    right_x, right_y, _ = record["directions"]["right"]
    boxes = [_project_box(instance, np.arctan2(right_y, right_x)) for instance in instances]
    return Scene.from_lists(record["image_filename"], _IMAGE_SIZE, boxes, labels, sorted(relations))


def _project_box(instance: _Object, camera_yaw: float) -> np.ndarray:
    """Returns the `(4,)` box of `instance`, including its occluded regions."""
    # The renderer sampled `rotation` from 0 to 360, but passed it to Blender as radians.
    angle = instance["rotation"] - camera_yaw
    unit_points = _SURFACE_POINTS[canonicalize_name(instance["shape"])]
    x, y, z = unit_points.T * _HALF_HEIGHTS[instance["size"]]
    # The camera's x axis points right, its y axis down, and its z axis into the scene.
    camera_x = x * np.cos(angle) - y * np.sin(angle)
    rotated_y = x * np.sin(angle) + y * np.cos(angle)
    camera_y = -rotated_y * np.sin(_CAMERA_PITCH) - z * np.cos(_CAMERA_PITCH)
    camera_z = rotated_y * np.cos(_CAMERA_PITCH) - z * np.sin(_CAMERA_PITCH)

    *object_center, depth = instance["pixel_coords"]
    image_center = np.divide(_IMAGE_SIZE, 2)
    camera_xy = np.column_stack([camera_x, camera_y])
    offsets = (object_center - image_center) * depth + _FOCAL_LENGTH * camera_xy
    image_points = image_center + offsets / (depth + camera_z)[:, None]
    return np.concatenate([image_points.min(axis=0), image_points.max(axis=0)]).round(1)
