"""Computes the box of a COCO annotation, in the variants that labeling tools write."""

from typing import Annotated, Literal, NotRequired, TypedDict

from pydantic import BeforeValidator

from data.common.files import validate_content
from data.errors import InputError
from data.formats import Box, Coordinate, Id, enclose_rotated_box, sort_corners

BboxFormat = Literal["xywh", "xyxy"]
_MIN_POLYGON_LENGTH = 4


def _select_rotation(attributes: object) -> object:
    """Keeps only CVAT's numeric rotation. Other tools store arbitrary values as attributes."""
    rotation = attributes.get("rotation") if isinstance(attributes, dict) else None
    return rotation if isinstance(rotation, int | float) else 0


class Annotation(TypedDict):
    """After validation, `attributes` is only the rotation of the box, in degrees."""

    id: NotRequired[Id]
    image_id: Id
    category_id: Id
    bbox: NotRequired[Annotated[Box | None, BeforeValidator(lambda bbox: bbox or None)]]
    segmentation: NotRequired[object]
    attributes: NotRequired[Annotated[Coordinate, BeforeValidator(_select_rotation)]]
    iscrowd: NotRequired[bool | None]


def has_bbox(annotation: Annotation) -> bool:
    """For a polygon, tools omit `bbox`, or write null, an empty list or four zeros."""
    return any(annotation.get("bbox") or ())


def compute_box(annotation: Annotation, bbox_format: BboxFormat | None) -> Box:
    """Returns the axis-aligned `x1, y1, x2, y2` that encloses the annotated region."""
    bbox, segmentation = annotation.get("bbox"), annotation.get("segmentation")
    if not has_bbox(annotation) and segmentation and isinstance(segmentation, list):
        return _enclose_polygons(segmentation)
    if bbox is None:
        raise InputError("There is no bbox, and no polygon in segmentation.")
    x1, y1, x2, y2 = bbox
    if bbox_format != "xyxy":
        x2, y2 = x1 + x2, y1 + y2
    box = sort_corners((x1, y1, x2, y2))
    degrees = annotation.get("attributes")
    return enclose_rotated_box(box, degrees) if degrees else box


def _enclose_polygons(segmentation: list[object]) -> Box:
    polygons = validate_content(
        segmentation if isinstance(segmentation[0], list) else [segmentation],
        list[list[Coordinate]],
        "segmentation",
        "polygons, [[x1, y1, x2, y2, ...]]",
    )
    values = [value for polygon in polygons for value in polygon]
    if len(values) < _MIN_POLYGON_LENGTH or any(len(polygon) % 2 for polygon in polygons):
        raise InputError("segmentation must contain at least two points, as pairs of x and y.")
    return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
