"""When `experiments.reproduce` reuses a saved score. Training and evaluation are mocks."""

import importlib
import shutil

import pytest

from data.errors import InputError
from experiments import reproduce
from experiments.tables.definitions import Row, Table
from tests.test_released_formats import VERSION_1
from visrel.metrics.report import Report
from visrel.run_folder import RunDirectory


@pytest.fixture
def run_table(tmp_path, monkeypatch):
    """Returns a function from the recipe's epochs to the number of the table's evaluation."""
    numbers = iter(range(1, 10))

    def evaluate(output, **_):
        report = Report("test", 1, "mock", {"number": next(numbers) / 100}, {})
        report.print_and_save(output)
        return report

    def run_table(epochs, **evaluation_flags):
        def train(save_dir, **_):
            if epochs is None:
                raise InputError("The recipe has changed.")
            shutil.copytree(VERSION_1 / "dsr", save_dir, dirs_exist_ok=True)
            manifest = RunDirectory(save_dir).read_manifest()
            manifest.options["epochs"] = epochs
            RunDirectory(save_dir).write_manifest(manifest)

        table = Table("dsr", "shapes", ("number",), [Row("row", {"recipe": "a"}, evaluation_flags)])
        monkeypatch.setitem(reproduce.TABLES, "mock", table)
        monkeypatch.setattr(importlib.import_module("dsr.train"), "train", train)
        text = reproduce.reproduce(tables="mock", work_dir=tmp_path)["mock"]
        return float(text.strip().split("|")[-2])

    monkeypatch.setattr(importlib.import_module("dsr.evaluate"), "evaluate", evaluate)
    monkeypatch.setattr(reproduce, "prepare_dataset", lambda name, *_: tmp_path / name)
    return run_table


def test_score_is_reused_until_the_epochs_or_the_evaluation_flags_change(run_table):
    assert [run_table(2), run_table(2), run_table(3), run_table(3, k=1)] == [1, 1, 2, 3]


def test_saved_score_does_not_hide_a_changed_recipe(run_table):
    run_table(2)
    with pytest.raises(InputError, match="recipe has changed"):
        run_table(None)
