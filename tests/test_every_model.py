"""Behavior that all four models share: devices, resuming, vocabularies, edge cases and export."""

import importlib
import json
import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import safetensors.numpy
from PIL import ExifTags, Image

from data.errors import InputError
from data.formats import coco
from data.sequence import BatchSequence
from data.store import Store, write_store
from data.vocabulary import Vocabulary
from tests.keras_workflow import assert_stock_program_matches_train
from tests.models import TINY_FLAGS, get_command, load_latest_weights
from tests.onnx_client import call_with_names
from tests.saved_model_client import call_saved_model
from visrel.cache import FeatureCache
from visrel.run_folder import load_run

QUERY = "red circle", "left of", "?"


def write_split(store, directory, scenes, vocabulary=None):
    """Writes `scenes` with the images of `store` to `directory`, and returns that path."""
    entries = ((scene, store.read_encoded_image(index)) for index, scene in enumerate(scenes))
    write_store(directory, vocabulary or store.vocabulary, entries)
    return directory


@pytest.fixture(scope="module")
def edge_case_dataset(shapes, tmp_path_factory):
    """In each split, the first three scenes have no box, one box, and no relationship."""
    directory = tmp_path_factory.mktemp("edge_cases")
    for split, source in (("train", "train"), ("val", "test")):
        store = Store(shapes / source)
        scenes = list(store)
        for box_count in (0, 1):
            scene = scenes[box_count]
            scenes[box_count] = scene.keep_boxes(np.arange(len(scene.boxes)) < box_count)
        scenes[2] = replace(scenes[2], relations=scenes[2].relations[:0])
        write_split(store, directory / split, scenes)
    return directory


@pytest.fixture(scope="module", params=TINY_FLAGS)
def trained_run(request, edge_case_dataset, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp(request.param)
    history = get_command(request.param, "train")(
        **TINY_FLAGS[request.param], data_dir=edge_case_dataset, save_dir=run_directory
    )
    return request.param, run_directory, history


def test_resume_after_two_replica_epoch_matches_single_device_training(
    trained_run, edge_case_dataset, tmp_path
):
    package, run_directory, history = trained_run
    flags = TINY_FLAGS[package] | {"data_dir": edge_case_dataset, "save_dir": tmp_path}
    get_command(package, "train")(**flags | {"epochs": 1}, devices=("CPU:0", "CPU:1"))
    resumed_history = get_command(package, "train")(**flags)
    for actual, expected in zip(resumed_history, history, strict=True):
        assert actual["loss"] == pytest.approx(expected["loss"], rel=1e-4)
        assert actual["val"] == pytest.approx(expected["val"], abs=1e-3)
    for name, expected in load_latest_weights(run_directory).items():
        np.testing.assert_allclose(
            load_latest_weights(tmp_path)[name], expected, atol=1e-4, err_msg=name
        )


def test_stock_keras_program_on_two_replicas_matches_train(
    trained_run, edge_case_dataset, tmp_path
):
    package, run_directory, history = trained_run
    flags = TINY_FLAGS[package] | {"data_dir": edge_case_dataset}
    assert_stock_program_matches_train(package, flags, run_directory, history, tmp_path)


def test_evaluate_remaps_vocabulary_by_name_and_rejects_unknown_names(
    trained_run, edge_case_dataset, tmp_path
):
    package, run_directory, history = trained_run
    store, evaluate = Store(edge_case_dataset / "val"), get_command(package, "evaluate")
    reversed_vocabulary = Vocabulary.from_names(
        *([name.upper() for name in names[::-1]] for names in store.vocabulary)
    )
    split_directory = write_split(
        store, tmp_path / "reversed", store.remap_labels(reversed_vocabulary), reversed_vocabulary
    )
    report = evaluate(
        model_checkpoint=run_directory / "latest.safetensors", data_dir=split_directory
    )
    assert {name: report.metrics[name] for name in history[-1]["val"]} == pytest.approx(
        history[-1]["val"], abs=1e-5
    )
    assert report.baseline
    unknown_vocabulary = Vocabulary.from_names(
        map(str, range(len(reversed_vocabulary.objects))), reversed_vocabulary.predicates
    )
    with pytest.raises(InputError, match="vocabulary lacks"):
        evaluate(
            model_checkpoint=run_directory,
            data_dir=write_split(store, tmp_path / "other", store, unknown_vocabulary),
        )


def test_cached_examples_equal_uncached_examples_at_each_image_size(trained_run, edge_case_dataset):
    package, run_directory, _ = trained_run
    definition = importlib.import_module(f"{package}.paper").PAPER
    run = load_run(definition, run_directory)
    sizes = {"input_dim": 40, "output_dim": 5, "image_size": 40, "short_side": 40}
    size_overrides = {name: size for name, size in sizes.items() if hasattr(run.options, name)}
    resized_run = replace(run, options=replace(run.options, **size_overrides))
    for base_run in (run, resized_run):
        tasks = [
            definition.build_training_task(
                replace(base_run, cache=cache), Store(edge_case_dataset / "train")
            )
            for cache in (FeatureCache(), None)
        ]
        cached_batch, uncached_batch = (
            BatchSequence(task.sample_batches, task.load_example)[0] for task in tasks
        )
        np.testing.assert_equal(cached_batch, uncached_batch)


def test_changed_flags_and_nan_loss_leave_checkpoints_unmodified(
    trained_run, edge_case_dataset, tmp_path
):
    package, run_directory, _ = trained_run
    shutil.copytree(run_directory, tmp_path, dirs_exist_ok=True)
    checkpoint_path = tmp_path / "latest.safetensors"
    with safetensors.safe_open(checkpoint_path, "numpy") as file:
        metadata = {"notes": file.metadata()["notes"]}
    nan_weights = {
        name: weight * np.nan if name.endswith("bias") else weight
        for name, weight in load_latest_weights(run_directory).items()
    }
    safetensors.numpy.save_file(nan_weights, checkpoint_path, metadata)
    original_contents = {path: path.read_bytes() for path in tmp_path.glob("*.safetensors")}
    flags = TINY_FLAGS[package] | {"data_dir": edge_case_dataset, "save_dir": tmp_path, "epochs": 3}
    with pytest.raises(InputError, match="add --overwrite"):
        get_command(package, "train")(**flags, seed=1)
    with pytest.raises(InputError, match=r"epoch 3/3\. The checkpoints of earlier epochs remain"):
        get_command(package, "train")(**flags)
    assert original_contents == {path: path.read_bytes() for path in original_contents}


def test_predict_normalizes_mode_and_orientation_and_reports_corrupt_image(
    trained_run, shapes, tmp_path
):
    package, run_directory, _ = trained_run
    store, exif = Store(shapes / "train"), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    grayscale = store.read_image(0).resize((224, 240)).convert("L")
    grayscale.convert("RGB").save(tmp_path / "rgb.png")
    grayscale.save(tmp_path / "grayscale.JPG", "GIF")
    grayscale.rotate(90, expand=True).save(tmp_path / "rotated.png", exif=exif)
    (tmp_path / "truncated.jpg").write_bytes(store.read_encoded_image(0)[:99])
    boxes = [{"box": box, "name": "Red Circle"} for box in store[0].boxes.tolist()]
    (tmp_path / "boxes.json").write_text(
        json.dumps({path.name: boxes for path in tmp_path.iterdir()})
    )
    predict_flags = {"detections": tmp_path / "boxes.json"}
    if package == "referring_relationships":
        predict_flags = {"query": ",".join(QUERY)}
    with pytest.raises(InputError, match=r"truncated\.jpg"):
        get_command(package, "predict")(
            model_checkpoint=run_directory, images=tmp_path, output_dir=tmp_path, **predict_flags
        )
    expected, *variants = (
        json.loads((tmp_path / f"{name}.prediction.json").read_text()) | {"image": None}
        for name in ("rgb", "grayscale", "rotated")
    )
    assert variants == [expected, expected]


def test_exported_outputs_match_predict(trained_run, shapes, tmp_path):
    package, run_directory, _ = trained_run
    store, detections, calls = Store(shapes / "train"), {}, []
    for index, (image_size, box_count) in enumerate(
        [((224, 224), 6), ((301, 150), 3), ((90, 400), 1), ((64, 64), 0)]
    ):
        path = tmp_path / "images" / f"{index}.png"
        path.parent.mkdir(exist_ok=True)
        store.read_image(index).resize(image_size).save(path)
        boxes = (store[index].boxes[:box_count] * np.tile(image_size, 2) / 224).tolist()
        names = [store.vocabulary.objects[label] for label in store[index].labels[:box_count]]
        if package == "kern":
            names[::2] = [""] * len(names[::2])
        detections[path.name] = [
            {"box": box, "name": name} for box, name in zip(boxes, names, strict=True)
        ]
        calls.append(
            {"image": path, "boxes": boxes} | ({} if package == "reasoning" else {"names": names})
        )
    (tmp_path / "boxes.json").write_text(json.dumps(detections))
    predict_flags = {"detections": tmp_path / "boxes.json", "coco_output": tmp_path / "coco.json"}
    if package == "referring_relationships":
        predict_flags = {"query": ",".join(QUERY)}
        roles = "subject", "predicate", "object"
        query_inputs = {role: [name] for role, name in zip(roles, QUERY, strict=True)}
        calls = [{"image": call["image"]} | query_inputs for call in calls]
    records = get_command(package, "predict")(
        model_checkpoint=run_directory,
        images=tmp_path / "images",
        output_dir=tmp_path / "out",
        **predict_flags,
    )
    assert len(list((tmp_path / "out").glob("*.jpg"))) == 4
    get_command(package, "export")(model_checkpoint=run_directory, export_dir=tmp_path / "exported")
    results = call_saved_model(tmp_path / "exported", calls, check_batch=True)
    get_command(package, "export")(
        model_checkpoint=run_directory, export_dir=tmp_path / "onnx", format="onnx"
    )
    results += call_with_names(*(tmp_path / "onnx").iterdir(), calls)
    for record, outputs in zip(2 * records, results, strict=True):
        assert_outputs_match_record(record, outputs)
    if "coco_output" in predict_flags:
        scenes = list(coco.read(predict_flags["coco_output"]).scenes)
        assert [len(scene.boxes) for scene in scenes] == [6, 3, 1, 0]


def assert_outputs_match_record(record, outputs):
    assert not outputs.get("error")
    for query in record.get("queries", []):
        boxes = [region["box"] for region in query["object"]]
        np.testing.assert_allclose(outputs["object_boxes"][0], boxes, atol=0.06)
    if "names" in outputs:
        assert outputs["names"].tolist() == [entry["name"] for entry in record["objects"]]
    if "relationships" in record:
        edges = record["relationships"]
        assert bool(edges) == (len(record["objects"]) > 1)
        assert outputs["pairs"].tolist()[: len(edges)] == [
            [edge["subject"], edge["object"]] for edge in edges
        ]
        assert outputs["predicates"].tolist()[: len(edges)] == [edge["predicate"] for edge in edges]
        np.testing.assert_allclose(
            outputs["scores"][: len(edges)], [edge["score"] for edge in edges], rtol=1e-4
        )
    elif "objects" in record:
        scores = [entry["score"] for entry in record["objects"]]
        np.testing.assert_allclose(outputs["scores"], scores, atol=1e-4)


def test_init_from_transfers_weights_by_name_to_extended_vocabulary(
    trained_run, edge_case_dataset, tmp_path, monkeypatch
):
    package, run_directory, _ = trained_run
    store = Store(edge_case_dataset / "train")
    objects, predicates = store.vocabulary
    extended_vocabulary = Vocabulary.from_names(
        ["new", *objects[::-1]], [*predicates[::-1], "newer"]
    )
    write_split(
        store, tmp_path / "data/train", store.remap_labels(extended_vocabulary), extended_vocabulary
    )
    # Training is interrupted before its first step, so the checkpoint has the initial weights.
    monkeypatch.setattr("keras.Model.fit", Mock(side_effect=KeyboardInterrupt))
    flags = TINY_FLAGS[package] | {"data_dir": tmp_path / "data", "save_dir": tmp_path / "run"}
    with pytest.raises(KeyboardInterrupt):
        get_command(package, "train")(**flags, init_from=run_directory / "latest.safetensors")
    source_weights, initial_weights = (
        load_latest_weights(run_directory),
        load_latest_weights(tmp_path / "run"),
    )
    weight_name, row_indices = {
        "referring_relationships": ("looks/table", slice(None, 0, -1)),
        "dsr": ("score/bias", slice(-2, None, -1)),
        "kern": ("object_graph/classifier_bias", [0, *range(10, 1, -1)]),
        "reasoning": ("base/bias", [0, *range(10, 1, -1)]),
    }[package]
    np.testing.assert_array_equal(
        initial_weights[weight_name][row_indices], source_weights[weight_name]
    )
    np.testing.assert_array_equal(
        initial_weights["small/conv1/kernel"], source_weights["small/conv1/kernel"]
    )
