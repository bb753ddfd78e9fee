"""Staged training validates before it writes, and each task uses the stage trained for it."""

import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest

import kern
from data.common.files import lock_directory
from data.errors import InputError
from data.store import Store
from kern.chart import draw_recalls
from kern.evaluate import evaluate
from kern.export import export
from kern.predict import predict
from kern.train import train
from tests.models import TINY_FLAGS
from tests.onnx_client import call_with_names
from tests.saved_model_client import call_saved_model
from tests.test_released_formats import VERSION_1

FLAGS = TINY_FLAGS["kern"] | {"predcls_epochs": 1, "epochs": 1, "mirror": False}


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def finished_run(shapes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("staged")
    train(**FLAGS, data_dir=shapes, save_dir=directory)
    return directory


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"predcls_epochs": 3}, "training the predcls stage would invalidate"),
        ({"detector": "shapes"}, "training the detector stage would invalidate"),
        ({"pairs": 5}, "contains a run with --pairs 8"),
        ({"overwrite": True, "use_ggnn_obj": False}, "requires --detector"),
        ({"overwrite": True, "detector": "shapes", "knowledge_dir": "absent"}, "not a prepared"),
        (
            {
                "overwrite": True,
                "detector": "shapes",
                "init_from": VERSION_1 / "kern",
                "ggnn_rel_hidden_dim": 5,
            },
            "the shape",
        ),
    ],
)
def test_rejected_command_writes_nothing(run, shapes, changes, message):
    original_files = read_files(run)
    with pytest.raises(InputError, match=message):
        train(**FLAGS | changes, data_dir=shapes, save_dir=run)
    assert read_files(run) == original_files


def test_lock_of_the_final_stage_protects_the_earlier_stages(run, shapes):
    original_files = read_files(run)
    with lock_directory(run), pytest.raises(InputError, match="Another process"):
        train(**FLAGS, data_dir=shapes, save_dir=run, overwrite=True)
    assert read_files(run) == original_files


def test_interrupted_overwrite_resumes(run, shapes, monkeypatch):
    flags = FLAGS | {"data_dir": shapes, "save_dir": run, "seed": 3}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("keras.Model.fit", Mock(side_effect=KeyboardInterrupt))
        train(**flags, overwrite=True)
    assert not (run / "best.safetensors").exists()
    assert len(train(**flags)) == 1


def test_flag_file_is_equivalent_to_typed_flags(shapes, tmp_path, monkeypatch):
    train_stage = Mock()
    monkeypatch.setattr("visrel.training.loop.train", train_stage)
    path = tmp_path / "trial.flags"
    path.write_text("--recipe best --cnn small --image-size 96 --mode sgcls --epochs 7")
    train(recipe=path, require_overlap=False, data_dir=shapes, save_dir=tmp_path / "run")
    detector, final = (call.args[1] for call in train_stage.call_args_list)
    assert (detector.cnn, detector.image_size) == (final.cnn, final.image_size) == ("small", 96)
    assert final.epochs == 7


def test_run_resumes_after_its_detector_has_moved(shapes, tmp_path):
    detector = shutil.copytree(VERSION_1 / "detector", tmp_path / "detector")
    flags = {"recipe": "shapes", "mode": "sgcls", "epochs": 1, "data_dir": shapes / "test"}
    flags |= {"val_percent": 0, "save_dir": tmp_path / "run"}
    history = train(**flags, detector=detector)
    assert str(tmp_path) not in (tmp_path / "run/run.json").read_text()
    assert train(**flags, detector=f"{detector.rename(tmp_path / 'moved')}/") == history


def test_evaluate_names_the_stage_of_each_mode(run, shapes):
    flags = {"data_dir": shapes / "test"}
    report = evaluate(model_checkpoint=run, **flags)
    assert "Stages: predcls by predcls, sgcls by sgcls." in report.protocol
    expected = evaluate(model_checkpoint=run / "stages/predcls", **flags).metrics
    assert expected.items() <= report.metrics.items()
    shutil.copy(run / "best.safetensors", run / "stages/predcls")
    assert "predcls by sgcls" in evaluate(model_checkpoint=run, mode="predcls", **flags).protocol


def test_given_boxes_are_scored_by_their_stage_in_every_interface(run, shapes, tmp_path):
    store, image_path = Store(shapes / "test"), tmp_path / "image.png"
    store.read_image(0).save(image_path)
    boxes, named = store[0].boxes[:3].tolist(), ["red circle", "blue square", "red square"]
    name_lists = named, ["", *named[1:]]
    final_stage = shutil.copytree(run, tmp_path / "final", ignore=shutil.ignore_patterns("stages"))
    export(model_checkpoint=run, export_dir=tmp_path / "exported")
    calls = [{"image": image_path, "boxes": boxes, "names": names} for names in name_lists]
    all_outputs = call_saved_model(tmp_path / "exported", calls)
    export(model_checkpoint=run, export_dir=tmp_path / "onnx", format="onnx")
    onnx_outputs = call_with_names(tmp_path / "onnx/from_boxes.onnx", calls)
    grapher = kern.load_predictor(run)
    stages = run / "stages/predcls", final_stage
    for names, stage, *exports in zip(name_lists, stages, all_outputs, onnx_outputs, strict=True):
        expected = kern.load_predictor(stage)(image_path, boxes=boxes, names=names).to_dict()
        assert grapher(image_path, boxes=boxes, names=names).to_dict() == expected
        entries = [{"box": box, "name": name} for box, name in zip(boxes, names, strict=True)]
        boxes_path = tmp_path / "boxes.json"
        boxes_path.write_text(json.dumps({"image.png": entries}))
        assert predict(model_checkpoint=run, images=image_path, detections=boxes_path) == [expected]
        scores = [relationship["score"] for relationship in expected["relationships"]]
        for outputs in exports:
            np.testing.assert_allclose(outputs["scores"], scores, rtol=1e-4)


def test_chart_replaces_only_an_earlier_chart(finished_run, shapes, tmp_path):
    flags = {"model_checkpoint": finished_run, "data_dir": shapes / "val", "mode": "predcls"}
    path = tmp_path / "image.png"
    path.write_bytes(encoded := Store(shapes / "val").read_encoded_image(0))
    with pytest.raises(InputError, match="is not an earlier output"):
        evaluate(**flags, chart=path)
    assert path.read_bytes() == encoded
    draw_recalls(path, "earlier", {"model": {0: 1}, "baseline": {0: 0}}, ["on"])
    earlier_chart = path.read_bytes()
    evaluate(**flags, chart=path)
    assert path.read_bytes() != earlier_chart
