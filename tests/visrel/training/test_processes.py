"""Training of every model in subprocesses: as a cluster, and with a SIGKILL."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.models import get_command, load_latest_weights
from tests.visrel.training.minimal_models import MINIMAL_FLAGS

ROOT = Path(__file__).parents[3]
TIMEOUT_SECONDS = 600

# With 21 images, the last batch has one image, so the second replica receives only padding.
FLAGS = {package: flags | {"batch_size": 10} for package, flags in MINIMAL_FLAGS.items()}
# This batch size counts queries. More steps would amplify the rounding differences.
FLAGS["referring_relationships"] |= {"batch_size": 110}
# The chief must broadcast this schedule's learning rate, because only it validates.
FLAGS["dsr"] |= {"lr_schedule": "plateau", "epochs": 4}


def get_run_flags(package, data_directory, output_directory):
    return FLAGS[package] | {
        "data_dir": data_directory,
        "save_dir": output_directory / package,
        "cache_dir": output_directory / "cache",
    }


def start_training(mode, data_directory, output_directory, **popen_options):
    flags = {package: get_run_flags(package, data_directory, output_directory) for package in FLAGS}
    module = "tests.visrel.training.training_process"
    command = [sys.executable, "-m", module, mode, json.dumps(flags, default=str)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, **popen_options)


def wait_for_outputs(*processes):
    try:
        return [process.communicate(timeout=TIMEOUT_SECONDS)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def uninterrupted_runs(shapes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted_runs")
    for package in FLAGS:
        get_command(package, "train")(**get_run_flags(package, shapes, directory))
    return directory


@pytest.fixture(scope="module")
def killed_runs(shapes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("killed_runs")
    process = start_training("kill", shapes, directory)
    wait_for_outputs(process)
    assert process.returncode == -signal.SIGKILL
    return directory


@pytest.fixture(scope="module")
def cluster_runs(shapes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster_runs")
    cluster = {"worker": [f"127.0.0.1:{find_free_port()}" for _ in range(2)]}
    configs = [
        json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        for index in range(2)
    ]
    workers = [
        start_training("finish", shapes, directory, env=os.environ | {"TF_CONFIG": config})
        for config in configs
    ]
    outputs = wait_for_outputs(*workers)
    assert [worker.returncode for worker in workers] == [0, 0]
    assert [output.count("Best:") for output in outputs] == [len(FLAGS), 0]
    return directory


def read_history(run_directory):
    return json.loads((run_directory / "history.json").read_text())


def assert_same_run(run_directory, expected_directory, tolerance):
    histories = map(read_history, (run_directory, expected_directory))
    for actual, expected in zip(*histories, strict=True):
        assert actual["loss"] == pytest.approx(expected["loss"], rel=tolerance)
        assert actual["lr"] == expected["lr"]
    weights = load_latest_weights(run_directory)
    for name, expected in load_latest_weights(expected_directory).items():
        np.testing.assert_allclose(weights[name], expected, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("package", FLAGS)
def test_two_workers_match_single_process_training(package, cluster_runs, uninterrupted_runs):
    assert len(list((cluster_runs / package).glob("logs/train/*"))) == 1
    assert_same_run(cluster_runs / package, uninterrupted_runs / package, 1e-4)


@pytest.mark.parametrize("package", FLAGS)
def test_resume_after_sigkill_matches_uninterrupted_training(
    package, shapes, killed_runs, uninterrupted_runs
):
    run_directories = killed_runs / package, uninterrupted_runs / package
    assert len(read_history(killed_runs / package)) == 1
    get_command(package, "train")(**get_run_flags(package, shapes, killed_runs))
    assert_same_run(*run_directories, 1e-6)
    file_names, expected_names = ({path.name for path in run.iterdir()} for run in run_directories)
    assert file_names == expected_names


def test_detector_on_two_replicas_matches_single_device_training(
    shapes, uninterrupted_runs, tmp_path
):
    """tests/test_every_model.py has this test for the four models."""
    package = "visrel.detector"
    flags = get_run_flags(package, shapes, tmp_path)
    get_command(package, "train")(**flags, devices=("CPU:0", "CPU:1"))
    assert_same_run(tmp_path / package, uninterrupted_runs / package, 1e-4)
