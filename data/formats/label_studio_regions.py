"""Converts the results of one Label Studio annotation to named boxes and relations."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypedDict

from pydantic import Field

from data.common.files import validate_content
from data.errors import InputError
from data.formats import Box, Coordinate, Id, enclose_rotated_box, sort_corners
from data.vocabulary import normalize_name

NEW_CLASS_CONTROL = "new_class"
"""The name of the per-region text field whose content replaces the region's label."""

_Length = Annotated[int, Field(ge=0, le=10**9)]


class Result(TypedDict):
    """A relation, or what one control records about a region. A region's results share an id."""

    type: str
    id: NotRequired[Id]
    from_name: NotRequired[str]
    to_name: NotRequired[str]
    item_index: NotRequired[int | None]
    original_width: NotRequired[_Length | None]
    original_height: NotRequired[_Length | None]
    value: NotRequired[dict[str, Any]]
    from_id: NotRequired[Id]
    to_id: NotRequired[Id]
    direction: NotRequired[Literal["right", "left", "bi"]]
    labels: NotRequired[list[str] | None]


class _Position(TypedDict):
    x: Coordinate
    y: Coordinate
    rotation: NotRequired[Coordinate]


class _Rectangle(_Position):
    width: Coordinate
    height: Coordinate


class _Ellipse(_Position):
    radiusX: Coordinate
    radiusY: Coordinate


class _Polygon(TypedDict):
    points: Annotated[list[tuple[Coordinate, Coordinate]], Field(min_length=1)]


class NamedGraph(NamedTuple):
    """An annotation in pixels.

    Attributes:
        size: the `(width, height)` that the browser displayed, or zeros if there is no region.
        relations: subject index, predicate name, object index.
    """

    size: tuple[int, int]
    boxes: list[Box]
    class_names: list[str]
    relations: list[tuple[int, str, int]]


def convert_results(
    results: Sequence[Result], default_predicate: str | None, dropped_counts: Counter[str]
) -> NamedGraph:
    """Converts `results`, and counts what it drops in `dropped_counts`."""
    results_by_region: dict[object, list[Result]] = defaultdict(list)
    for index, result in enumerate(results):
        if result["type"] != "relation":
            results_by_region[result.get("id", (index,))].append(result)
    size = _get_image_size(results)
    graph = NamedGraph(size, [], [], [])
    box_indices = {}
    for region_id, region_results in results_by_region.items():
        shapes = [result for result in region_results if _get_shape(result) in _BOX_FUNCTIONS]
        if not shapes:
            # A result without an image size is not a region, but a choice for the entire image.
            if any("original_width" in result for result in region_results):
                dropped_counts["regions dropped as masks, key points or other shapes"] += 1
            continue
        if not all(size):
            raise InputError("The regions have no original_width and original_height.")
        class_names = _list_class_names(region_results)
        if not class_names:
            dropped_counts["boxes dropped without a label"] += 1
            continue
        dropped_counts["labels dropped after the first of a box"] += len(class_names) - 1
        box_indices[region_id] = len(graph.boxes)
        graph.boxes.append(_compute_box(shapes[0], size))
        graph.class_names.append(class_names[0])

    for result in results:
        if result["type"] != "relation":
            continue
        predicates = _normalize_names(result.get("labels") or [])
        if not predicates and default_predicate:
            predicates = [default_predicate]
        if not predicates:
            dropped_counts["relationships dropped without a label (see --default-predicate)"] += 1
        for subject_id, object_id in _list_directed_pairs(result):
            if subject_id in box_indices and object_id in box_indices:
                graph.relations.extend(
                    (box_indices[subject_id], name, box_indices[object_id]) for name in predicates
                )
            else:
                dropped_counts["relationships dropped with their boxes"] += len(predicates)
    return graph


def _get_image_size(results: Sequence[Result]) -> tuple[int, int]:
    # A region that is saved before the image has loaded can have a placeholder size.
    sizes = (
        (result.get("original_width") or 0, result.get("original_height") or 0)
        for result in results
    )
    size = max(sizes, key=math.prod, default=(0, 0))
    return size if all(size) else (0, 0)


def _list_directed_pairs(relation: Result) -> list[tuple[Id, Id]]:
    """Returns the subject id and the object id for each arrowhead of `relation`."""
    if "from_id" not in relation or "to_id" not in relation:
        raise InputError("A relation has no from_id or no to_id.")
    pair = relation["from_id"], relation["to_id"]
    pairs_by_direction = {"right": [pair], "left": [pair[::-1]], "bi": [pair, pair[::-1]]}
    return pairs_by_direction[relation.get("direction", "right")]


def _list_class_names(region_results: Sequence[Result]) -> list[str]:
    """Returns the typed class names of a region, or else its labels."""
    typed_names: list[str] = []
    labels: list[str] = []
    for result in region_results:
        if result["type"] == "textarea" and result.get("from_name") == NEW_CLASS_CONTROL:
            typed_names += _read_names(result, "text")
        elif result["type"].endswith("labels"):
            labels += _read_names(result, result["type"])
    return _normalize_names(typed_names) or _normalize_names(labels)


def _read_names(result: Result, key: str) -> list[str]:
    names = result.get("value", {}).get(key) or []
    return validate_content(names, list[str], f"{_describe_region(result)}, {key}", "a list")


def _normalize_names(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(normalize_name, names))))


def _describe_region(result: Result) -> str:
    return f"region {result.get('id', 'without an id')}"


def _get_shape(result: Result) -> str:
    return result["type"].removesuffix("labels")


def _compute_box(result: Result, image_size: tuple[int, int]) -> Box:
    """Returns the axis-aligned `x1, y1, x2, y2` in pixels that encloses a region.

    Coordinates are percentages of the image without `image_rotation`, which only turns the view.
    """
    schema, enclose_shape = _BOX_FUNCTIONS[_get_shape(result)]
    value: object = validate_content(
        result.get("value"), schema, _describe_region(result), "coordinates in percent"
    )
    x1, y1, x2, y2 = enclose_shape(value, image_size[0] / 100, image_size[1] / 100)
    return round(x1, 4), round(y1, 4), round(x2, 4), round(y2, 4)


def _enclose_rectangle(value: _Rectangle, x_scale: float, y_scale: float) -> Box:
    """The rectangle is rotated clockwise about the corner `x, y`."""
    half_width, half_height = value["width"] * x_scale / 2, value["height"] * y_scale / 2
    degrees = value.get("rotation", 0)
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    x = value["x"] * x_scale + half_width * cosine - half_height * sine
    y = value["y"] * y_scale + half_width * sine + half_height * cosine
    box = sort_corners((x - half_width, y - half_height, x + half_width, y + half_height))
    return enclose_rotated_box(box, degrees)


def _enclose_ellipse(value: _Ellipse, x_scale: float, y_scale: float) -> Box:
    """The ellipse is rotated about its center, `x, y`."""
    x, y = value["x"] * x_scale, value["y"] * y_scale
    x_radius, y_radius = value["radiusX"] * x_scale, value["radiusY"] * y_scale
    angle = math.radians(value.get("rotation", 0))
    half_width = math.hypot(x_radius * math.cos(angle), y_radius * math.sin(angle))
    half_height = math.hypot(x_radius * math.sin(angle), y_radius * math.cos(angle))
    return x - half_width, y - half_height, x + half_width, y + half_height


def _enclose_polygon(value: _Polygon, x_scale: float, y_scale: float) -> Box:
    xs, ys = zip(*value["points"], strict=True)
    return min(xs) * x_scale, min(ys) * y_scale, max(xs) * x_scale, max(ys) * y_scale


_BOX_FUNCTIONS: dict[str, tuple[type, Callable[[Any, float, float], Box]]] = {
    "rectangle": (_Rectangle, _enclose_rectangle),
    "ellipse": (_Ellipse, _enclose_ellipse),
    "polygon": (_Polygon, _enclose_polygon),
}
