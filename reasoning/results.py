"""The result of classifying the boxes of one image."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from data.common import visualization
from data.vocabulary import LabelMap
from visrel.inference.scene_graphs import DetectedObject, format_objects, round_box
from visrel.results import InputImage, JsonObject, Prediction

_MAX_DRAWN_BOXES = 24
_CELL_SIZE = 150, 26
_UNCHANGED_COLOR = 238, 238, 238


@dataclass(frozen=True)
class ClassScore:
    name: str
    score: float


@dataclass(frozen=True)
class ClassifiedObject(DetectedObject):
    """A box with its fused class. `rounds` has the best class of each earlier prediction."""

    rounds: dict[str, ClassScore]

    def to_dict(self) -> JsonObject:
        rounds = {name: dict(vars(best)) for name, best in self.rounds.items()}
        return super().to_dict() | {"rounds": rounds}


@dataclass(frozen=True, repr=False, eq=False)
class ClassifiedRegions(Prediction):
    objects: list[ClassifiedObject]
    prediction_names: list[str]

    @classmethod
    def from_probabilities(
        cls,
        image: InputImage,
        boxes: np.ndarray,
        probabilities: np.ndarray,
        classes: LabelMap,
        prediction_names: list[str],
    ) -> ClassifiedRegions:
        """`probabilities` is `(num_boxes, len(prediction_names) + 1, num_classes)`, fused last."""
        objects = []
        for index, (box, rows) in enumerate(zip(boxes, probabilities, strict=True)):
            *earlier, fused = (
                ClassScore(classes[row.argmax()], round(float(row.max()), 4)) for row in rows
            )
            rounds = dict(zip(prediction_names, earlier, strict=True))
            objects.append(ClassifiedObject(index, fused.name, round_box(box), fused.score, rounds))
        return cls(image, objects, prediction_names)

    def to_image(self) -> Image.Image:
        """Draws the boxes above a table in which each change of class is highlighted."""
        canvas = visualization.Canvas(self.image.content)
        titles = [*self.prediction_names, "fused"] if len(self.prediction_names) > 1 else ["fused"]
        rows = [[visualization.draw_text_cell(title, *_CELL_SIZE) for title in titles]]
        for entry in self.objects[:_MAX_DRAWN_BOXES]:
            number = entry.index + 1
            color = visualization.PALETTE[entry.index % len(visualization.PALETTE)]
            canvas.draw_box(entry.box, color, f"{number} {entry.name}")
            history = [*entry.rounds.values(), ClassScore(entry.name, entry.score)][-len(titles) :]
            rows.append(
                [
                    visualization.draw_text_cell(
                        f"{number} {current.name} {current.score:.2f}",
                        *_CELL_SIZE,
                        _UNCHANGED_COLOR if previous.name == current.name else color,
                    )
                    for previous, current in zip([history[0], *history], history, strict=False)
                ]
            )
        table_rows = map(visualization.stack_horizontally, rows)
        return visualization.stack_vertically([canvas.render(), *table_rows])

    def _serialize(self) -> JsonObject:
        return {"objects": [entry.to_dict() for entry in self.objects]}

    def __str__(self) -> str:
        return format_objects(self.objects, [entry.name for entry in self.objects])
