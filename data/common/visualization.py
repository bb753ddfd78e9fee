"""Draws labeled boxes, heatmaps and scene graphs, and stacks images into panels."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from data.common.text import draw_text, measure_text, truncate_text

Color = tuple[int, int, int]

# Light enough for dark text. The first two are distinct under any common color blindness.
PALETTE: tuple[Color, ...] = (
    (245, 166, 35),
    (86, 180, 233),
    (70, 200, 140),
    (240, 228, 66),
    (235, 145, 200),
    (250, 110, 90),
    (170, 150, 250),
    (170, 225, 90),
    (120, 230, 225),
    (205, 175, 140),
    (200, 200, 205),
    (255, 200, 190),
)
TEXT_COLOR: Color = (20, 20, 20)
_PANEL_GAP = 6
_LABEL_HEIGHT = 18
_MAX_EDGE_COUNT = 12
_MAX_ISOLATED_BOX_COUNT = 12
_ROW_HEIGHT = 34
_NODE_WIDTH = 130
_EDGE_WIDTH = 150
_SCORE_WIDTH = 56


class Canvas:
    """An image resized for display. Drawing coordinates are in pixels of the original image."""

    def __init__(self, image: Image.Image, max_size: int = 640) -> None:
        self._scale = max_size / max(image.size)
        width, height = (max(1, round(length * self._scale)) for length in image.size)
        self._image = image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=1)
        self._labels: list[tuple[float, float, str, Color]] = []

    def copy(self) -> Canvas:
        duplicate = copy.copy(self)
        duplicate._image, duplicate._labels = self._image.copy(), list(self._labels)
        return duplicate

    def draw_heatmap(self, heatmap: np.ndarray, color: Color) -> None:
        """Darkens the image where the `(height, width)` heatmap is 0, and tints it where 1."""
        image = self._image
        grayscale = Image.fromarray(np.uint8(255 * heatmap.clip(0, 1)))
        alpha = grayscale.resize(image.size, Image.Resampling.BILINEAR)
        tinted = Image.blend(image, Image.new("RGB", image.size, color), 0.3)
        self._image = Image.composite(tinted, image.point(lambda value: value // 3), alpha)

    def draw_box(self, box: Sequence[float], color: Color, label: str = "") -> None:
        x1, y1, x2, y2 = (coordinate * self._scale for coordinate in box)
        ImageDraw.Draw(self._image).rectangle((x1, y1, x2, y2), outline=color, width=2)
        if label:
            self._labels.append((x1, y1, label, color))

    def render(self) -> Image.Image:
        """Draws each label at its box's top-left corner, shifted down to avoid other labels."""
        draw = ImageDraw.Draw(self._image)
        label_boxes: list[tuple[float, float, float, float]] = []
        for x, y, label, color in self._labels:
            text = truncate_text(label, self._image.width - 6)
            width = measure_text(text) + 6
            x = max(0, min(x, self._image.width - width))
            y = max(0, min(y, self._image.height) - _LABEL_HEIGHT)
            while y + 2 * _LABEL_HEIGHT <= self._image.height and any(
                x < x2 and x1 < x + width and abs(y - y1) < _LABEL_HEIGHT
                for x1, y1, x2, _ in label_boxes
            ):
                y += _LABEL_HEIGHT / 3
            label_boxes.append((x, y, x + width, y + _LABEL_HEIGHT))
            draw.rectangle(label_boxes[-1], fill=color)
            draw_text(draw, (x + 3, y), text, TEXT_COLOR)
        return self._image


def draw_text_cell(
    text: str, width: int, height: int, fill: Color = (255, 255, 255)
) -> Image.Image:
    """Draws one line of text on a background of color `fill`."""
    image = Image.new("RGB", (width, height), fill)
    text = truncate_text(text, width - 8)
    draw_text(ImageDraw.Draw(image), (4, height / 2), text, TEXT_COLOR, "lm")
    return image


def add_caption(image: Image.Image, caption: str, size: int = 14) -> Image.Image:
    """Adds one line of text above `image`. `size` is the font size."""
    caption_image = Image.new("RGB", (image.width, size + 4), "white")
    caption = truncate_text(caption, image.width - 4, size)
    draw_text(ImageDraw.Draw(caption_image), (2, 0), caption, TEXT_COLOR, size=size)
    return stack_vertically([caption_image, image])


def stack_horizontally(images: Sequence[Image.Image]) -> Image.Image:
    return _stack_images(images, axis=0)


def stack_vertically(images: Sequence[Image.Image]) -> Image.Image:
    return _stack_images(images, axis=1)


def _stack_images(images: Sequence[Image.Image], axis: int) -> Image.Image:
    offsets = np.cumsum([0] + [image.size[axis] + _PANEL_GAP for image in images]).tolist()
    length, breadth = offsets[-1] - _PANEL_GAP, max(image.size[1 - axis] for image in images)
    panel = Image.new("RGB", (breadth, length) if axis else (length, breadth), "white")
    for image, offset in zip(images, offsets, strict=False):
        panel.paste(image, (0, offset) if axis else (offset, 0))
    return panel


def number_repeated_names(names: Sequence[str]) -> list[str]:
    """Appends a running number to each name that occurs more than once."""
    name_counts, numbers = Counter(names), Counter[str]()
    labels = []
    for name in names:
        numbers[name] += 1
        labels.append(f"{name} {numbers[name]}" if name_counts[name] > 1 else name)
    return labels


def draw_graph(image: Image.Image, graph: dict[str, Any], all_boxes: bool = False) -> Image.Image:
    """Draws the boxes of the first relationships on `image`, next to a list of those relationships.

    Args:
        graph: `objects`, each with a `name` and a `box`, and `relationships`, each with `subject`
            and `object` indices, a `predicate` name and an optional `score`.
        all_boxes: also draw the boxes that belong to none of the listed relationships.
    """
    edges = graph["relationships"][:_MAX_EDGE_COUNT]
    box_indices = list(
        dict.fromkeys(edge[role] for edge in edges for role in ("subject", "object"))
    )
    if all_boxes:
        box_indices = list(dict.fromkeys([*box_indices, *range(len(graph["objects"]))]))
    box_indices = box_indices or list(range(len(graph["objects"])))[:_MAX_ISOLATED_BOX_COUNT]
    labels = number_repeated_names([entry["name"] for entry in graph["objects"]])
    canvas = Canvas(image)
    nodes = {}
    for index, box_index in enumerate(box_indices):
        label = labels[box_index]
        nodes[box_index] = label, PALETTE[index % len(PALETTE)]
        canvas.draw_box(graph["objects"][box_index]["box"], nodes[box_index][1], label)
    return stack_horizontally([canvas.render(), _draw_edge_list(edges, nodes)])


def _draw_edge_list(
    edges: list[dict[str, Any]], nodes: dict[int, tuple[str, Color]]
) -> Image.Image:
    panel_width = 2 * _NODE_WIDTH + _EDGE_WIDTH + _SCORE_WIDTH
    panel = Image.new("RGB", (panel_width, _ROW_HEIGHT * max(len(edges), 1)), "white")
    draw = ImageDraw.Draw(panel)

    def draw_centered_text(text: str, left: int, width: int, center_y: int) -> None:
        text = truncate_text(text, width - 6)
        draw_text(draw, (left + width / 2, center_y), text, TEXT_COLOR, "mm")

    if not edges:
        draw_centered_text("no relationships", 0, panel.width, _ROW_HEIGHT // 2)
    for row_index, edge in enumerate(edges):
        y = _ROW_HEIGHT * row_index + _ROW_HEIGHT // 2
        for role, left in (("subject", 0), ("object", _NODE_WIDTH + _EDGE_WIDTH)):
            label, color = nodes[edge[role]]
            draw.rounded_rectangle((left, y - 12, left + _NODE_WIDTH, y + 12), 6, color)
            draw_centered_text(label, left, _NODE_WIDTH, y)
        arrow_tip_x = _NODE_WIDTH + _EDGE_WIDTH - 3
        draw.line((_NODE_WIDTH + 3, y + 6, arrow_tip_x, y + 6), TEXT_COLOR)
        draw.polygon(
            [(arrow_tip_x, y + 6), (arrow_tip_x - 8, y + 2), (arrow_tip_x - 8, y + 10)], TEXT_COLOR
        )
        draw_centered_text(edge["predicate"], _NODE_WIDTH, _EDGE_WIDTH, y - 4)
        if "score" in edge:
            draw_centered_text(
                f"{edge['score']:.2f}", 2 * _NODE_WIDTH + _EDGE_WIDTH, _SCORE_WIDTH, y
            )
    return panel
