"""A predicted scene graph: typed records, JSON, a table and a visualization."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from data.common.graph_diagram import draw_graph_diagram
from data.common.visualization import PALETTE, draw_graph, number_repeated_names
from data.detections import Detections
from visrel.results import InputImage, JsonObject, Prediction, format_table

type Box = tuple[float, float, float, float]
"""`x1, y1, x2, y2` in the pixels of the upright image."""


def round_box(box: np.ndarray) -> Box:
    x1, y1, x2, y2 = (round(coordinate, 1) for coordinate in box.tolist())
    return x1, y1, x2, y2


def format_box(box: Box) -> str:
    return " ".join(f"{coordinate:.0f}" for coordinate in box)


@dataclass(frozen=True)
class DetectedObject:
    """A named box. `index` is its position in the result's `objects`."""

    index: int
    name: str
    box: Box
    score: float

    def to_dict(self) -> JsonObject:
        return {"name": self.name, "box": list(self.box), "score": self.score}


@dataclass(frozen=True)
class Relationship:
    """A directed edge between two objects."""

    subject: DetectedObject
    predicate: str
    object: DetectedObject
    score: float

    @property
    def text(self) -> str:
        return f"{self.subject.name} {self.predicate} {self.object.name}"

    def to_dict(self) -> JsonObject:
        return {
            "subject": self.subject.index,
            "predicate": self.predicate,
            "object": self.object.index,
            "score": self.score,
            "text": self.text,
        }


def create_objects(detections: Detections) -> list[DetectedObject]:
    return [
        DetectedObject(index, name, round_box(box), round(float(score), 4))
        for index, (box, name, score) in enumerate(zip(*detections, strict=True))
    ]


def format_objects(objects: Sequence[DetectedObject], labels: Sequence[str]) -> str:
    rows = [
        [label, f"{entry.score:.2f}", format_box(entry.box)]
        for label, entry in zip(labels, objects, strict=True)
    ]
    return format_table(["object", "score", "box"], rows) if rows else "no objects"


@dataclass(frozen=True, repr=False, eq=False)
class SceneGraph(Prediction):
    """The objects of an image, and the relationships between them in descending order of score."""

    objects: list[DetectedObject]
    relationships: list[Relationship]

    @classmethod
    def from_arrays(
        cls,
        image: InputImage,
        detections: Detections,
        relations: np.ndarray,
        scores: np.ndarray,
        predicate_names: Sequence[str],
    ) -> SceneGraph:
        """`relations` has shape `(num_relations, 3)`: subject index, predicate id, object index."""
        objects = create_objects(detections)
        relationships = [
            Relationship(
                objects[subject_index],
                predicate_names[predicate_id],
                objects[object_index],
                float(f"{score:.6g}"),
            )
            for (subject_index, predicate_id, object_index), score in zip(
                relations.tolist(), scores, strict=True
            )
        ]
        return cls(image, objects, relationships)

    @property
    def object_labels(self) -> list[str]:
        """The name of each object, followed by a number if several objects have that name."""
        return number_repeated_names([entry.name for entry in self.objects])

    def to_image(self) -> Image.Image:
        return draw_graph(self.image.content, self._serialize())

    def to_diagram(self) -> Image.Image:
        """Draws the graph as nodes and edges, in the colors that `to_image` uses."""
        edges = [
            (edge.subject.index, edge.predicate, edge.object.index) for edge in self.relationships
        ]
        draw_order = dict.fromkeys(index for edge in edges for index in edge[::2])
        colors = dict(zip(draw_order, itertools.cycle(PALETTE)))
        node_colors = [colors.get(entry.index, PALETTE[0]) for entry in self.objects]
        return draw_graph_diagram(self.object_labels, node_colors, edges)

    def _serialize(self) -> JsonObject:
        return {
            "objects": [entry.to_dict() for entry in self.objects],
            "relationships": [entry.to_dict() for entry in self.relationships],
        }

    def __str__(self) -> str:
        labels = self.object_labels
        rows = [
            [
                labels[edge.subject.index],
                edge.predicate,
                labels[edge.object.index],
                f"{edge.score:.2f}",
            ]
            for edge in self.relationships
        ]
        header = ["subject", "predicate", "object", "score"]
        edge_table = format_table(header, rows) if rows else "no relationships"
        return f"{edge_table}\n\n{format_objects(self.objects, labels)}"
