"""`python -m experiments.benchmark [NAME...] [--output times.json]`"""

import contextlib
import fnmatch
import gc
import io
import shutil
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import PositiveInt

from data.common.files import write_json
from data.common.flags import Flags, flag
from data.errors import InputError, format_suggestions
from visrel.startup import run_model_command

if TYPE_CHECKING:
    from experiments.speed.timing import Timing


@dataclass(frozen=True, kw_only=True)
class BenchmarkOptions(Flags):
    names: tuple[str, ...] = flag(
        (), "benchmark names, prefixes or glob patterns (default: all)", positional=True
    )
    output: Path | None = flag(None, "a JSON file to write the timings to")
    repeats: PositiveInt = flag(1, "the number of passes, whose median and range are reported")


def benchmark(**flags: Any) -> dict[str, dict[str, float]]:
    """Times this toolkit against reference implementations of the released code, or lower bounds.

    Takes the fields of `BenchmarkOptions`. Returns `summarize_timings` for each benchmark.
    """
    options = BenchmarkOptions.of(**flags)
    from experiments.speed import (
        dsr,
        interfaces,
        kern,
        pretrained,
        reasoning,
        recall,
        scale,
        search,
        ssas,
    )

    modules = ssas, dsr, kern, reasoning, recall, interfaces, scale, pretrained, search
    benchmarks = {name: measure for module in modules for name, measure in module.TIMINGS.items()}
    selected_names = _select_benchmarks(benchmarks, options.names or ("*",))

    samples, summaries = defaultdict(list), {}
    print(f"{'':36}{'seconds':>10}{'baseline':>10}{'ratio':>8}{'min':>8}{'max':>8}")
    for _ in range(options.repeats):
        for name, timing in _run_benchmarks({name: benchmarks[name] for name in selected_names}):
            samples[name].append(timing)
            summaries[name] = summarize_timings(samples[name])
            print(_format_row(name, summaries[name]), flush=True)
            if options.output:
                write_json(options.output, summaries)
    return summaries


def _run_benchmarks(
    benchmarks: dict[str, Callable[[Path], Timing]],
) -> Iterator[tuple[str, Timing]]:
    with tempfile.TemporaryDirectory() as root:
        for name, measure in benchmarks.items():
            work_directory = Path(root, name)
            work_directory.mkdir()
            with contextlib.redirect_stdout(io.StringIO()):
                timing = measure(work_directory)
            shutil.rmtree(work_directory)
            gc.collect()
            yield name, timing


def summarize_timings(timings: Sequence[Timing]) -> dict[str, float]:
    """Returns the median of each measured field, and the median and range of the speedups."""
    columns = zip(timings[0]._fields, zip(*timings, strict=True), strict=True)
    ratios = [timing.baseline_seconds / timing.seconds for timing in timings]
    return {name: statistics.median(values) for name, values in columns if all(values)} | {
        "ratio": statistics.median(ratios),
        "min_ratio": min(ratios),
        "max_ratio": max(ratios),
    }


def _format_row(name: str, summary: dict[str, float]) -> str:
    row = f"{name:36}{summary['seconds']:10.4f}{summary['baseline_seconds']:10.4f}"
    row += "".join(f"{summary[key]:8.2f}" for key in ("ratio", "min_ratio", "max_ratio"))
    if "megabytes" in summary:
        row += f"  ({summary['megabytes']:.0f} MB, {summary['baseline_megabytes']:.0f} MB)"
    return row


def _select_benchmarks(names: Collection[str], patterns: Sequence[str]) -> list[str]:
    """Returns each matching name once. A pattern without a full match is treated as a prefix."""
    selected_names = []
    for pattern in patterns:
        matches = fnmatch.filter(names, pattern) or fnmatch.filter(names, f"{pattern}*")
        if not matches:
            raise InputError(
                f"No benchmark matches {pattern!r}. {format_suggestions(pattern, names)}"
            )
        selected_names += matches
    return list(dict.fromkeys(selected_names))


if __name__ == "__main__":
    run_model_command(benchmark, BenchmarkOptions)
