"""Plots one metric of a table against another."""

import itertools
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from experiments.tables.definitions import Table
from visrel.metrics.report import Report


def draw_table_plot(path: Path, table: Table, reports: list[list[Report]]) -> None:
    """Draws a curve for each series of rows. Bars show the standard deviation over the seeds."""
    assert table.plot_axes
    figure = Figure((5.5, 3.8), layout="constrained")
    axes = figure.subplots()
    rows = zip(table.rows, reports, strict=True)
    for series, group in itertools.groupby(rows, lambda entry: entry[0].series):
        series_rows, series_reports = zip(*group, strict=True)
        # The axes are the rows, the seeds and the two metrics.
        points = 100 * np.array(
            [
                [[report.metrics[name] for name in table.plot_axes] for report in row_reports]
                for row_reports in series_reports
            ]
        )
        means, deviations = points.mean(axis=1), points.std(axis=1, ddof=1)
        axes.errorbar(*means.T, *deviations.T[::-1], marker="o", markersize=4, label=series)
        for row, point in zip(series_rows, means, strict=True):
            axes.annotate(row.label.split()[-1], point, (4, 5), textcoords="offset points")
    baseline_x, baseline_y = (100 * reports[0][0].baseline[name] for name in table.plot_axes)
    axes.plot(baseline_x, baseline_y, "ks", label="count-based baseline")
    axes.axhline(baseline_y, color="gray", linestyle=":", linewidth=1)
    axes.set(xlabel=f"{table.plot_axes[0]} (%)", ylabel=f"{table.plot_axes[1]} (%)")
    axes.margins(0.08)
    axes.legend()
    figure.savefig(path, dpi=110)
