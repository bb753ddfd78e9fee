"""`python -m experiments.reproduce TABLE... --datasets DIRECTORY`"""

import hashlib
import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from data.common.flags import REQUIRED, Flags, flag
from data.errors import InputError
from experiments.datasets import prepare_dataset
from experiments.plots import draw_table_plot
from experiments.tables import TABLES
from experiments.tables.definitions import FlagValues, Prepared, Row, SourceFile, Table, TrainedRun
from visrel.metrics.report import Report
from visrel.metrics.tables import format_markdown_table, format_mean_and_deviation
from visrel.run_folder import RunDirectory
from visrel.startup import run_model_command


@dataclass(frozen=True, kw_only=True)
class ReproduceOptions(Flags):
    tables: tuple[str, ...] = flag(REQUIRED, ", ".join(TABLES), positional=True)
    datasets: Path | None = flag(None, "the directory of source data; see docs/results.md")
    data_dir: Path | None = flag(None, "for a paper-* table, the prepared full data set")
    work_dir: Path = flag(
        Path("runs/reproduce"), "the output directory for prepared data, runs and tables"
    )

    def __post_init__(self) -> None:
        for name in self.tables:
            if name not in TABLES:
                raise InputError(f"Unknown table {name!r}. The tables are: {', '.join(TABLES)}.")


def reproduce(**flags: Any) -> dict[str, str]:
    """Trains, evaluates and prints each table. Finished runs and their scores are reused."""
    options = ReproduceOptions.of(**flags)
    tables = {}
    for name in options.tables:
        table = TABLES[name]
        reports = [
            [_train_and_evaluate(table, row, seed, options) for seed in row.seeds]
            for row in table.rows
        ]
        tables[name] = _build_markdown_table(table, reports)
        (options.work_dir / f"{name}.md").write_text(tables[name], encoding="utf-8")
        if table.plot_axes:
            draw_table_plot(options.work_dir / f"{name}.png", table, reports)
    print("", *tables.values(), sep="\n")
    return tables


def _build_markdown_table(table: Table, reports: list[list[Report]]) -> str:
    """`reports` has a list for each row, with one report per seed."""
    lines = [["", *table.metrics]]
    headings: dict[str | None, str] = {}
    for row, row_reports in zip(table.rows, reports, strict=True):
        first_report, dataset = row_reports[0], row.dataset or table.dataset
        if dataset not in headings and first_report.baseline:
            label = f"{row.dataset}: " * bool(row.dataset) + "count-based baseline"
            lines.append([label, *_format_cells([first_report.baseline], table.metrics)])
        metric_names = [row.prefix + name for name in table.metrics]
        cells = _format_cells([report.metrics for report in row_reports], metric_names)
        lines.append([row.label, *cells])
        headings.setdefault(dataset, f"{dataset or '--data-dir'}, {first_report.heading}\n\n")
    return "".join(headings.values()) + format_markdown_table(lines)


def _hash_flags(seed: int, flags: FlagValues) -> str:
    return hashlib.sha256(repr((seed, sorted(flags.items()))).encode()).hexdigest()[:8]


def _get_data_directory(dataset: str | None, options: ReproduceOptions) -> Path:
    if dataset:
        return prepare_dataset(dataset, options.datasets, options.work_dir)
    if not options.data_dir:
        raise InputError("A paper-* table requires its prepared data set as --data-dir.")
    return options.data_dir


def _train_run(
    package: str, dataset: str | None, flags: FlagValues, seed: int, options: ReproduceOptions
) -> Path:
    """Returns the run directory."""
    data_directory = _get_data_directory(dataset, options)
    run_name = f"{package}-{flags['recipe']}-{_hash_flags(seed, flags)}"
    run_directory = options.work_dir / data_directory.name / run_name
    importlib.import_module(f"{package}.train").train(
        **_resolve_paths(flags, seed, options),
        seed=seed,
        data_dir=data_directory,
        save_dir=run_directory,
    )
    return run_directory


def _train_and_evaluate(table: Table, row: Row, seed: int, options: ReproduceOptions) -> Report:
    dataset = row.dataset or table.dataset
    # `train` refuses a run whose recipe has changed, or continues it if only its epochs have grown.
    train_dataset = row.train_dataset or dataset
    run_directory = _train_run(table.package, train_dataset, row.train, seed, options)
    epochs = RunDirectory(run_directory).read_manifest().options["epochs"]
    evaluation = {**row.evaluate, "stage": row.stage, "dataset": dataset, "epochs": epochs}
    scores_path = run_directory / f"scores-{_hash_flags(seed, evaluation)}.json"
    # The test split in a user's --data-dir may have changed.
    if dataset and scores_path.exists():
        return TypeAdapter(Report).validate_json(scores_path.read_bytes())
    report: Report = importlib.import_module(f"{table.package}.evaluate").evaluate(
        **_resolve_paths(row.evaluate, seed, options),
        model_checkpoint=run_directory / row.stage,
        data_dir=_get_data_directory(dataset, options) / "test",
        cache=bool(dataset),
        output=scores_path,
    )
    return report


def _format_cells(metrics_per_seed: list[dict[str, float]], names: Sequence[str]) -> list[str]:
    """Formats each metric in percent: its mean, and with several seeds its standard deviation."""
    return [
        format_mean_and_deviation(
            [100 * metrics[name] for metrics in metrics_per_seed if name in metrics],
            decimal_count=1,
        )
        for name in names
    ]


def _resolve_paths(flags: FlagValues, seed: int, options: ReproduceOptions) -> FlagValues:
    """Replaces each `SourceFile`, `Prepared` and `TrainedRun` value with its path."""

    def resolve_value(value: object) -> object:
        if isinstance(value, Prepared):
            return prepare_dataset(value.dataset, options.datasets, options.work_dir) / value.split
        if isinstance(value, SourceFile):
            return (options.datasets or Path()) / value.path
        if isinstance(value, TrainedRun):
            path = _train_run(value.package, value.dataset, value.train, seed, options)
            return path / value.stage
        return value

    return {name: resolve_value(value) for name, value in flags.items()}


if __name__ == "__main__":
    run_model_command(reproduce, ReproduceOptions)
