"""The types that describe a table, and the flag values that several tables share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

type FlagValues = Mapping[str, object]


# The reprs of these flag values are hashed into the names of runs and their scores, so renaming
# a class or a field prevents the reuse of finished runs.
class SourceFile(NamedTuple):
    """A flag value that refers to a file under --datasets."""

    path: str


class Prepared(NamedTuple):
    """A flag value that refers to a prepared split of another data set."""

    dataset: str
    split: str


class TrainedRun(NamedTuple):
    """An `evaluate` flag value that refers to another run, which is trained with the same seed."""

    package: str
    dataset: str
    train: FlagValues
    stage: str = ""


@dataclass(frozen=True)
class Row:
    """The flags of `train` and `evaluate` for one row. Rows with equal `train` flags share a run.

    Attributes:
        seeds: with several, the row reports the mean and the standard deviation.
        prefix: prepended to the table's metric names.
        stage: the stage directory or checkpoint to evaluate, relative to the run directory.
        dataset: replaces the table's data set.
        train_dataset: the data set to train on, if it is not the one that the row is scored on.
        series: the curve of the table's plot that the row is a point of.
    """

    label: str
    train: FlagValues
    evaluate: FlagValues = field(default_factory=dict)
    seeds: tuple[int, ...] = (1234,)
    prefix: str = ""
    stage: str = ""
    dataset: str | None = None
    train_dataset: str | None = None
    series: str = ""


@dataclass(frozen=True)
class Table:
    """Without a `dataset`, the table runs on the user's --data-dir.

    Attributes:
        plot_axes: the metrics on the horizontal and the vertical axis, if the table has a plot.
    """

    package: str
    dataset: str | None
    metrics: tuple[str, ...]
    rows: list[Row]
    plot_axes: tuple[str, str] | None = None


SEEDS = 1234, 1, 2
OFFICIAL_PRIORS = {"knowledge_dir": Prepared("vrd-official", "train")}
BFLOAT16 = {"precision": "bfloat16"}
NO_VALIDATION = {"val_percent": 0}


def define_recipe_table(
    package: str, dataset: str | None, metrics: tuple[str, ...], *recipes: str
) -> Table:
    return Table(
        package, dataset, metrics, [Row(f"`{recipe}`", {"recipe": recipe}) for recipe in recipes]
    )


def define_debias_table(package: str, train: FlagValues, strengths: Sequence[float]) -> Table:
    """Evaluates the same three runs on VRD official with each `--debias` in `strengths`."""
    series = f"{package.upper()}, {train['recipe']} recipe"
    rows = [
        Row(f"`--debias` {strength}", train, {"debias": strength}, SEEDS, series=series)
        for strength in strengths
    ]
    metrics = "predcls/R@50", "predcls/mR@50"
    return Table(package, "vrd-official", metrics, rows, plot_axes=metrics[::-1])
