"""The layout and the rendered image of scene graph diagrams."""

import random
from itertools import combinations

import numpy as np
import pytest

from data.common import graph_diagram
from data.common.graph_diagram import MAX_EDGE_COUNT, draw_graph_diagram
from data.common.visualization import PALETTE

LABELS = [f"node {index}" for index in range(len(PALETTE))]


def create_random_edges(seed, edge_count):
    generator = random.Random(seed)
    return [
        (generator.randrange(12), generator.choice(["on", "next to"]), generator.randrange(12))
        for _ in range(edge_count)
    ]


def get_color_mask(image, color):
    return (np.asarray(image) == color).all(axis=-1)


def draw_edges(edges):
    return draw_graph_diagram(LABELS, PALETTE, edges)


def test_subject_is_left_of_object_and_isolated_nodes_are_omitted():
    image = draw_edges([(2, "on", 0)])
    subject_xs, object_xs = (get_color_mask(image, PALETTE[index]).nonzero()[1] for index in (2, 0))
    assert subject_xs.max() < object_xs.min()
    assert not get_color_mask(image, PALETTE[1]).any()


@pytest.mark.parametrize(
    "edges",
    [
        [(0, "touch", 0)],
        [(0, "on", 1), (1, "under", 0)],
        [(0, "on", 1), (0, "ride", 1)],
        [(0, "on", 1), (1, "on", 2), (2, "on", 0)],
        [(index, "on", index + 1) for index in range(11)],
        create_random_edges(0, 20),
    ],
    ids=["self_loop", "both_directions", "two_predicates", "cycle", "chain", "random"],
)
def test_every_edge_is_drawn_and_nodes_do_not_overlap(edges):
    image = draw_edges(edges)
    assert image == draw_edges(edges)
    assert image != draw_edges(edges[:-1])
    coverage = np.zeros(image.size[::-1], int)
    for node in {node for source, _, target in edges for node in (source, target)}:
        ys, xs = get_color_mask(image, PALETTE[node]).nonzero()
        coverage[ys.min() : ys.max(), xs.min() : xs.max()] += 1
    assert coverage.max() == 1


@pytest.mark.parametrize("seed", range(20))
def test_segments_join_adjacent_columns_and_vertices_do_not_overlap(seed):
    edges = create_random_edges(seed, 2 * seed + 1)
    segments = graph_diagram._build_segments(LABELS, PALETTE, edges)
    vertices = list(dict.fromkeys(vertex for segment in segments for vertex in segment))
    graph_diagram._position_component(vertices, top=0)
    assert all(abs(tail.column - head.column) == 1 for tail, head in segments)
    assert all(tail.component == head.component for tail, head in segments)
    for first, second in combinations(vertices, 2):
        if first.column == second.column:
            assert abs(first.y - second.y) > (first.height + second.height) / 2


def test_long_accented_and_multiline_text_has_bounded_size():
    image = draw_graph_diagram(["crème " * 500, "$\\frac{$\nx"], PALETTE, [(0, "à côté " * 99, 1)])
    assert image.width < 600 and image.height < 60


def test_empty_graph_is_a_small_image_with_text():
    image = draw_graph_diagram([], [], [])
    assert image.width < 200 and image.height < 50
    assert np.asarray(image).min() < 100


def test_edges_beyond_the_limit_change_only_the_footer():
    edges = create_random_edges(0, 1000)
    image, expected = draw_edges(edges), draw_edges(edges[:MAX_EDGE_COUNT])
    assert image.crop((0, 0, *expected.size)) == expected
    assert image.height > expected.height
    assert max(image.size) < 2000
