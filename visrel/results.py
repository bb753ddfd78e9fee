"""The base class of a predictor's result, and the image that it refers to."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from PIL import Image

type JsonObject = dict[str, Any]


class InputImage(NamedTuple):
    """An upright RGB image. `name` is its path or its name in a split, if it has one."""

    content: Image.Image
    name: str | None = None

    @property
    def description(self) -> str:
        """The subject of an error message about this image."""
        return self.name or "The image"


@dataclass(frozen=True, repr=False, eq=False)
class Prediction(ABC):
    """The result for one image. It unpacks as `record, draw`: `to_dict()` and `to_image`."""

    image: InputImage

    def to_dict(self) -> JsonObject:
        """Returns the JSON object that `predict` writes."""
        content, name = self.image
        source = {"image": name} if name else {}
        return source | {"width": content.width, "height": content.height} | self._serialize()

    @abstractmethod
    def to_image(self) -> Image.Image:
        """Draws the result on a copy of the image."""

    @abstractmethod
    def _serialize(self) -> JsonObject:
        """Returns the model-specific entries of `to_dict`."""

    @abstractmethod
    def __str__(self) -> str:
        """Formats the result as a table."""

    def __repr__(self) -> str:
        return str(self)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.to_dict(), self.to_image))

    def _repr_png_(self) -> bytes:
        """Jupyter calls this method to display the result."""
        encoded = io.BytesIO()
        self.to_image().save(encoded, "PNG")
        return encoded.getvalue()


def format_table(header: list[str], rows: list[list[str]]) -> str:
    """Aligns the cells in columns. Control characters are escaped, so a row is one line."""
    lines = [[escape_controls(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines
    )


def escape_controls(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]
