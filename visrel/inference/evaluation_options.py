"""The flags of `evaluate`. This module does not import TensorFlow."""

from dataclasses import dataclass
from pathlib import Path

from data.common.flags import REQUIRED, flag
from visrel.inference.options import RunOptions


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(RunOptions):
    """The flags for one run. `multiple_runs.AggregateOptions` extends them to several."""

    data_dir: Path = flag(REQUIRED, "the prepared split to evaluate, such as datasets/vrd/test")
    output: Path | None = flag(None, "a JSON file to write the metrics to")
    report: Path | None = flag(None, "an HTML file to write the error report to")
    cache: bool = flag(False, "cache the outputs of frozen layers on disk")
    cache_dir: Path | None = flag(
        None, "the directory for --cache and for converted data (default: inside the split)"
    )
