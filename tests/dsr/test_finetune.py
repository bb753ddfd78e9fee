"""Fine-tuning of the shipped run, with the real OWL-ViT weights, on a few generated scenes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import load_file

import dsr
from data.detections import Detections
from data.errors import InputError
from data.prepare import prepare
from data.scene import Scene
from data.store import Store, write_store
from data.synthetic import shapes as synthetic_shapes
from data.vocabulary import LabelMap
from dsr.evaluate import evaluate
from dsr.export import export
from dsr.finetune import finetune
from dsr.finetuning.negatives import add_false_positives
from dsr.scene_graph import scene_graph
from visrel.inference.readable import FINETUNED_MIN_EDGE_SCORE
from visrel.knowledge.nearest_names import find_nearest_names
from visrel.training.callbacks import TrainingProgressCallback

PRETRAINED_DIRECTORY = Path(dsr.__file__).with_name("pretrained")
CLASSES = synthetic_shapes.VOCABULARY.objects

pytestmark = pytest.mark.xdist_group("owlvit")


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """Training flags for a data set of three images that has no validation split."""
    directory = tmp_path_factory.mktemp("finetuning_data")
    prepare(format="shapes", split="train", save_dir=directory, num_images=3)
    schedule = {"detector_epochs": 1, "epochs": 3, "batch_size": 1}
    return {"data_dir": directory, "val_percent": 0, **schedule}


@pytest.fixture(scope="module")
def finished_run(flags, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finetuned")
    return directory, finetune(**flags, save_dir=directory)


def test_result_is_a_self_contained_run_with_the_reported_score(flags, finished_run, tmp_path):
    directory, result = finished_run
    assert result.after > result.before
    run_copy = shutil.copytree(directory, tmp_path / "run", ignore=shutil.ignore_patterns("stages"))
    split = flags["data_dir"] / "train"
    report = evaluate(
        model_checkpoint=run_copy, data_dir=split, k=1, cache=True, precision="float32"
    )
    assert report.metrics["relationship/R@50"] == result.after

    store, predictor = Store(split), dsr.load_predictor(run_copy)
    image, objects = store.read_encoded_image(0), Detections.from_scene(store[0], CLASSES)
    assert {node.name for node in predictor(image, readable=False).objects} <= set(CLASSES)
    edges = predictor(image, objects).relationships
    pairs = {frozenset((edge.subject.index, edge.object.index)) for edge in edges}
    # The rules for the pretrained predicates would limit these positions to three edges.
    assert len(pairs) == len(edges) > 3
    assert min(edge.score for edge in edges) >= FINETUNED_MIN_EDGE_SCORE
    assert not predictor(image, objects, min_score=1).relationships

    export(model_checkpoint=run_copy, export_dir=tmp_path / "model", signatures="rank")
    outputs = tf.saved_model.load(str(tmp_path / "model")).signatures["rank"](
        image=image, boxes=objects.boxes, names=objects.names
    )
    assert float(outputs["scores"][0]) == pytest.approx(edges[0].score, abs=1e-4)


def test_scene_graph_detects_with_the_finetuned_detector(flags, finished_run, tmp_path):
    path = tmp_path / "image.png"
    Store(flags["data_dir"] / "train").read_image(0).save(path)
    [record] = scene_graph(model_checkpoint=finished_run[0], images=path, readable=False)
    names = {entry["name"] for entry in record["objects"]}
    assert names and names <= set(CLASSES)


def test_interrupted_run_resumes_to_the_same_weights(flags, finished_run, tmp_path, monkeypatch):
    begin_epoch = TrainingProgressCallback.on_epoch_begin

    def interrupt_second_epoch(callback, epoch, logs=None):
        if epoch == 1:
            raise KeyboardInterrupt
        begin_epoch(callback, epoch, logs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingProgressCallback, "on_epoch_begin", interrupt_second_epoch)
        finetune(**flags, save_dir=tmp_path)
    directory, expected_result = finished_run
    assert finetune(**flags, save_dir=tmp_path) == expected_result
    np.testing.assert_equal(*(load_file(run / "best.safetensors") for run in (tmp_path, directory)))


def test_starting_weights_remain_if_no_epoch_improves(flags, finished_run, tmp_path, capsys):
    result = finetune(**flags | {"epochs": 1}, save_dir=tmp_path, lr=1e-8, detector_lr=1e-7)
    assert result.after == result.before == finished_run[1].before
    assert "the run has the starting weights" in capsys.readouterr().out
    directories = tmp_path, PRETRAINED_DIRECTORY
    weights, source_weights = (load_file(path / "best.safetensors") for path in directories)
    np.testing.assert_equal(weights["fusion/kernel"], source_weights["fusion/kernel"])
    source_predicates = json.loads((PRETRAINED_DIRECTORY / "run.json").read_text())["predicates"]
    source_ids = LabelMap(source_predicates).get_ids(
        ["on the left of", "on the right of", "above", "below"]
    )
    np.testing.assert_equal(weights["score/kernel"], source_weights["score/kernel"][:, source_ids])
    priors, source_priors = (dict(np.load(path / "priors.npz")) for path in directories)
    for key in (key for key in source_priors if key.startswith("adapter_weights/")):
        np.testing.assert_equal(priors[key], source_priors[key])


def test_invalid_inputs_are_rejected_before_training(flags, finished_run, tmp_path):
    directory, _ = finished_run
    history = (directory / "stages/detector/history.json").read_text()
    with pytest.raises(InputError, match="contains a run with --detector-epochs 1"):
        finetune(**flags | {"detector_epochs": 2}, save_dir=directory)
    with pytest.raises(InputError, match="contains --model-checkpoint"):
        finetune(**flags, model_checkpoint=directory, save_dir=directory, overwrite=True)
    assert (directory / "stages/detector/history.json").read_text() == history

    other_run = shutil.copytree(PRETRAINED_DIRECTORY, tmp_path / "other")
    with pytest.raises(InputError, match="fine-tuning cannot resume"):
        finetune(**flags, save_dir=other_run)
    manifest = json.loads((other_run / "run.json").read_text())
    manifest["options"]["open_vocabulary"] = False
    (other_run / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="without --open-vocabulary"):
        finetune(**flags, model_checkpoint=other_run, save_dir=tmp_path / "run")

    store = Store(flags["data_dir"] / "train")
    write_store(tmp_path / "boxes", store.vocabulary, ((scene, b"") for scene in store))
    with pytest.raises(InputError, match="requires images"):
        finetune(data_dir=tmp_path / "boxes", save_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_new_predicates_match_the_nearest_known_ones():
    known_names = LabelMap(["on", "hold", "sit on", "stand on", "ride", "look"])
    ids, similarities = find_nearest_names(["hold_obj", "sitting on", "Ride"], known_names)
    assert [known_names[index] for index in ids] == ["hold", "sit on", "ride"]
    assert max(similarities[:2]) < similarities[2] == 1


def test_only_unmatched_detections_are_added_as_negatives():
    box, other_box = [0, 0, 10, 10], [20, 20, 30, 30]
    scene = Scene.from_lists("image", (40, 40), [box, [5, 5, 9, 9]], [0, 1], [[0, 2, 1]])
    rows = [(box, "crate", 0.9), (box, "pallet", 0.8), (other_box, "crate", 0.7)]
    result = add_false_positives(scene, Detections.from_rows(rows), LabelMap(["crate", "pallet"]))
    assert result.boxes[2:].tolist() == [box, other_box]
    assert result.labels.tolist() == [0, 1, 1, 0]
    assert result.relations.tolist() == [[0, 2, 1]]
