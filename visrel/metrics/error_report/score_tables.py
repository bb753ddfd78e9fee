"""The tables of the overall, per-class and per-predicate metrics."""

import json
import re
from collections import defaultdict
from string.templatelib import Template

from visrel.metrics.report import LabelScores, Report

_LOWER_IS_BETTER = re.compile(r"(^|_)(kl|loss)$")


def render_metric_tables(report: Report) -> Template:
    """Renders one table for each prefix of the metric names, such as `predcls/`."""
    groups: dict[str, list[str]] = defaultdict(list)
    for name in report.metrics:
        match = re.match(r".*/|(subject|object)_", name)
        groups[match[0] if match else ""].append(name)
    tables = []
    for prefix, names in sorted(groups.items(), key=lambda item: -len(item[1])):
        rows = [
            t"""<tr><th>{name.removeprefix(prefix)}</th>
            {_render_cells(_format_scores(name, report.metrics, report.baseline))}</tr>"""
            for name in names
        ]
        header = _render_score_header(any(name in report.baseline for name in names))
        tables.append(
            t"""<table class="scores"><thead><tr><th>{prefix[:-1] or "metric"}</th>{header}</tr>
            </thead><tbody>{rows}</tbody></table>"""
        )
    return t'<div class="metric-tables">{tables}</div>'


def render_label_table(
    label_type: str, scores: dict[str, LabelScores], preferred_metric: str
) -> Template:
    """Renders a sortable table of one metric, with a menu of the other metrics in `scores`."""
    first_scores = next(iter(scores.values()))
    names = sorted(first_scores.metrics, key=lambda name: not name.endswith(preferred_metric))
    rows = []
    for label, entry in sorted(scores.items(), key=lambda item: -item[1].count):
        cells = [_format_scores(name, entry.metrics, entry.baseline) for name in names]
        cells_json = json.dumps(cells, separators=(",", ":"))
        rows.append(
            t"""<tr data-cells="{cells_json}"><th><bdi>{label}</bdi></th>
            <td>{entry.count:,}</td>{_render_cells(cells[0])}</tr>"""
        )
    options = [t"<option>{name}</option>" for name in names]
    return t"""<div class="table-view" id="per-{label_type}"><h3>Per {label_type}</h3>
    <div class="controls"><input type="search" placeholder="Filter" aria-label="Filter">
    <select aria-label="Metric" autocomplete="off">{options}</select></div>
    <div class="scroll"><table class="scores sortable"><thead><tr><th>{label_type}</th>
    <th class="number" aria-sort="descending">count</th>
    {_render_score_header(bool(first_scores.baseline))}</tr></thead>
    <tbody>{rows}</tbody></table></div></div>"""


def _render_score_header(has_baseline: bool) -> list[Template]:
    titles = ["model", "baseline", "difference"] if has_baseline else ["model"]
    return [t'<th class="number">{title}</th>' for title in titles]


def _format_scores(
    name: str, metrics: dict[str, float], baseline: dict[str, float]
) -> list[tuple[str, str]]:
    """Returns the text and the CSS class of the model, baseline and difference cells."""
    cells = [(f"{metrics[name]:.3f}", "model")]
    if name in baseline:
        difference = round(metrics[name] - baseline[name], 3)
        is_better = (difference < 0) == bool(_LOWER_IS_BETTER.search(name))
        difference_cell = f"{difference:+.3f}", "better" if is_better else "worse"
        return [*cells, (f"{baseline[name]:.3f}", ""), difference_cell if difference else ("0", "")]
    return cells


def _render_cells(cells: list[tuple[str, str]]) -> list[Template]:
    return [t'<td class="{css_class}">{text}</td>' for text, css_class in cells]
