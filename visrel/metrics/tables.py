"""Formats rows of text as a Markdown, CSV or LaTeX table. The first row is the header."""

import csv
import io
import statistics
from collections.abc import Sequence
from typing import Literal

import numpy as np

TableFormat = Literal["markdown", "csv", "latex"]
type Rows = Sequence[Sequence[str]]

_LATEX_ESCAPES = str.maketrans(
    {character: rf"\{character}" for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"±": r"$\pm$"}
)


def compute_deviation(values: Sequence[float]) -> float:
    """Returns the sample standard deviation of at least two `values`, or NaN if one is NaN."""
    return float(np.std(values, ddof=1))


def format_mean_and_deviation(values: Sequence[float], decimal_count: int) -> str:
    """Formats the mean of `values` and, if there are several, their sample standard deviation."""
    if not values:
        return ""
    deviation = f" ± {compute_deviation(values):.{decimal_count}f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.{decimal_count}f}{deviation}"


def format_markdown_table(rows: Rows) -> str:
    header, *body = rows
    return "".join(
        f"| {' | '.join(cell.replace('|', r'\|') for cell in row)} |\n"
        for row in (header, ["---"] * len(header), *body)
    )


def format_csv_table(rows: Rows) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def format_latex_table(rows: Rows) -> str:
    """Returns a `tabular` environment that needs no LaTeX package."""
    header, *body = (
        " & ".join(cell.translate(_LATEX_ESCAPES) for cell in row) + r" \\" for row in rows
    )
    begin = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    lines = begin, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"
    return "".join(f"{line}\n" for line in lines)
