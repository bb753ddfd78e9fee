"""The results of locating queries, or a chain of relationships, in one image."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from data.common import visualization
from visrel.inference.scene_graphs import Box, format_box, round_box
from visrel.results import JsonObject, Prediction, escape_controls, format_table

_MAX_DRAWN_QUERIES = 40


@dataclass(frozen=True)
class Region:
    """The bounding box of a connected group of heatmap cells, and the group's maximum."""

    box: Box
    score: float

    def to_dict(self) -> JsonObject:
        return {"box": list(self.box), "score": self.score}


@dataclass(frozen=True, eq=False)
class LocatedEntity:
    """An entity's `(size, size)` heatmap, and its regions in descending order of score."""

    name: str
    heatmap: np.ndarray
    regions: list[Region]

    @classmethod
    def from_arrays(
        cls, name: str, heatmap: np.ndarray, boxes: np.ndarray, scores: np.ndarray
    ) -> LocatedEntity:
        """Rows of `boxes` whose score is 0 are padding."""
        regions = [
            Region(round_box(box), round(score, 4))
            for box, score in zip(boxes, scores.tolist(), strict=True)
            if score > 0
        ]
        return cls(name, heatmap, regions)

    def serialize_regions(self) -> list[JsonObject]:
        return [region.to_dict() for region in self.regions]

    def format_rows(self, *prefix: str) -> list[list[str]]:
        """Returns one table row per region, each starting with the cells of `prefix`."""
        cells = [[f"{region.score:.2f}", format_box(region.box)] for region in self.regions]
        return [[*prefix, self.name, *row] for row in cells or [["", "not found"]]]


@dataclass(frozen=True, eq=False)
class QueryResult:
    """`notice` explains how the query was changed, if its predicate was unknown."""

    subject: LocatedEntity
    predicate: str
    object: LocatedEntity
    notice: str | None = None

    @property
    def query(self) -> list[str]:
        return [self.subject.name, self.predicate, self.object.name]

    @property
    def entities(self) -> dict[str, LocatedEntity]:
        return {"subject": self.subject, "object": self.object}

    def to_dict(self) -> JsonObject:
        regions = {role: entity.serialize_regions() for role, entity in self.entities.items()}
        return {"query": self.query, **regions} | ({"notice": self.notice} if self.notice else {})


@dataclass(frozen=True, repr=False, eq=False)
class LocatedQueries(Prediction):
    """`iteration_image` visualizes the attention of each iteration, if that was requested."""

    queries: list[QueryResult]
    iteration_image: Image.Image | None = None

    def to_image(self) -> Image.Image:
        """Draws one row per query: the subject's heatmap and boxes, then the object's."""
        canvas = visualization.Canvas(self.image.content, 448)
        rows = []
        for result in self.queries[:_MAX_DRAWN_QUERIES]:
            panels = [
                draw_heatmap_panel(
                    canvas, entity.heatmap, color, f"{role}: {entity.name}", entity.regions
                )
                for (role, entity), color in zip(
                    result.entities.items(), visualization.PALETTE, strict=False
                )
            ]
            row = visualization.stack_horizontally(panels)
            rows.append(visualization.add_caption(row, " – ".join(result.query), size=18))
        if self.iteration_image:
            rows.append(self.iteration_image)
        return visualization.stack_vertically(rows)

    def _serialize(self) -> JsonObject:
        return {"queries": [result.to_dict() for result in self.queries]}

    def __str__(self) -> str:
        rows = [
            row
            for result in self.queries
            for role, entity in result.entities.items()
            for row in entity.format_rows(" ".join(result.query), role)
        ]
        notices = [escape_controls(result.notice) for result in self.queries if result.notice]
        return "\n".join([format_table(["query", "role", "name", "score", "box"], rows), *notices])


@dataclass(frozen=True, repr=False, eq=False)
class LocatedChain(Prediction):
    """The entities of a chain. `shifts` has the predicate and heatmap between each adjacent two."""

    entities: list[LocatedEntity]
    shifts: list[tuple[str, np.ndarray]]

    def to_image(self) -> Image.Image:
        canvas = visualization.Canvas(self.image.content, 288)
        entity_color, shift_color = visualization.PALETTE[:2]
        first, *entity_panels = (
            draw_heatmap_panel(canvas, entity.heatmap, entity_color, entity.name, entity.regions)
            for entity in self.entities
        )
        panels = [first]
        for (predicate, heatmap), panel in zip(self.shifts, entity_panels, strict=True):
            panels += [draw_heatmap_panel(canvas, heatmap, shift_color, f"{predicate} →"), panel]
        return visualization.stack_horizontally(panels)

    def _serialize(self) -> JsonObject:
        chain = [
            {"name": entity.name, "regions": entity.serialize_regions()} for entity in self.entities
        ]
        return {"chain": chain}

    def __str__(self) -> str:
        rows = [row for entity in self.entities for row in entity.format_rows()]
        return format_table(["name", "score", "box"], rows)


def draw_heatmap_panel(
    background: visualization.Canvas,
    heatmap: np.ndarray,
    color: visualization.Color,
    caption: str,
    regions: Sequence[Region] = (),
) -> Image.Image:
    canvas = background.copy()
    canvas.draw_heatmap(heatmap, color)
    for region in regions:
        canvas.draw_box(region.box, color, f"{region.score:.2f}")
    return visualization.add_caption(canvas.render(), caption)
