"""Trains on small data sets whose correct result is known exactly."""

import json
import tracemalloc

import numpy as np
import pytest
from PIL import Image

import dsr.paper
import kern.paper
from data.scene import Scene
from data.store import Store, write_store
from data.vocabulary import Vocabulary
from tests.models import get_command
from visrel.run_folder import RunDirectory

VECTOR_FLAGS = {"class_vectors": "random", "vector_dim": 16}
FLAGS = {
    "dsr": {"recipe": "best", "hidden_dim": 32, "epochs": 8, "batch_size": 4, "lr": 1e-3},
    "kern": {"recipe": "boxes-only", "pooling_dim": 16, "mask_dim": 4, "ggnn_rel_hidden_dim": 16}
    | {"ggnn_rel_time_step_num": 1, "epochs": 8, "batch_size": 4, "lr": 3e-3},
}
DESK_BOXES = np.array([[10, 30, 40, 90], [25, 50, 40, 65], [70, 20, 110, 50]])
DESK_NAMES = ["worker", "mug", "clock"]


def train_on_scenes(package, directory, vocabulary, scenes, **flags):
    write_store(directory / "data/train", vocabulary, ((scene, b"") for scene in scenes))
    flags = FLAGS[package] | VECTOR_FLAGS | flags
    get_command(package, "train")(data_dir=directory / "data", save_dir=directory / "run", **flags)
    return directory / "run"


def train_on_desk_scenes(package, directory, **flags):
    """A worker holds a mug, and watches a clock whose box does not overlap either."""
    rng, relations = np.random.default_rng(0), [(0, 0, 1), (0, 1, 2)]
    scenes = [
        Scene.from_lists(str(index), (128, 96), DESK_BOXES + rng.integers(5), [0, 1, 2], relations)
        for index in range(40)
    ]
    vocabulary = Vocabulary.from_names(DESK_NAMES, ["hold", "watch"])
    return train_on_scenes(package, directory, vocabulary, scenes, **flags)


def test_dsr_gives_low_scores_to_unrelated_pairs(tmp_path):
    predictor = dsr.load_predictor(train_on_desk_scenes("dsr", tmp_path))
    edges = predictor(Image.new("RGB", (128, 96)), boxes=DESK_BOXES, names=DESK_NAMES).relationships
    assert {edge.text for edge in edges[:2]} == {"worker hold mug", "worker watch clock"}
    assert edges[1].score > 0.9
    assert edges[2].score < 0.1


@pytest.mark.parametrize("package", FLAGS)
def test_mirroring_preserves_directions_that_are_not_named_in_english(package, tmp_path):
    rng, scenes = np.random.default_rng(0), []
    for index in range(40):
        boxes = np.array([[0, 0, 50, 50], [40, 0, 90, 50]]) + np.tile(rng.integers(30, size=2), 2)
        labels = rng.permutation(2)
        scenes.append(
            Scene.from_lists(str(index), (128, 96), boxes, labels, [(0, 0, 1), (1, 1, 0)])
        )
    vocabulary = Vocabulary.from_names(["tasse", "bol"], ["à gauche de", "à droite de"])
    run = train_on_scenes(package, tmp_path, vocabulary, scenes, mirror=True)
    report = get_command(package, "evaluate")(
        model_checkpoint=run, data_dir=tmp_path / "data/train"
    )
    assert report.metrics["predcls/R@50"] == 1


def test_kern_learns_relationships_between_distant_boxes(tmp_path, capsys):
    predictor = kern.load_predictor(train_on_desk_scenes("kern", tmp_path))
    edges = predictor(Image.new("RGB", (128, 96)), boxes=DESK_BOXES, names=DESK_NAMES).relationships
    assert {edge.text for edge in edges[:2]} == {"worker hold mug", "worker watch clock"}
    assert "val predcls/R@50 1.0000 (baseline 1.0000)" in capsys.readouterr().out


def test_kern_without_class_vectors_learns_the_classes_from_the_prior(tmp_path):
    # The boxes are equal in every scene, so only the classes determine the predicate.
    scenes = [
        Scene.from_lists(str(index), (128, 96), DESK_BOXES[:2], [0, 1 + kind], [(0, kind, 1)])
        for index, kind in enumerate([0, 1] * 20)
    ]
    vocabulary = Vocabulary.from_names(DESK_NAMES, ["hold", "watch"])
    run = train_on_scenes("kern", tmp_path, vocabulary, scenes, recipe="routing", lr=1e-2)
    assert not RunDirectory(run).read_priors()["class_vectors"].any()
    history = json.loads((run / "history.json").read_text())
    assert history[-1]["val"]["predcls/R@50"] == 1


def test_run_keeps_a_former_default_when_it_resumes(tmp_path, capsys):
    run = train_on_desk_scenes("kern", tmp_path, epochs=1, require_overlap=True)
    assert "drops 36 of 72 relationships (50.0%)" in capsys.readouterr().out
    train_on_desk_scenes("kern", tmp_path, epochs=2)
    assert "has 1 of 2 epochs" in capsys.readouterr().out
    assert RunDirectory(run).read_manifest().options["require_overlap"]


@pytest.mark.parametrize("definition", [dsr.paper.PAPER, kern.paper.PAPER])
def test_priors_of_a_large_vocabulary_are_sparse(definition, tmp_path):
    names = list(map(str, range(1000)))
    scene = Scene.from_lists("a", (128, 96), DESK_BOXES, [7, 300, 999], [(0, 399, 2)])
    write_store(tmp_path, Vocabulary.from_names(names, names[:400]), [(scene, b"")])
    options = definition.options.of(recipe="boxes-only", **VECTOR_FLAGS)
    tracemalloc.start()
    definition.count_priors(options, Store(tmp_path))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 100_000_000  # One dense int32 table would take 1.6 GB.
