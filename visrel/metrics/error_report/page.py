"""Assembles the error report from the scores and the error analyses of one run."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from string.templatelib import Template

from data.common.files import IMAGE_CREATOR, write_file_atomically
from data.store import Store
from visrel.metrics.error_analysis import MAX_MISSES_PER_CAUSE, Cause, ErrorAnalysis
from visrel.metrics.error_report import examples, score_tables
from visrel.metrics.error_report.markup import render_html
from visrel.metrics.report import Report

_CONFUSION_COUNT = 10
_CONFUSION_TITLES = {
    Cause.WRONG_CLASS: "Most frequent class confusions",
    Cause.WRONG_PREDICATE: "Most frequent predicate confusions",
}
_CONTENT_POLICY = (
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
)


def write_error_report(
    path: Path, title: str, report: Report, analyses: Sequence[ErrorAnalysis], store: Store
) -> None:
    """Writes the page to `path`. The image indices of `analyses` refer to `store`."""
    image_indices = (image.image_index for entry in analyses for image in entry.worst_images)
    preferred_metric = analyses[0].metric_name if analyses else ""
    label_tables = [
        score_tables.render_label_table(label_type, scores, preferred_metric)
        for label_type, scores in (("class", report.per_class), ("predicate", report.per_predicate))
        if scores
    ]
    tabs = [t"<button>{entry.task}</button>" for entry in analyses] if len(analyses) > 1 else []
    # `validate_output_image` recognizes an earlier report by the comment.
    page = t"""<!doctype html>
<!-- {IMAGE_CREATOR} -->
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_CONTENT_POLICY}">
<title>{title} on {report.split}: error report</title>
<style>{_read_asset("page.css")}{examples.render_image_styles(store, image_indices)}</style>
</head><body>
<header><h1>Error report: <bdi>{title}</bdi> on <bdi>{report.split}</bdi></h1>
<p class="muted">{report.images:,} images. {report.protocol}</p></header>
<nav><a href="#metrics">Metrics</a><a href="#labels">Labels</a><a href="#errors">Errors</a>
<span class="tabs">{tabs}</span></nav>
<div class="summaries">{[_render_summary(analysis) for analysis in analyses]}</div>
<section id="metrics"><h2>Metrics</h2>{score_tables.render_metric_tables(report)}</section>
<section id="labels"><h2>Labels</h2><div class="columns">{label_tables}</div></section>
<section id="errors">{[_render_analysis(analysis, store) for analysis in analyses]}</section>
<script>{_read_asset("page.js")}</script>
</body></html>
"""
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_text(render_html(page), encoding="utf-8", errors="backslashreplace")


def _read_asset(name: str) -> Template:
    """Returns a file of this package as literal markup, which is not escaped."""
    return Template(Path(__file__).with_name(name).read_text(encoding="utf-8"))


def _render_summary(analysis: ErrorAnalysis) -> Template:
    """Renders a bar that divides the task's ground truth by outcome."""
    miss_count, total_count = analysis.cause_counts.total(), analysis.total_count
    counts = [(None, total_count - miss_count), *analysis.cause_counts.most_common()]
    segments = [
        t'<span class="{examples.get_cause_class(cause)}" style="flex:{count}"></span>'
        for cause, count in counts
        if count
    ]
    legend = [
        examples.render_cause(cause, f" {count / total_count:.0%}") for cause, count in counts
    ]
    return t"""<a href="#errors"><strong>{analysis.task}</strong> <span class="muted">
    {miss_count:,} of {total_count:,} {analysis.unit} missed</span>
    <div class="stack">{segments}</div>{legend}</a>"""


def _render_analysis(analysis: ErrorAnalysis, store: Store) -> Template:
    miss_count, total_count = analysis.cause_counts.total(), analysis.total_count
    cause_rows = [
        t"""<tr class="{examples.get_cause_class(cause)}"><th>{examples.render_cause(cause)}</th>
        <td class="number">{count:,}</td><td class="number">{count / total_count:.1%}</td>
        <td class="bar"><span style="width:{count / max(miss_count, 1):.1%}"></span></td>
        <td class="muted">{description}</td></tr>"""
        for cause, description in analysis.cause_descriptions.items()
        for count in [analysis.cause_counts[cause]]
    ]
    return t"""<div class="task" data-task="{analysis.task}"><h2>Errors: {analysis.task}</h2>
    <p><strong>{miss_count:,} of {total_count:,} {analysis.unit} are missed
    ({miss_count / total_count:.1%}).</strong> {analysis.criterion}</p>
    <table class="causes"><thead><tr><th>cause</th><th class="number">misses</th>
    <th class="number">of {analysis.unit}</th><th></th><th>definition</th></tr></thead>
    <tbody>{cause_rows}</tbody></table>
    {_render_misses(analysis, store) if miss_count else ""}</div>"""


def _render_misses(analysis: ErrorAnalysis, store: Store) -> Template:
    confusion_tables = [
        _render_confusions(title, analysis.confusions[cause])
        for cause, title in _CONFUSION_TITLES.items()
        if analysis.confusions[cause]
    ]
    notice = "" if store.has_images else " The split has no pixels, so only the boxes are drawn."
    return t"""<div class="columns">{confusion_tables}</div>
    <h3>All misses</h3>{_render_miss_table(analysis, store)}
    <h3>Worst images</h3>
    <p class="muted">These images have the most misses. Each row pairs a ground-truth annotation
    with the nearest prediction. Point at a row to show only that pair.{notice}</p>
    {[examples.render_example(image, store, analysis.unit) for image in analysis.worst_images]}"""


def _render_confusions(title: str, counts: Counter[tuple[str, str]]) -> Template:
    top_counts = counts.most_common(_CONFUSION_COUNT)
    rows = [
        t"""<tr><td><bdi>{expected}</bdi></td><td><bdi>{actual}</bdi></td>
        <td class="number">{count:,}</td>
        <td class="bar"><span style="width:{count / top_counts[0][1]:.1%}"></span></td></tr>"""
        for (expected, actual), count in top_counts
    ]
    return t"""<div><h3>{title}</h3><table class="confusions"><thead><tr><th>ground truth</th>
    <th>prediction</th><th class="number">misses</th><th></th></tr></thead>
    <tbody>{rows}</tbody></table></div>"""


def _render_miss_table(analysis: ErrorAnalysis, store: Store) -> Template:
    rows = [
        t"""<tr><td>{examples.render_cause(cause)}</td>
        <td>{examples.render_names(miss.ground_truth)}</td>
        <td>{examples.render_names(miss.prediction)}<span class="muted">{miss.detail}</span></td>
        <td><bdi>{store[miss.image_index].name}</bdi></td></tr>"""
        for cause in analysis.cause_descriptions
        for miss in analysis.misses[cause]
    ]
    summary = f"List the {len(rows):,} missed {analysis.unit}"
    if len(rows) < analysis.cause_counts.total():
        summary += f" that are among the first {MAX_MISSES_PER_CAUSE:,} of their cause"
    return t"""<details class="table-view"><summary>{summary}</summary><div class="controls">
    <input type="search" placeholder="Filter by cause, name or image" aria-label="Filter"></div>
    <div class="scroll"><table class="sortable"><thead><tr><th>cause</th><th>ground truth</th>
    <th>nearest prediction</th><th>image</th></tr></thead><tbody>{rows}</tbody></table></div>
    </details>"""
