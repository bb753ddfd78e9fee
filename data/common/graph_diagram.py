"""Draws a scene graph as a layered node-and-edge diagram.

Nodes occupy the even columns and predicate labels the odd columns. An edge has one vertex in each
column that it crosses, and bends only between columns, so it cannot intersect a node or a label.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from PIL import Image, ImageDraw

from data.common.text import draw_text, measure_text, truncate_text
from data.common.visualization import TEXT_COLOR, Color, draw_text_cell

MAX_EDGE_COUNT = 40
_MAX_RANK_COUNT = 6
_MAX_TEXT_WIDTH = 150
_LINE_HEIGHT = 16
_MARGIN = 12
_COLUMN_GAP = 38
_ROW_GAP = 8
_PORT_SPACING = 9
_ARROW_LENGTH = 8
_SUPERSAMPLING = 3
_EDGE_COLOR: Color = (110, 116, 128)


@dataclass(eq=False)
class _Vertex:
    """A node (with `color`), an edge label (with only `lines`), or a waypoint of an edge."""

    column: int
    component: int
    lines: Sequence[str] = ()
    color: Color | None = None
    y: float = 0
    # The edges that attach to the left (-1) and right (1) side, as (neighbor, segment id).
    ports: dict[int, list[tuple[_Vertex, int]]] = field(default_factory=lambda: {-1: [], 1: []})

    @property
    def width(self) -> float:
        text_width = max(map(measure_text, self.lines), default=0)
        return text_width + (20 if self.color else 8)

    @property
    def height(self) -> float:
        port_height = _PORT_SPACING * max(map(len, self.ports.values()))
        return max(_LINE_HEIGHT * len(self.lines), port_height) + (12 if self.color else 2)

    def get_port_y(self, side: int, segment_id: int) -> float:
        """Returns the y coordinate of a segment's end. Ports are sorted to avoid crossings."""
        order = [key for _, key in sorted((vertex.y, key) for vertex, key in self.ports[side])]
        return self.y + _PORT_SPACING * (order.index(segment_id) - (len(order) - 1) / 2)


def _rank_nodes(pairs: Sequence[tuple[int, int]]) -> dict[int, int]:
    """Returns each node's longest-path rank, ignoring the pairs that would close a cycle."""
    descendants = {node: {node} for pair in pairs for node in pair}
    acyclic_pairs = []
    for source, target in pairs:
        if source not in descendants[target]:
            acyclic_pairs.append((source, target))
            for reachable in descendants.values():
                if source in reachable:
                    reachable |= descendants[target]
    order = sorted(descendants, key=lambda node: -len(descendants[node]))  # Topological.
    ranks: dict[int, int] = {}
    for node in order:
        ranks[node] = max((ranks[s] + 1 for s, t in acyclic_pairs if t == node), default=0)
    for node in reversed(order):  # Shortens edges: moves each node next to its nearest successor.
        successor_ranks = [ranks[t] for s, t in acyclic_pairs if s == node]
        ranks[node] = min(successor_ranks, default=ranks[node] + 1) - 1
    return {node: rank % _MAX_RANK_COUNT for node, rank in ranks.items()}


def _build_segments(
    labels: Sequence[str], colors: Sequence[Color], edges: Sequence[tuple[int, str, int]]
) -> list[tuple[_Vertex, _Vertex]]:
    """Splits `edges` into directed segments between vertices in adjacent columns."""
    predicates = defaultdict[tuple[int, int], list[str]](list)
    components = {node: node for source, _, target in edges for node in (source, target)}
    for source, predicate, target in dict.fromkeys(edges):
        predicates[source, target].append(truncate_text(predicate, _MAX_TEXT_WIDTH))
        old_id, new_id = components[target], components[source]
        components = {node: new_id if key == old_id else key for node, key in components.items()}
    nodes = {
        node: _Vertex(
            2 * rank, components[node], [truncate_text(labels[node], _MAX_TEXT_WIDTH)], colors[node]
        )
        for node, rank in _rank_nodes(list(predicates)).items()
    }
    segments: list[tuple[_Vertex, _Vertex]] = []
    for (source, target), lines in predicates.items():
        start, end = nodes[source].column, nodes[target].column
        step = 1 if start <= end else -1
        columns = range(start + step, end, step) or [start + 1]
        waypoints = [_Vertex(column, components[source]) for column in columns]
        waypoints[0].lines = [f"{line}," for line in lines[:-1]] + lines[-1:]
        segments += pairwise([nodes[source], *waypoints, nodes[target]])
    for segment_id, (tail, head) in enumerate(segments):
        tail.ports[head.column - tail.column].append((head, segment_id))
        head.ports[tail.column - head.column].append((tail, segment_id))
    return segments


def _position_component(vertices: Sequence[_Vertex], top: float) -> float:
    """Sets each vertex's `y` by the barycenter heuristic. Returns the component's bottom."""
    indices = sorted({vertex.column for vertex in vertices})
    columns = [[vertex for vertex in vertices if vertex.column == index] for index in indices]
    for sides in [(-1,), (1,)] * 3 + [(-1,)] + [(-1, 1)] * 4:
        for column in columns[:: -sides[0]]:
            for vertex in column:
                neighbor_ys = [other.y for side in sides for other, _ in vertex.ports[side]]
                vertex.y = sum(neighbor_ys) / len(neighbor_ys) if neighbor_ys else vertex.y
            column.sort(key=lambda vertex: vertex.y)
            heights = np.array([vertex.height + _ROW_GAP for vertex in column])
            offsets = heights.cumsum() - heights / 2
            # Any non-decreasing `shifts` keep the vertices at least `_ROW_GAP` apart.
            shifts = np.array([vertex.y for vertex in column]) - offsets
            shifts = (np.maximum.accumulate(shifts) + np.minimum.accumulate(shifts[::-1])[::-1]) / 2
            for vertex, y in zip(column, (shifts + offsets).tolist(), strict=True):
                vertex.y = y
    shift = top - min(vertex.y - vertex.height / 2 for vertex in vertices)
    for vertex in vertices:
        vertex.y = round(vertex.y + shift)
    return max(vertex.y + vertex.height / 2 for vertex in vertices)


def _draw_segment(
    draw: ImageDraw.ImageDraw, tail: _Vertex, head: _Vertex, segment_id: int, extents: np.ndarray
) -> None:
    """Draws a curve, with an arrowhead if `head` is a node. `extents` holds column x ranges."""
    side = head.column - tail.column
    x1, y1 = extents[tail.column, int(side > 0)], tail.get_port_y(side, segment_id)
    x2, y2 = extents[head.column, int(side < 0)], head.get_port_y(-side, segment_id)
    if head.color:
        tip_x, x2 = x2, x2 - side * _ARROW_LENGTH
        arrowhead = np.array([(tip_x, y2), (x2, y2 - 3.5), (x2, y2 + 3.5)])
        draw.polygon((arrowhead * _SUPERSAMPLING).ravel().tolist(), _EDGE_COLOR)
    t = np.linspace(0, 1, 17)[:, None]
    x_middle = (x1 + x2) / 2
    bernstein_basis = np.array([1, 3, 3, 1]) * t ** [0, 1, 2, 3] * (1 - t) ** [3, 2, 1, 0]
    curve = bernstein_basis @ np.array([(x1, y1), (x_middle, y1), (x_middle, y2), (x2, y2)])
    end_x = x2 if head.color else extents[head.column].mean()
    points = np.vstack([(extents[tail.column].mean(), y1), curve, (end_x, y2)]) * _SUPERSAMPLING
    draw.line(points.round().ravel().tolist(), _EDGE_COLOR, width=_SUPERSAMPLING + 1)


def draw_graph_diagram(
    node_labels: Sequence[str], node_colors: Sequence[Color], edges: Sequence[tuple[int, str, int]]
) -> Image.Image:
    """Draws the first `MAX_EDGE_COUNT` of `edges` as arrows, and the nodes that they connect.

    Args:
        edges: (subject index, predicate, object index), with indices into `node_labels` and
            `node_colors`. The predicates of one ordered pair share an arrow.
    """
    if not edges:
        return draw_text_cell("no relationships", 130, 34)
    segments = _build_segments(node_labels, node_colors, edges[:MAX_EDGE_COUNT])
    vertices = list(dict.fromkeys(vertex for segment in segments for vertex in segment))
    bottom = 0.0
    for component in dict.fromkeys(vertex.component for vertex in vertices):
        members = [vertex for vertex in vertices if vertex.component == component]
        bottom = _position_component(members, bottom + _MARGIN)
    widths = np.zeros(max(vertex.column for vertex in vertices) + 1)
    for vertex in vertices:
        widths[vertex.column] = max(widths[vertex.column], round(vertex.width))
    right_xs = (widths + _COLUMN_GAP).cumsum() - _COLUMN_GAP + _MARGIN
    extents = np.stack([right_xs - widths, right_xs], axis=1)

    omitted_count = len(edges) - MAX_EDGE_COUNT
    footer = f"{omitted_count:,} of {len(edges):,} relationships omitted" * (omitted_count > 0)
    width = round(max(right_xs[-1], _MARGIN + measure_text(footer))) + _MARGIN
    height = round(bottom) + _MARGIN + (_MARGIN + _LINE_HEIGHT if footer else 0)
    image = Image.new("RGB", (width * _SUPERSAMPLING, height * _SUPERSAMPLING), "white")
    draw = ImageDraw.Draw(image)
    for segment_id, (tail, head) in enumerate(segments):
        _draw_segment(draw, tail, head, segment_id, extents)
    labeled_vertices = [vertex for vertex in vertices if vertex.lines]
    for vertex in labeled_vertices:
        center = np.array([extents[vertex.column].mean(), vertex.y])
        size = np.array([widths[vertex.column] if vertex.color else vertex.width, vertex.height])
        box = (np.concatenate([center - size / 2, center + size / 2]) * _SUPERSAMPLING).tolist()
        draw.rounded_rectangle(box, 8 * _SUPERSAMPLING, vertex.color or (240, 242, 245))

    image = image.reduce(_SUPERSAMPLING)
    draw = ImageDraw.Draw(image)
    for vertex in labeled_vertices:
        for index, line in enumerate(vertex.lines):
            y = vertex.y + _LINE_HEIGHT * (index - (len(vertex.lines) - 1) / 2)
            draw_text(draw, (extents[vertex.column].mean(), y), line, TEXT_COLOR, "mm")
    draw_text(draw, (_MARGIN, bottom + _MARGIN), footer, _EDGE_COLOR)
    return image
