"""Data sets and runs that a released version wrote must load, evaluate and resume unchanged.

Each `scores.json` was written by the released version. So was `resumed.safetensors`, which is the
final checkpoint of the `interrupted` run after that version resumed it.
"""

import importlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from tests.models import get_command, load_latest_weights
from visrel import checkpoint
from visrel.run_folder import load_run

RELEASED_DIRECTORY = Path(__file__).with_name("released")
VERSION_1 = RELEASED_DIRECTORY / "1"
RUN_NAMES = sorted(
    path.parent.relative_to(RELEASED_DIRECTORY).as_posix()
    for path in RELEASED_DIRECTORY.rglob("run.json")
)
SPLIT_FLAGS = dict.fromkeys(["train_data_dir", "val_data_dir"], VERSION_1 / "split") | {
    "cache": False
}


def read_package_name(run_directory):
    name = json.loads((run_directory / "run.json").read_text())["paper"]
    return "visrel.detector" if name == "detector" else name


@pytest.mark.parametrize("run_name", RUN_NAMES)
def test_released_run_has_unchanged_scores(run_name):
    run_directory = RELEASED_DIRECTORY / run_name
    split_directory = RELEASED_DIRECTORY / run_name.partition("/")[0] / "split"
    expected = json.loads((run_directory / "scores.json").read_text())
    if (stage_scores := run_directory / "stages/sgcls/scores.json").exists():
        for key in ("metrics", "baseline"):
            scores = json.loads(stage_scores.read_text())[key]
            expected[key] |= {name: scores[name] for name in scores if not name.startswith("sgdet")}
    evaluate = get_command(read_package_name(run_directory), "evaluate")
    report = evaluate(model_checkpoint=run_directory, data_dir=split_directory)
    assert report.metrics == pytest.approx(expected["metrics"], abs=2e-3)
    assert report.baseline == pytest.approx(expected["baseline"], abs=2e-3)


@pytest.mark.parametrize("run_name", RUN_NAMES)
def test_checkpoint_keys_equal_released_keys(run_name):
    run_directory = RELEASED_DIRECTORY / run_name
    definition = importlib.import_module(f"{read_package_name(run_directory)}.paper").PAPER
    variables = checkpoint.get_model_variables(load_run(definition, run_directory).model)
    stored = safetensors.numpy.load_file(run_directory / "best.safetensors")
    assert {name: tuple(variable.shape) for name, variable in variables.items()} == {
        name: array.shape for name, array in stored.items()
    }


def test_interrupted_run_resumes_with_its_optimizer_state(tmp_path):
    run_directory = shutil.copytree(VERSION_1 / "interrupted", tmp_path / "run")
    flags = {"class_vectors": "random", "vector_dim": 8, "hidden_dim": 8, "batch_size": 2}
    history = get_command("dsr", "train")(
        recipe="best-relationship", epochs=4, save_dir=run_directory, **flags, **SPLIT_FLAGS
    )
    assert history[:2] == json.loads((VERSION_1 / "interrupted/history.json").read_text())
    expected = safetensors.numpy.load_file(run_directory / "resumed.safetensors")
    actual = load_latest_weights(run_directory)
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-5, err_msg=name)


def test_finished_staged_run_is_not_trained_again(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(VERSION_1 / "kern-staged", tmp_path / "run"))
    checkpoints = {path: path.read_bytes() for path in Path().rglob("*.safetensors")}
    flags = {"pairs": 16, "batch_size": 4, "lr": 2e-3, "sgcls_epochs": 30, "mask_dim": 8}
    for graph in ("obj", "rel"):
        flags |= {f"ggnn_{graph}_hidden_dim": 8, f"ggnn_{graph}_output_dim": 4}
    history = get_command("kern", "train")(
        recipe="shapes", detector="det.flags", epochs=10, save_dir=".", **flags, **SPLIT_FLAGS
    )
    assert len(history) == 10
    assert checkpoints == {path: path.read_bytes() for path in checkpoints}
