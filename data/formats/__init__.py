"""One reader module per annotation format, and the types that the readers share."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Field

from data.errors import InputError
from data.scene import Scene
from data.source_ids import SourceIds
from data.vocabulary import Vocabulary

Coordinate = Annotated[float, Field(allow_inf_nan=False, ge=-1e9, le=1e9)]
Box = tuple[Coordinate, Coordinate, Coordinate, Coordinate]
# Validation converts an id to a string, so that 7 and "7" are equal.
Id = Annotated[int | str, AfterValidator(lambda value: str(value).strip())]
BACKGROUND = "__background__"


class Annotations(NamedTuple):
    """The return value of a reader.

    Attributes:
        scenes: scenes whose boxes are not yet clipped to the image. This may be a generator, so
            iterate over it only once.
        dropped_counts: the number of items that the reader dropped, by reason. The keys appear in
            the result of `data.prepare`.
        hypernym_pairs: `(class name, hypernym class name)` pairs.
        source_ids: the file's own ids, if detections in COCO's results format can refer to them.
        notices: sentences that describe how the reader interpreted the file.
    """

    vocabulary: Vocabulary
    scenes: Iterable[Scene]
    dropped_counts: Mapping[str, int] = {}
    hypernym_pairs: Sequence[tuple[str, str]] = ()
    source_ids: SourceIds | None = None
    notices: Sequence[str] = ()


def sort_corners(box: Box) -> Box:
    """Orders two opposite corners. A box that was dragged up or left has a negative size."""
    x1, y1, x2, y2 = box
    return min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)


def enclose_rotated_box(box: Box, degrees: float) -> Box:
    """Returns the box that encloses `box` after a rotation about its center."""
    x1, y1, x2, y2 = box
    cosine, sine = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width = (x2 - x1) * cosine + (y2 - y1) * sine
    height = (x2 - x1) * sine + (y2 - y1) * cosine
    return (
        round((x1 + x2 - width) / 2, 6),
        round((y1 + y2 - height) / 2, 6),
        round((x1 + x2 + width) / 2, 6),
        round((y1 + y2 + height) / 2, 6),
    )


def find_sibling_file(annotations_path: Path, file_name: str, flag_name: str) -> Path:
    """Returns the path of `file_name` in the directory of `annotations_path`."""
    path = annotations_path.with_name(file_name)
    if not path.is_file():
        raise InputError(
            f"There is no {file_name} in the directory of {annotations_path}. "
            f"Specify its path with {flag_name}."
        )
    return path
