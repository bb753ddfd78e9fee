"""The exception for invalid user input, and helpers that format its messages."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class InputError(ValueError):
    """An invalid file, name or flag. Commands print it without a traceback."""

    def __str__(self) -> str:
        # A name from the user's file may contain line breaks.
        return super().__str__().replace("\r", "\\r").replace("\n", "\\n")


@contextmanager
def prefix_errors(location: object) -> Iterator[None]:
    """Prefixes any `InputError` raised in the block with `location`, such as a file and record."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from error


def format_suggestions(query: str, candidates: Iterable[str]) -> str:
    """Returns a sentence that lists the `candidates` most similar to `query`."""
    nearest = difflib.get_close_matches(query, list(candidates), n=3, cutoff=0)
    return f"Nearest: {', '.join(map(repr, nearest))}."


def format_truncated_list(names: Sequence[object], max_count: int = 3) -> str:
    """Joins the first `max_count` of `names`, and appends the count of the remainder."""
    prefix = ", ".join(map(str, names[:max_count]))
    return prefix if len(names) <= max_count else f"{prefix} and {len(names) - max_count} more"
