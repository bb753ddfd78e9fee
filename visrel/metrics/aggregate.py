"""The mean and standard deviation of the reports of several runs on one split."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from data.errors import InputError
from visrel.metrics import tables
from visrel.metrics.report import LabelScores, Report

_DECIMAL_COUNT = 4


@dataclass(frozen=True, kw_only=True)
class AggregateReport(Report):
    """The inherited fields contain the means of the metrics that every run has.

    Attributes:
        metrics_std, baseline_std: sample standard deviations. Empty for a single run.
        runs: each run's own report, by its `--model-checkpoint`.
    """

    metrics_std: dict[str, float]
    baseline_std: dict[str, float]
    runs: dict[str, Report]

    @classmethod
    def from_runs(cls, runs: dict[str, Report]) -> AggregateReport:
        reports = list(runs.values())
        metrics = [report.metrics for report in reports]
        baselines = [report.baseline for report in reports]
        if not _collect_shared_values(metrics):
            raise InputError(f"The runs {', '.join(runs)} have no metric in common.")
        return cls(
            reports[0].split,
            reports[0].images,
            _describe_protocols(runs),
            _compute_means(metrics),
            _compute_means(baselines),
            _average_label_scores([report.per_class for report in reports]),
            _average_label_scores([report.per_predicate for report in reports]),
            metrics_std=_compute_deviations(metrics),
            baseline_std=_compute_deviations(baselines),
            runs=runs,
        )

    def __str__(self) -> str:
        return f"{self.heading}\n\n{self.format_table('markdown').rstrip()}"

    def format_table(self, table_format: tables.TableFormat) -> str:
        """Returns a table with one row per metric. CSV has unrounded values in separate columns."""
        if table_format == "csv":
            return tables.format_csv_table(self._list_numeric_rows())
        is_latex = table_format == "latex"
        format_rows = tables.format_latex_table if is_latex else tables.format_markdown_table
        return format_rows(self._list_formatted_rows())

    def _list_formatted_rows(self) -> tables.Rows:
        reports = self.runs.values()
        columns = {"model": _collect_shared_values([report.metrics for report in reports])}
        if self.baseline:
            columns["baseline"] = _collect_shared_values([report.baseline for report in reports])
        rows = [["metric", *columns]]
        for name in self.metrics:
            cells = (
                tables.format_mean_and_deviation(column.get(name, []), _DECIMAL_COUNT)
                for column in columns.values()
            )
            rows.append([name, *cells])
        return rows

    def _list_numeric_rows(self) -> tables.Rows:
        columns = {
            "mean": self.metrics,
            "std": self.metrics_std,
            "baseline_mean": self.baseline,
            "baseline_std": self.baseline_std,
        }
        rows = [["metric", *columns]]
        for name in self.metrics:
            rows.append([name, *(str(column.get(name, "")) for column in columns.values())])
        return rows


def _collect_shared_values[T](mappings: Sequence[dict[str, T]]) -> dict[str, list[T]]:
    """Returns the values of each key that all `mappings` have."""
    return {
        key: [mapping[key] for mapping in mappings]
        for key in mappings[0]
        if all(key in mapping for mapping in mappings)
    }


def _compute_means(run_metrics: Sequence[dict[str, float]]) -> dict[str, float]:
    shared_values = _collect_shared_values(run_metrics)
    return {name: statistics.fmean(values) for name, values in shared_values.items()}


def _compute_deviations(run_metrics: Sequence[dict[str, float]]) -> dict[str, float]:
    shared_values = _collect_shared_values(run_metrics) if len(run_metrics) > 1 else {}
    return {name: tables.compute_deviation(values) for name, values in shared_values.items()}


def _average_label_scores(run_scores: Sequence[dict[str, LabelScores]]) -> dict[str, LabelScores]:
    """Omits a label whose count differs between runs, because its ground truth then differs."""
    return {
        name: LabelScores(
            scores[0].count,
            _compute_means([entry.metrics for entry in scores]),
            _compute_means([entry.baseline for entry in scores]),
        )
        for name, scores in _collect_shared_values(run_scores).items()
        if len({entry.count for entry in scores}) == 1
    }


def _describe_protocols(runs: dict[str, Report]) -> str:
    reports = list(runs.values())
    sentences = [f"Mean and sample standard deviation of {len(reports)} runs."]
    all_names = {name for report in reports for name in report.metrics}
    shared_names = _collect_shared_values([report.metrics for report in reports])
    if omitted_count := len(all_names) - len(shared_names):
        sentences.append(f"{omitted_count} metric(s) that only some runs have are omitted.")
    if len({report.protocol for report in reports}) == 1:
        sentences.append(reports[0].protocol)
    else:
        sentences.append("Their protocols differ.")
        sentences.extend(f"{name}: {report.protocol}" for name, report in runs.items())
    return " ".join(sentences)
