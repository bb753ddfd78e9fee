"""What a run directory stores, and how corrupt files in one are reported."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from data.errors import InputError
from data.store import Store, write_store
from data.vocabulary import Vocabulary
from dsr.evaluate import evaluate
from dsr.paper import PAPER
from dsr.train import train
from tests.models import TINY_FLAGS, get_command
from visrel.run_folder import RunDirectory, load_run
from visrel.training.callbacks import read_history

FLAGS = {"recipe": "boxes-only", "hidden_dim": 8, "vector_dim": 2, "epochs": 1, "batch_size": 8}


def write_vectors(path, value=1):
    words = "red", "green", "blue", "circle", "square", "triangle"
    path.write_text("".join(f"{word} {value} {2**index}\n" for index, word in enumerate(words)))
    return path


@pytest.fixture(scope="module")
def finished_run(shapes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("private")
    vectors = write_vectors(directory / "words.vec")
    train(**FLAGS, class_vectors=vectors, data_dir=shapes, save_dir=directory / "run")
    return directory / "run"


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def test_run_contains_no_path_and_no_image(finished_run, tmp_path_factory):
    root = bytes(tmp_path_factory.getbasetemp())
    assert not any(root in path.read_bytes() for path in finished_run.rglob("*") if path.is_file())
    tags = EventAccumulator(str(finished_run / "logs/val")).Reload().Tags()["tensors"]
    assert tags
    assert not any(tag.startswith("samples") for tag in tags)


@pytest.mark.parametrize("stored_path", ["<path>", "/home/user/words.vec"])
def test_resuming_compares_the_content_of_input_files(run, shapes, tmp_path, stored_path):
    (run / "run.json").write_text((run / "run.json").read_text().replace("<path>", stored_path))
    flags = FLAGS | {"data_dir": shapes, "save_dir": run, "epochs": 2}
    with pytest.raises(InputError, match="different data, input files"):
        train(**flags, class_vectors=write_vectors(tmp_path / "edited.vec", 2))
    assert len(train(**flags, class_vectors=write_vectors(tmp_path / "moved.vec"))) == 2


def test_init_from_reports_matching_names_and_may_move(run, shapes, tmp_path, capsys):
    store = Store(shapes / "train")
    vocabulary = Vocabulary.from_names(["kite", *store.vocabulary.objects[1:]], "nesw")
    write_store(tmp_path / "data", vocabulary, ((scene, b"") for scene in store))
    flags = FLAGS | {"class_vectors": "random", "data_dir": tmp_path / "data"}
    train(**flags, init_from=run, save_dir=tmp_path / "new")
    output = capsys.readouterr().out
    assert "8 of 9 class names match: red square, " in output
    assert "New: kite.\n  0 of 4 predicate names match. New: n, e, s, w." in output
    moved_run = run.rename(tmp_path / "moved")
    assert len(train(**flags | {"epochs": 2}, init_from=moved_run, save_dir=tmp_path / "new")) == 2


def test_checkpoint_with_unknown_weights_is_rejected(run):
    path = run / "best.safetensors"
    weights = safetensors.numpy.load_file(path) | {"adapter/kernel": np.ones(2, np.float32)}
    safetensors.numpy.save_file(weights, path)
    with pytest.raises(InputError, match="weights that the model lacks: adapter/kernel"):
        load_run(PAPER, run)


def zero_last_bytes(content):
    return content[:-40] + bytes(40)


def zero_middle_bytes(content):
    return content[:100] + bytes(30) + content[130:]


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("best.safetensors", zero_last_bytes, "does not match its checksum"),
        ("priors.npz", zero_middle_bytes, r"priors\.npz is missing or corrupt"),
        ("priors.npz", lambda _: b"PK\5\6" + bytes(18), r"priors\.npz has no array"),
        ("image_keys.npz", zero_middle_bytes, r"image_keys\.npz is missing or corrupt"),
        ("run.json", lambda content: content.replace(b'"adam"', rb'"a\nb"'), "--opt a b: "),
        ("run.json", lambda content: content.replace(b'"above",', b""), r"run\.json is corrupt"),
    ],
)
def test_corrupt_file_is_reported(run, shapes, name, corrupt, message):
    (run / name).write_bytes(corrupt((run / name).read_bytes()))
    with pytest.raises(InputError, match=message):
        evaluate(model_checkpoint=run, data_dir=shapes / "test")


@pytest.mark.parametrize("notes", ["{", "null", '[{"epoch": 1}]', '[{"epoch": 1, "val": {}}]'])
def test_corrupt_history_without_a_checksum_is_reported(run, notes):
    safetensors.numpy.save_file({}, run / "latest.safetensors", {"notes": notes})
    run_directory = RunDirectory(run)
    with pytest.raises(InputError, match=r"latest\.safetensors"):
        read_history(run_directory, run_directory.read_options(PAPER.options))


def test_evaluate_replaces_only_an_earlier_report(run, shapes, tmp_path):
    path = tmp_path / "labels.json"
    path.write_text('{"images": []}')
    flags = {"model_checkpoint": run, "data_dir": shapes / "test"}
    with pytest.raises(InputError, match="is not an earlier output"):
        evaluate(**flags, output=path)
    assert path.read_text() == '{"images": []}'
    for split in ("val", "test"):
        evaluate(**flags | {"data_dir": shapes / split}, output=tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["split"] == "test"


@pytest.mark.parametrize(
    ("package", "flags"),
    [
        ("reasoning", TINY_FLAGS["reasoning"] | {"graph": "similarity", "votes": 0}),
        ("visrel.detector", {"recipe": "shapes", "image_size": 48, "pooling_dim": 8}),
    ],
)
def test_run_without_predicates_loads(shapes, tmp_path, package, flags):
    store = Store(shapes / "test")
    entries = (
        (type(scene).from_lists(scene.name, scene.size, scene.boxes, scene.labels), encoded)
        for scene, encoded in zip(store, map(store.read_encoded_image, range(4)), strict=True)
    )
    write_store(tmp_path, Vocabulary.from_names(store.vocabulary.objects, []), entries)
    flags = flags | {"epochs": 1, "val_percent": 0}
    [record] = get_command(package, "train")(**flags, data_dir=tmp_path, save_dir=tmp_path / "run")
    report = get_command(package, "evaluate")(model_checkpoint=tmp_path / "run", data_dir=tmp_path)
    assert {name: report.metrics[name] for name in record["val"]} == pytest.approx(record["val"])
