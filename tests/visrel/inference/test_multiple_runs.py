"""The aggregation of several runs, with fixed reports in place of models."""

import json
import runpy
from pathlib import Path

import pytest

from data.errors import InputError
from tests.models import get_command
from visrel.inference.evaluation_options import EvaluateOptions
from visrel.inference.multiple_runs import evaluate_runs
from visrel.metrics.report import LabelScores, Report

RELEASED = Path(__file__).parents[2] / "released/1"
RECALLS = {"a": 0.25, "b": 0.5, "c": 0.75}


def evaluate_run(options):
    name = options.model_checkpoint.name
    metrics = {"k_1/R@50": RECALLS[name], f"only_{name}": 1.0}
    per_class = {"dog": LabelScores(3, metrics)}
    report = Report("test", 2, "Protocol.", metrics, {"k_1/R@50": 0.125}, per_class)
    report.print_and_save(options.output)
    return report


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in RECALLS:
        Path(name).mkdir()
    return lambda **flags: evaluate_runs(evaluate_run, EvaluateOptions, flags | {"data_dir": "x"})


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (
            "markdown",
            "| metric | model | baseline |\n| --- | --- | --- |\n"
            "| k_1/R@50 | 0.5000 ± 0.2500 | 0.1250 ± 0.0000 |\n",
        ),
        ("csv", "metric,mean,std,baseline_mean,baseline_std\nk_1/R@50,0.5,0.25,0.125,0.0\n"),
        (
            "latex",
            "\\begin{tabular}{lrr}\n\\hline\nmetric & model & baseline \\\\\n\\hline\n"
            "k\\_1/R@50 & 0.5000 $\\pm$ 0.2500 & 0.1250 $\\pm$ 0.0000 \\\\\n"
            "\\hline\n\\end{tabular}\n",
        ),
    ],
)
def test_standard_output_contains_only_the_table(evaluate, capsys, table, expected):
    evaluate(model_checkpoint=list(RECALLS), table=table)
    output = capsys.readouterr()
    assert output.out == expected
    assert "3 runs. 3 metric(s) that only some runs have are omitted. Protocol." in output.err


def test_output_file_has_means_deviations_and_runs(evaluate):
    for _ in range(2):  # An earlier output may be replaced.
        evaluate(model_checkpoint=list(RECALLS), output="scores.json")
    content = json.loads(Path("scores.json").read_text())
    assert (content["metrics"], content["metrics_std"]) == ({"k_1/R@50": 0.5}, {"k_1/R@50": 0.25})
    assert content["per_class"]["dog"] == {"count": 3, "metrics": {"k_1/R@50": 0.5}, "baseline": {}}
    assert {name: run["metrics"]["k_1/R@50"] for name, run in content["runs"].items()} == RECALLS


@pytest.mark.parametrize("model_checkpoint", ["a", Path("a"), ["a"]])
def test_single_run_prints_and_returns_its_own_report(evaluate, capsys, model_checkpoint):
    report = evaluate(model_checkpoint=model_checkpoint)
    assert type(report) is Report
    assert capsys.readouterr().out == f"{report}\n"
    assert evaluate(model_checkpoint=model_checkpoint, table="csv") == report
    assert capsys.readouterr().out.splitlines()[1:] == ["k_1/R@50,0.25,,0.125,", "only_a,1.0,,,"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"model_checkpoint": []}, "empty list"),
        ({"model_checkpoint": ["a", "b/../a"]}, "twice"),
        ({"model_checkpoint": ["a", "absent"]}, "absent does not exist"),
        ({"model_checkpoint": ["a", "b"], "report": "report.html"}, "--report describes one run"),
        ({"model_checkpoint": ["a", "b"], "output": "c"}, "is a directory"),
        ({"model_checkpoint": "a", "table": "html"}, "--table html"),
    ],
)
def test_invalid_flags_are_rejected_before_evaluation(evaluate, capsys, flags, message):
    with pytest.raises(InputError, match=message):
        evaluate(**flags)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("package", "name"), [("kern", "chart"), ("referring_relationships", "breakdown")]
)
def test_package_output_flags_are_rejected_with_several_runs(package, name, tmp_path):
    with pytest.raises(InputError, match=f"--{name} describes one run"):
        get_command(package, "evaluate")(
            model_checkpoint=[tmp_path, "pretrained"], data_dir="x", **{name: tmp_path / "output"}
        )


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_command_line_averages_two_runs(monkeypatch, capsys):
    runs = [RELEASED / "dsr", RELEASED / "interrupted"]
    arguments = "--model-checkpoint", *runs, "--data-dir", RELEASED / "split", "--table", "csv"
    monkeypatch.setattr("sys.argv", ["dsr.evaluate", *map(str, arguments)])
    runpy.run_module("dsr.evaluate", run_name="__main__")
    name, mean, *_ = capsys.readouterr().out.splitlines()[1].split(",")
    values = [json.loads((run / "scores.json").read_text())["metrics"][name] for run in runs]
    assert float(mean) == pytest.approx(sum(values) / 2, abs=2e-3)
