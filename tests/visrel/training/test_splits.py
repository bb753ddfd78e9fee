"""The held-out partition, and splits that share images."""

import json
from dataclasses import replace

import numpy as np
import pytest

from data.errors import InputError
from data.image_keys import compute_image_keys, count_shared_images
from data.scene import Scene
from data.store import Store, write_store
from data.vocabulary import Vocabulary
from dsr import Options
from dsr.evaluate import evaluate
from dsr.train import train
from visrel.training.splits import open_splits

FLAGS = {"recipe": "boxes-only", "class_vectors": "random", "hidden_dim": 8, "vector_dim": 4}
FLAGS |= {"epochs": 1, "batch_size": 8}
VOCABULARY = Vocabulary.from_names("abcde", "pqrst")


def create_scene(index, label=0, predicate=0):
    boxes = [[index, 0, 60, 40], [5, 20, 90, 80]]
    return Scene.from_lists(f"patient{index}.png", (99, 99), boxes, [0, label], [[0, predicate, 1]])


def write_scenes(directory, scenes, encoded_image=b""):
    write_store(directory, VOCABULARY, ((scene, encoded_image) for scene in scenes))
    return directory


def write_range(directory, start, stop):
    return write_scenes(directory, map(create_scene, range(start, stop)))


@pytest.mark.parametrize(
    ("changes", "first_bytes", "second_bytes", "expected"),
    [
        ({}, b"", b"", 1),
        ({}, b"pixels", b"", 1),
        ({"name": r"export\PATIENT1.jpg"}, b"", b"pixels", 1),
        ({"boxes": create_scene(1).boxes[::-1] + 0.1}, b"", b"", 1),
        ({"name": "renamed.png"}, b"pixels", b"pixels", 1),
        ({"boxes": create_scene(2).boxes}, b"pixels", b"pixels", 1),
        ({}, b"pixels", b"others", 0),
        ({"boxes": create_scene(2).boxes}, b"", b"pixels", 0),
        ({"name": "other.png"}, b"", b"", 0),
    ],
)
def test_image_identity(tmp_path, changes, first_bytes, second_bytes, expected):
    scene = create_scene(1)
    first, second = (
        compute_image_keys([Store(write_scenes(tmp_path / name, [variant], encoded))])
        for name, variant, encoded in (
            ("first", scene, first_bytes),
            ("second", replace(scene, **changes), second_bytes),
        )
    )
    assert count_shared_images(first, second) == count_shared_images(second, first) == expected


@pytest.mark.parametrize("flag", ["train_data_dir", "knowledge_dir", "extra_data_dirs"])
def test_validation_images_that_the_run_learns_from_are_rejected(tmp_path, flag):
    write_range(tmp_path / "train", 0, 8)
    write_range(tmp_path / "val", 8, 12)
    flags = FLAGS | {"loss": "sigmoid", flag: write_range(tmp_path / "other", 0, 11)}
    with pytest.raises(InputError, match=r"3 of the 4 validation images .* also in .*other"):
        train(**flags, data_dir=tmp_path, save_dir=tmp_path / "run")
    assert not (tmp_path / "run/run.json").exists()


def test_evaluate_rejects_learned_images_and_labels_the_training_split(tmp_path):
    split, run = write_range(tmp_path / "train", 0, 10), tmp_path / "run"
    train(**FLAGS, data_dir=split, knowledge_dir=write_range(tmp_path / "k", 20, 25), save_dir=run)
    train(**FLAGS, data_dir=write_range(tmp_path / "b", 40, 50), init_from=run, save_dir=run / "b")
    leaking_split = write_range(tmp_path / "leaking", 7, 22)  # Image 9 is held out.
    for checkpoint in (run, run / "b"):
        with pytest.raises(InputError, match="4 of the 15 images"):
            evaluate(model_checkpoint=checkpoint, data_dir=leaking_split)
    assert "training split" in evaluate(model_checkpoint=run, data_dir=split).protocol
    report = evaluate(model_checkpoint=run, data_dir=write_range(tmp_path / "test", 10, 20))
    assert "training split" not in report.protocol
    assert not any(b"patient" in path.read_bytes() for path in run.glob("*.*"))


@pytest.fixture
def sorted_split(tmp_path):
    scenes = (create_scene(index, index // 4, index // 4) for index in range(20))
    return write_scenes(tmp_path / "sorted", scenes)


def test_sorted_split_trains_on_every_class_and_predicate(sorted_split):
    train_split, val_split = open_splits(Options.of(data_dir=sorted_split, val_percent=0.2))
    assert np.bincount([scene.labels[1] for scene in train_split]).tolist() == [4, 4, 4, 2, 2]
    assert [scene.boxes[0, 0] for scene in val_split] == [14, 15, 18, 19]


def test_split_of_unique_classes_trains_on_all_scenes(tmp_path, capsys):
    write_scenes(tmp_path, (create_scene(index, index) for index in range(1, 5)))
    train(**FLAGS, data_dir=tmp_path, save_dir=tmp_path / "run")
    assert "last epoch will be used.\nTraining on 4 images" in capsys.readouterr().out


def test_run_resumes_with_the_partition_of_version_0_1(sorted_split, tmp_path, monkeypatch):
    flags = FLAGS | {"data_dir": sorted_split, "val_percent": 0.2, "save_dir": tmp_path / "run"}
    with monkeypatch.context() as patch:
        patch.setattr("visrel.training.splits.select_holdout", lambda *_: np.arange(20) >= 16)
        train(**flags)
    assert len(train(**flags | {"epochs": 2})) == 2
    assert json.loads((tmp_path / "run/run.json").read_text())["data"][1].endswith("[16:20]")
