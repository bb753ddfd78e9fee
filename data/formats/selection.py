"""Selects a vocabulary for datasets whose labels are free-form text."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from data.errors import InputError
from data.vocabulary import LabelMap, canonicalize_name

# Iterative Reasoning's threshold for the class count files that are released with its data.
MIN_LISTED_COUNT = 5


@dataclass(frozen=True)
class Selection:
    """The criteria for selecting classes or predicates. None means the reader's default.

    Attributes:
        names: the exact names to select, regardless of their counts.
        top_k: the maximum number of names. The most frequent names are selected.
        min_count: the minimum number of occurrences of a selected name.
    """

    names: LabelMap | None = None
    top_k: int | None = None
    min_count: int | None = None

    def select_names(
        self,
        counts: Mapping[str, int],
        label_type: str,
        default_top_k: int | None = None,
        default_min_count: int = 1,
    ) -> LabelMap:
        """Returns `names` if it is set, and otherwise the selected keys of `counts`, in order."""
        if self.names is not None:
            return self.names
        top_counts = Counter(counts).most_common(self.top_k or default_top_k)
        min_count = self.min_count or default_min_count
        selected_names = {name for name, count in top_counts if count >= min_count}
        return LabelMap((name for name in counts if name in selected_names), label_type)


def parse_name_counts(lines: Iterable[tuple[str, str]], path: Path) -> Counter[str]:
    """Parses one `(name, count)` per line of `path`, and sums the counts of equal names."""
    counts: Counter[str] = Counter()
    for line_number, (name, count) in enumerate(lines, 1):
        if not (name.strip() and re.fullmatch(r"\s*\d{1,18}\s*", count)):
            raise InputError(
                f"{path}, at line {line_number}: expected a name and a non-negative integer, "
                f"not {name!r} and {count!r}."
            )
        counts[canonicalize_name(name)] += int(count.strip())
    return counts
