"""The shared training loop, tested with the Referring Relationships model."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from data.common.files import lock_directory
from data.errors import InputError
from referring_relationships.config import Options
from referring_relationships.evaluate import evaluate
from referring_relationships.paper import PAPER
from referring_relationships.train import train
from visrel.run_folder import RunDirectory
from visrel.training import loop
from visrel.training.callbacks import (
    ValidationCheckpointCallback,
    get_initial_record,
    read_best_record,
)

SMALL_FLAGS = {
    "recipe": "shapes",
    "input_dim": 48,
    "iterations": 1,
    "nb_conv_att_map": 2,
    "epochs": 2,
}


def load_latest_weights(run_directory):
    return safetensors.numpy.load_file(run_directory / "latest.safetensors")


@pytest.fixture(scope="module")
def finished_run(shapes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished_run")
    train(**SMALL_FLAGS, data_dir=shapes, save_dir=directory)
    return directory


@pytest.fixture
def run_directory(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "moved")


def test_two_replicas_match_single_device_training(shapes, tmp_path):
    # Batches of 13 queries span one, two or three images, and the last batch is partial.
    flags = SMALL_FLAGS | {"data_dir": shapes, "batch_size": 13, "opt": "adadelta", "lr": 1.0}
    one_replica_history = train(**flags, save_dir=tmp_path / "one")
    two_replica_history = train(**flags, save_dir=tmp_path / "two", devices=("CPU:0", "CPU:1"))
    for expected, actual in zip(one_replica_history, two_replica_history, strict=True):
        assert actual["loss"] == pytest.approx(expected["loss"], rel=1e-5)
        assert actual["val"] == pytest.approx(expected["val"], abs=1e-4)
    for name, expected in load_latest_weights(tmp_path / "one").items():
        np.testing.assert_allclose(load_latest_weights(tmp_path / "two")[name], expected, atol=1e-5)


def test_resumed_training_matches_uninterrupted_training(shapes, tmp_path):
    flags = SMALL_FLAGS | {
        "data_dir": shapes,
        "dropout": 0.2,
        "lr_schedule": "plateau",
        "epochs": 3,
    }
    train(**flags, save_dir=tmp_path / "uninterrupted")
    train(**flags | {"epochs": 1}, save_dir=tmp_path / "resumed")
    assert len(train(**flags, save_dir=tmp_path / "resumed")) == 3
    for name, expected in load_latest_weights(tmp_path / "uninterrupted").items():
        np.testing.assert_allclose(
            load_latest_weights(tmp_path / "resumed")[name], expected, atol=1e-6
        )


def test_initial_weights_stay_best_until_an_epoch_scores_higher(shapes, tmp_path, monkeypatch):
    scores = iter([0.5, 0.5, 0.4, 0.6])
    monkeypatch.setattr(
        ValidationCheckpointCallback,
        "_compute_validation_metrics",
        lambda _: dict.fromkeys(["subject_iou_0.5", "object_iou_0.5"], next(scores)),
    )
    flags = SMALL_FLAGS | {"data_dir": shapes, "save_dir": tmp_path, "validate_initial": True}
    run_directory = RunDirectory(tmp_path)
    history = train(**flags)
    assert read_best_record(run_directory) == get_initial_record(history)
    history = train(**flags | {"epochs": 3})
    assert get_initial_record(history)["val"]["object_iou_0.5"] == 0.5
    assert read_best_record(run_directory) == history[2]


def test_moved_run_reproduces_best_epoch_metrics(run_directory, shapes):
    history = json.loads((run_directory / "history.json").read_text())
    best_record = max(
        history[::-1],
        key=lambda record: record["val"]["subject_iou_0.5"] + record["val"]["object_iou_0.5"],
    )
    evaluate(
        model_checkpoint=run_directory,
        data_dir=shapes / "val",
        output=run_directory / "scores.json",
    )
    scores = json.loads((run_directory / "scores.json").read_text())
    assert list(scores) == [
        *("split", "images", "protocol", "metrics", "baseline", "per_class", "per_predicate")
    ]
    assert scores["metrics"] == pytest.approx(best_record["val"], abs=1e-6)
    assert scores["baseline"].keys() == scores["metrics"].keys()


def test_tensorboard_logs_contain_scalars_images_graph_and_hyperparameters(run_directory):
    root, training, validation = (
        EventAccumulator(str(run_directory / "logs" / name)).Reload()
        for name in ("", "train", "val")
    )
    assert {"subject_iou_0.5", "best/subject_iou_0.5", "loss", "samples/0"} <= set(
        validation.Tags()["tensors"]
    )
    names = "loss", "subject_loss", "object_loss", "lr", "images_per_second"
    loss, subject_loss, object_loss, learning_rate, speed = (
        float(tf.make_ndarray(training.Tensors(f"step/{name}")[0].tensor_proto)) for name in names
    )
    assert loss == pytest.approx(subject_loss + object_loss)
    assert 0 < learning_rate < 2e-3
    assert speed > 0
    nodes = {node.name: node for node in training.Graph().node}
    assert nodes["backbone/small"].input == ["inputs/image"]
    [content] = root.PluginTagToContent("hparams").values()
    assert parse_session_start_info_plugin_data(content).hparams["input_dim"].number_value == 48


def test_changed_flags_require_overwrite_which_preserves_user_files(run_directory, shapes):
    (run_directory / "notes.txt").write_text("user content")
    original_bytes = (run_directory / "best.safetensors").read_bytes()
    flags = SMALL_FLAGS | {"data_dir": shapes, "save_dir": run_directory, "w1": 3, "epochs": 1}
    with pytest.raises(InputError, match=r"contains a run with --w1 2\.0"):
        train(**flags)
    with pytest.raises(InputError, match="with different data"):
        train(**flags, val_data_dir=shapes / "test")
    with lock_directory(run_directory), pytest.raises(InputError, match="Another process"):
        train(**flags, overwrite=True)
    assert (run_directory / "best.safetensors").read_bytes() == original_bytes
    assert len(train(**flags, overwrite=True)) == 1
    assert (run_directory / "notes.txt").read_text() == "user content"


def test_nan_loss_stops_training_and_preserves_checkpoints(run_directory, shapes):
    def build_task_with_nan_loss(run, store):
        task = PAPER.build_training_task(run, store)
        return task._replace(
            losses={"subject": lambda _, heatmaps: heatmaps[..., 0] * np.nan}
            | {"object": task.losses["object"]}
        )

    original_bytes = (run_directory / "latest.safetensors").read_bytes()
    options = Options.of(**SMALL_FLAGS | {"epochs": 3}, data_dir=shapes, save_dir=run_directory)
    with pytest.raises(InputError, match="loss is nan at step 1 of epoch 3/3"):
        loop.train(
            dataclasses.replace(PAPER, build_training_task=build_task_with_nan_loss), options
        )
    assert (run_directory / "latest.safetensors").read_bytes() == original_bytes


def test_failed_download_raises_and_preserves_checkpoints(run_directory, shapes, monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_connection_error)
    with pytest.raises(InputError, match=r"resnet50.* could not be downloaded.*no route"):
        train(recipe="cpu", data_dir=shapes, save_dir=run_directory, overwrite=True)
    assert (run_directory / "best.safetensors").exists()


def test_truncated_checkpoint_raises_input_error(run_directory, shapes):
    path = run_directory / "best.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="truncated or corrupt"):
        evaluate(model_checkpoint=run_directory, data_dir=shapes / "val")


def test_cached_features_match_uncached_and_are_keyed_by_input_size(shapes, tmp_path):
    cache_directory = tmp_path / "cache"
    flags = SMALL_FLAGS | {
        "cnn": "vgg",
        "feat_map_layer": "block3_conv3",
        "input_dim": 24,
        "epochs": 1,
    }
    flags |= {"data_dir": shapes, "cache_dir": cache_directory, "opt": "rms", "lr": 1e-5}
    [cached] = train(**flags, save_dir=tmp_path / "cached")
    [uncached] = train(**flags, save_dir=tmp_path / "uncached", cache=False)
    assert cached["loss"] == pytest.approx(uncached["loss"], rel=1e-4)
    assert len(list(cache_directory.glob("*.h5"))) == 2
    assert not any(name.startswith("vgg") for name in load_latest_weights(tmp_path / "cached"))
    scores = evaluate(model_checkpoint=tmp_path / "cached", data_dir=shapes / "val")
    assert scores.metrics["loss"] == pytest.approx(cached["val"]["loss"], rel=1e-5)
    train(**flags | {"input_dim": 28}, save_dir=tmp_path / "larger")
    assert len(list(cache_directory.glob("*.h5"))) == 4


def test_train_function_is_traced_once_for_varying_batch_shapes(shapes, tmp_path):
    tasks = []

    def build_and_record_task(run, store):
        tasks.append(PAPER.build_training_task(run, store))
        return tasks[0]

    options = Options.of(**SMALL_FLAGS, batch_size=13, data_dir=shapes, save_dir=tmp_path)
    loop.train(dataclasses.replace(PAPER, build_training_task=build_and_record_task), options)
    assert tasks[0].model.train_function.experimental_get_tracing_count() == 1
