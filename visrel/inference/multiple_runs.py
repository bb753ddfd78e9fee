"""Extends an `evaluate` command to several runs. This module does not import TensorFlow."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from data.common.files import validate_output_file, write_json
from data.common.flags import Flags, flag, format_flag_name
from data.errors import InputError
from visrel.inference.evaluation_options import EvaluateOptions
from visrel.metrics.aggregate import AggregateReport
from visrel.metrics.report import Report
from visrel.metrics.tables import TableFormat
from visrel.options import is_pretrained


@dataclass(frozen=True, kw_only=True)
class AggregateOptions(Flags):
    """The flags that select the runs and their table. `EvaluateOptions` describes a single run."""

    model_checkpoint: tuple[Path, ...] | None = flag(
        None,
        "a run directory (its best epoch) or a checkpoint file in one; several give the mean and "
        "standard deviation (default: pretrained)",
    )
    table: TableFormat | None = flag(None, "print only a table of the metrics, in this format")

    def __post_init__(self) -> None:
        if self.model_checkpoint == ():
            raise InputError("--model-checkpoint is an empty list. Specify at least one run.")
        run_paths = self.model_checkpoint or ()
        locations = [path if is_pretrained(path) else path.resolve() for path in run_paths]
        for index, location in enumerate(locations):
            if location in locations[:index]:
                raise InputError(f"--model-checkpoint lists {run_paths[index]} twice.")


def _separate_flags(flags: dict[str, Any]) -> tuple[AggregateOptions, list[dict[str, Any]]]:
    """Returns the aggregate options, and the `EvaluateOptions` keywords of each run."""
    names = {field.name for field in dataclasses.fields(AggregateOptions)}
    options = AggregateOptions.of(**{name: flags[name] for name in names & flags.keys()})
    shared_flags = {name: value for name, value in flags.items() if name not in names}
    run_flags = [
        shared_flags | {"model_checkpoint": path} for path in options.model_checkpoint or ()
    ]
    return options, run_flags or [shared_flags]


@dataclass(frozen=True, kw_only=True)
class _CommandOptions(AggregateOptions):
    run_options_type: ClassVar[type[EvaluateOptions]]

    @classmethod
    def validate_early(cls, flags: dict[str, Any]) -> None:
        for run_flags in _separate_flags(flags)[1]:
            cls.run_options_type.validate_early(run_flags)


def create_command_options(options_type: type[EvaluateOptions]) -> type[Flags]:
    """Returns the command line's flags: those of `options_type` and of `AggregateOptions`."""
    return dataclasses.make_dataclass(
        "CommandOptions",
        [],
        bases=(_CommandOptions, options_type),
        namespace={"run_options_type": options_type},
        frozen=True,
        kw_only=True,
    )


def evaluate_runs[OptionsT: EvaluateOptions](
    evaluate_run: Callable[[OptionsT], Report],
    options_type: type[OptionsT],
    flags: dict[str, Any],
    single_run_flags: Sequence[str] = (),
) -> Report:
    """Returns the report of the only run, or the `AggregateReport` of several.

    Args:
        evaluate_run: evaluates one run, prints its report and writes it to `--output`.
        flags: the fields of `options_type` and of `AggregateOptions`.
        single_run_flags: the package's own fields that name an output file of one run.
    """
    aggregate_options, run_flags = _separate_flags(flags)
    run_options = [options_type.of(**keywords) for keywords in run_flags]
    table_format = aggregate_options.table
    if len(run_options) > 1:
        _reject_flags(run_options[0], ["report", *single_run_flags])
        return _aggregate_runs(evaluate_run, run_options, table_format)
    if not table_format:
        return evaluate_run(run_options[0])
    with contextlib.redirect_stdout(sys.stderr):
        report = evaluate_run(run_options[0])
    print(AggregateReport.from_runs({"": report}).format_table(table_format), end="")
    return report


def _aggregate_runs[OptionsT: EvaluateOptions](
    evaluate_run: Callable[[OptionsT], Report],
    run_options: Sequence[OptionsT],
    table_format: TableFormat | None,
) -> AggregateReport:
    output_path = run_options[0].output
    validate_output_file(output_path, Report, "--output")
    # Standard output receives only the final table, so that it can be redirected to a file.
    with contextlib.redirect_stdout(sys.stderr):
        reports = {
            str(options.model_checkpoint): evaluate_run(dataclasses.replace(options, output=None))
            for options in run_options
        }
    aggregate = AggregateReport.from_runs(reports)
    if table_format:
        print(aggregate.heading, file=sys.stderr)
    print(aggregate.format_table(table_format).rstrip() if table_format else aggregate)
    if output_path:
        write_json(output_path, dataclasses.asdict(aggregate))
    return aggregate


def _reject_flags(options: EvaluateOptions, field_names: Sequence[str]) -> None:
    for name in field_names:
        if getattr(options, name):
            raise InputError(
                f"{format_flag_name(name)} describes one run, but --model-checkpoint lists several."
            )
