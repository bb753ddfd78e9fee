"""The flags of `search`. It does not import TensorFlow."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from pydantic import PositiveInt

from data.common.files import validate_output_file, validate_output_image
from data.common.flags import REQUIRED, Flags, flag
from data.errors import InputError
from visrel.inference.options import RunOptions
from visrel.options import Fraction
from visrel.results import JsonObject

DEFAULT_SHORTLIST_SIZE = 500


class _QueryRecord(TypedDict):
    query: tuple[str, str, str]
    matches: list[JsonObject]


class _MatchesFile(TypedDict):
    """What identifies an earlier `--output`."""

    queries: list[_QueryRecord]


@dataclass(frozen=True, kw_only=True)
class IndexOptions(RunOptions):
    """The arguments of `load_searcher`."""

    images: tuple[str | Path, ...] = flag(
        REQUIRED, "image files or directories of them, after any quoted queries", positional=True
    )
    index_dir: Path | None = flag(
        None, "the directory for the index (default: in the user's cache directory)"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.images:
            raise InputError("Give at least one image file or directory.")
        for path in self.images:
            if not (path and Path(path).exists()):
                raise InputError(f"{path or repr(path)} does not exist.")


@dataclass(frozen=True, kw_only=True)
class RankingOptions(Flags):
    top: PositiveInt | None = flag(
        None, "the maximum number of matches per query (default: show 10, and write all to JSON)"
    )
    min_score: Fraction = flag(0.0, "the minimum score of a match")
    shortlist_size: PositiveInt = flag(
        DEFAULT_SHORTLIST_SIZE,
        "the number of images, preselected by the query's names, whose relationships are scored",
    )


@dataclass(frozen=True, kw_only=True)
class SearchOptions(RankingOptions, IndexOptions):
    query: tuple[str, ...] = flag(
        (),
        'such as "person riding a horse" or "person,ride,horse"; one part may be ?; repeatable',
        repeated=True,
    )
    output: Path | None = flag(None, "a JSON file for the matches (default: print them)")
    contact_sheet: Path | None = flag(None, "a PNG or JPEG file that shows the best matches")

    def __post_init__(self) -> None:
        queries = tuple(map(str, itertools.takewhile(_is_query, self.images)))
        # The last argument is a misspelled path, unless it is the only query.
        if len(queries) == len(self.images) and (self.query or queries[1:]):
            queries = queries[:-1]
        object.__setattr__(self, "query", self.query + queries)
        object.__setattr__(self, "images", self.images[len(queries) :])
        if not self.query:
            raise InputError('Give a query in quotes, such as "person riding a horse".')
        super().__post_init__()
        validate_output_file(self.output, _MatchesFile, "--output")
        if sheet := self.contact_sheet:
            if sheet.suffix.lower() not in (".png", ".jpg", ".jpeg") or sheet.is_dir():
                raise InputError(f"--contact-sheet {sheet} must be a .png or .jpg file.")
            if self.output and self.output.resolve() == sheet.resolve():
                raise InputError("--output and --contact-sheet must be different files.")
            validate_output_image(sheet, "--contact-sheet")


def _is_query(argument: str | Path) -> bool:
    has_several_words = isinstance(argument, str) and re.search(r"[\s,]", argument)
    return bool(has_several_words) and not Path(argument).exists()
