"""The results of a search: typed records, JSON, a table and a contact sheet."""

import io
import itertools
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo

from data.common import files, visualization
from data.common.parallel import map_with_prefetch
from data.common.text import report_missing_fonts
from data.errors import InputError
from visrel.inference.inputs import load_input_image
from visrel.inference.scene_graphs import Box, format_box
from visrel.results import JsonObject, escape_controls, format_table

_TILE_SIZE = 320
_COLUMN_COUNT = 5
_MAX_TILE_COUNT = 200


@dataclass(frozen=True)
class MatchedEntity:
    name: str
    box: Box

    def to_dict(self) -> JsonObject:
        return {"name": self.name, "box": list(self.box)}


@dataclass(frozen=True)
class Match:
    """An image and its best pair of boxes. The names replace the query's wildcard."""

    image: Path
    score: float
    subject: MatchedEntity
    predicate: str
    object: MatchedEntity

    @property
    def text(self) -> str:
        return f"{self.subject.name} {self.predicate} {self.object.name}"

    def to_dict(self) -> JsonObject:
        return {
            "image": str(self.image),
            "score": self.score,
            "subject": self.subject.to_dict(),
            "predicate": self.predicate,
            "object": self.object.to_dict(),
        }


@dataclass(frozen=True)
class QueryMatches:
    """`matches` are in descending order of score. `notice` explains any change to the query."""

    query: tuple[str, str, str]
    matches: list[Match]
    notice: str | None = None

    def to_dict(self) -> JsonObject:
        notice = {"notice": self.notice} if self.notice else {}
        matches = [match.to_dict() for match in self.matches]
        return {"query": list(self.query), **notice, "matches": matches}


@dataclass(frozen=True, repr=False)
class SearchResults:
    """The table and the contact sheet show the first `display_count` matches of each query."""

    queries: list[QueryMatches]
    display_count: int

    def to_dict(self) -> JsonObject:
        """Returns the JSON object that `search --output` writes."""
        return {"queries": [result.to_dict() for result in self.queries]}

    def to_image(self) -> Image.Image:
        """Draws the contact sheet, with a grid of matches under each query. Reads their images."""
        results = self.queries[: _MAX_TILE_COUNT // _COLUMN_COUNT]
        row_count = _MAX_TILE_COUNT // _COLUMN_COUNT // len(results)
        tile_count = min(self.display_count, row_count * _COLUMN_COUNT)
        return visualization.stack_vertically([_draw_grid(entry, tile_count) for entry in results])

    def write_json(self, path: Path) -> None:
        files.write_json(path, self.to_dict())

    def write_contact_sheet(self, path: Path) -> None:
        """Writes PNG or JPEG by the suffix, with the mark that excludes it from later searches."""
        report_missing_fonts(" ".join(result.query) for result in self.queries)
        image = self.to_image()
        with files.write_file_atomically(path) as temporary_path:
            if path.suffix.lower() == ".png":
                metadata = PngInfo()
                metadata.add_text("Software", files.IMAGE_CREATOR)
                image.save(temporary_path, "PNG", pnginfo=metadata)
            else:
                image.save(temporary_path, "JPEG", quality=90, comment=files.IMAGE_CREATOR)

    def __str__(self) -> str:
        return "\n\n".join(_format_matches(result, self.display_count) for result in self.queries)

    def __repr__(self) -> str:
        return str(self)

    def _repr_png_(self) -> bytes:
        """Jupyter calls this method to display the result."""
        encoded = io.BytesIO()
        self.to_image().save(encoded, "PNG")
        return encoded.getvalue()


def _format_matches(result: QueryMatches, max_count: int) -> str:
    rows = [
        [
            *(f"{match.score:.3f}", str(match.image), match.text),
            *(format_box(entity.box) for entity in (match.subject, match.object)),
        ]
        for match in result.matches[:max_count]
    ]
    header = ["score", "image", "relationship", "subject box", "object box"]
    table = format_table(header, rows) if rows else "no matches"
    return f"{escape_controls(', '.join(result.query))}\n{table}"


def _draw_grid(result: QueryMatches, max_count: int) -> Image.Image:
    tiles = list(map_with_prefetch(_draw_tile, result.matches[:max_count]))
    tiles = tiles or [visualization.draw_text_cell("no matches", _TILE_SIZE, 30)]
    rows = itertools.batched(tiles, _COLUMN_COUNT, strict=False)
    grid = visualization.stack_vertically(list(map(visualization.stack_horizontally, rows)))
    return visualization.add_caption(grid, ", ".join(result.query), size=22)


def _draw_tile(match: Match) -> Image.Image:
    try:
        canvas = visualization.Canvas(load_input_image(match.image).content, _TILE_SIZE)
    except InputError:  # The file was removed or replaced after it was indexed.
        image = visualization.draw_text_cell("unreadable image", _TILE_SIZE, _TILE_SIZE)
    else:
        canvas.draw_box(match.subject.box, visualization.PALETTE[0], match.subject.name)
        canvas.draw_box(match.object.box, visualization.PALETTE[1], match.object.name)
        image = ImageOps.pad(canvas.render(), (_TILE_SIZE, _TILE_SIZE), color=(240, 240, 240))
    image = visualization.add_caption(image, match.image.name, size=12)
    return visualization.add_caption(image, f"{match.score:.3f}  {match.text}")
