"""Compares box geometry with a reference implementation based on pixel sets."""

import numpy as np
import pytest

from data import boxes as geometry
from data.errors import InputError

IMAGE_SIZE = 16


@pytest.fixture(params=range(3))
def boxes(request):
    corners = np.random.default_rng(request.param).integers(IMAGE_SIZE, size=(12, 2, 2))
    return np.sort(corners, 1).reshape(-1, 4)


def get_pixel_set(box):
    x1, y1, x2, y2 = box
    return {(x, y) for x in range(x1, x2 + 1) for y in range(y1, y2 + 1)}


def test_area_and_iou_match_pixel_counts(boxes):
    pixel_sets = [get_pixel_set(box) for box in boxes]
    assert geometry.compute_area(boxes).tolist() == list(map(len, pixel_sets))
    expected = [[len(a & b) / len(a | b) for b in pixel_sets] for a in pixel_sets]
    np.testing.assert_allclose(geometry.compute_iou(boxes[:, None], boxes), expected)


def test_union_box_is_minimal_enclosing_box(boxes):
    for first, second in zip(boxes, boxes[::-1], strict=True):
        points = np.array(list(get_pixel_set(first) | get_pixel_set(second)))
        assert geometry.compute_union_boxes(first, second).tolist() == [
            *points.min(0),
            *points.max(0),
        ]


def test_clipped_box_equals_intersection_with_image(boxes):
    image_box = (0, 0, 7, 5)
    for box, clipped in zip(boxes - 4, geometry.clip_boxes(boxes - 4, 7, 5), strict=True):
        intersection = get_pixel_set(box) & get_pixel_set(image_box)
        axes = zip(*intersection, strict=True)
        has_area = bool(intersection) and all(len(set(axis)) > 1 for axis in axes)
        assert geometry.is_empty(clipped) != has_area
        assert not has_area or get_pixel_set(clipped) == intersection


def test_xywh_converts_to_xyxy():
    assert geometry.convert_xywh_to_xyxy(np.array([[1, 2, 3, 4]])).tolist() == [[1, 2, 4, 6]]


@pytest.mark.parametrize("count", [0, 1, 4])
def test_ordered_pairs_list_all_distinct_indices_in_row_major_order(count):
    pairs = geometry.list_ordered_pairs(count)
    assert pairs.shape == (count * (count - 1), 2)
    assert pairs.tolist() == [[a, b] for a in range(count) for b in range(count) if a != b]


@pytest.mark.parametrize(
    ("box_list", "message"),
    [
        ([[0.2, 0.1, 0.5, 0.7], [-0.01, 0.3, 0.8, 1.004]], "look like fractions"),
        ([[0, 0, 1, 1]], "look like fractions"),
        ([[5, 5, 20, 20], [150, 20, 700, 90]], "x=700, y=90, far beyond the 300x100 image"),
        ([[5, 5, 20, 280]], "far beyond"),
    ],
)
def test_boxes_in_another_scale_are_rejected(box_list, message):
    with pytest.raises(InputError, match=f"^boxes.json: .*{message}"):
        geometry.validate_box_scale(np.array(box_list), (300, 100), "boxes.json")


@pytest.mark.parametrize(
    ("box_list", "image_size"),
    [
        ([], (300, 100)),
        ([[0, 0, 0, 0]], (300, 100)),
        ([[0, 0, 1, 1], [10, 10, 40, 40]], (300, 100)),
        ([[-20, -5, 330, 120]], (300, 100)),
        ([[0, 0, 1, 1]], (2, 2)),
        ([[10, 10, 40, 40]], (0, 0)),
    ],
)
def test_pixel_boxes_are_accepted(box_list, image_size):
    boxes = np.array(box_list, np.float32).reshape(-1, 4)
    assert geometry.validate_box_scale(boxes, image_size, "boxes.json") is None
