"""The shipped runs, with the real OWL-ViT weights, on photographs from COCO."""

import functools
import importlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import dsr
import reasoning
from data.boxes import compute_iou
from data.errors import InputError
from data.scene import Scene
from data.store import write_store
from data.vocabulary import Vocabulary
from dsr.graph import graph
from dsr.scene_graph import scene_graph
from tests.models import get_command

ROOT = Path(__file__).parents[1]
PACKAGES = "dsr", "kern", "reasoning", "referring_relationships"
# COCO's annotations of the image 403817.
CAT_BOX, SCREEN_BOX = np.array([[54, 58, 335, 375], [330, 128, 500, 370]])


@functools.cache
def load_predictor(package):
    return importlib.import_module(package).load_predictor()


@pytest.fixture
def cat_image(datasets):
    return datasets / "coco/val2017/000000403817.jpg"


@pytest.fixture
def bus_image(datasets):
    return datasets / "coco/val2017/000000460347.jpg"


def test_shipped_runs_are_small_and_have_model_cards():
    directories = [*ROOT.glob("*/pretrained"), ROOT / "visrel/detector/owlvit/pretrained"]
    assert [(path / "README.md").exists() for path in directories] == [True] * 5
    sizes = [file.stat().st_size for path in directories for file in path.iterdir()]
    assert sum(sizes) < 25_000_000


@pytest.mark.parametrize("package", ["dsr", "kern"])
def test_default_graph_is_readable_and_prints_nothing(package, bus_image, capfd):
    result = load_predictor(package)(bus_image)
    assert "bus on road" in [edge.text for edge in result.relationships]
    pairs = {frozenset((edge.subject.index, edge.object.index)) for edge in result.relationships}
    assert len(pairs) == len(result.relationships) < 10
    assert all(0.75 <= edge.score <= 1 for edge in result.relationships)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("package", ["dsr", "kern"])
def test_class_names_are_free_text(package, bus_image):
    names = ["Public transport bus", "highway"]
    result = load_predictor(package)(bus_image, classes=names, readable=False, top=3)
    assert {entry.name for entry in result.objects} == set(names)
    assert len(result.relationships) == 3


@pytest.mark.parametrize(("package", "rider"), [("dsr", "girl"), ("kern", "person")])
def test_own_boxes_are_all_kept(package, rider):
    boxes, names = [[250, 60, 370, 280], [150, 170, 490, 450]], [rider, "horse"]
    result = load_predictor(package)(Image.new("RGB", (640, 480)), boxes=boxes, names=names)
    assert [entry.name for entry in result.objects] == names
    assert [edge.text for edge in result.relationships] == [f"{rider} ride horse"]


@pytest.mark.parametrize("color", ["white", "black"])
def test_blank_image_has_an_empty_graph(color):
    result = load_predictor("dsr")(Image.new("RGB", (320, 240), color))
    assert result.objects == result.relationships == []
    assert result.to_image().size > (0, 0) < result.to_diagram().size


@pytest.mark.parametrize("package", ["dsr", "kern", "reasoning"])
@pytest.mark.parametrize("classes", [[], [" "]])
def test_empty_class_list_raises_input_error(package, classes):
    with pytest.raises(InputError, match="class list is empty"):
        load_predictor(package)(Image.new("RGB", (32, 32)), classes=classes)


def test_threads_with_different_classes_share_a_predictor(cat_image):
    def predict(classes):
        return load_predictor("dsr")(cat_image, classes=classes).to_dict()

    class_lists = [["tabby", "desk"], ["screen", "kitten"]]
    with ThreadPoolExecutor(2) as executor:
        records = list(executor.map(predict, class_lists))
    assert records == list(map(predict, class_lists))
    assert records[0] != records[1]


def test_reasoning_chooses_among_free_text_classes(cat_image):
    result = load_predictor("reasoning")(
        cat_image, boxes=[CAT_BOX, SCREEN_BOX], classes=["computer screen", "zebra", "house cat"]
    )
    assert [entry.name for entry in result.objects] == ["house cat", "computer screen"]


def test_english_and_comma_separated_queries_locate_the_same_boxes(cat_image):
    queries = ["a cat next to the monitor", "cat,next to,monitor", "cat alongside a monitor"]
    english, separated, mapped = load_predictor("referring_relationships")(
        cat_image, queries
    ).queries
    assert english.to_dict() == separated.to_dict()
    assert "alongside" in mapped.notice
    for entity, expected in zip(english.entities.values(), (CAT_BOX, SCREEN_BOX), strict=True):
        assert compute_iou(np.array(entity.regions[0].box), expected) > 0.7


def test_graph_command_prints_a_table_and_agrees_with_scene_graph(bus_image, tmp_path, capsys):
    [record] = graph(images=bus_image, output_dir=tmp_path)
    assert ["bus", "on", "road"] in [
        line.split()[:3] for line in capsys.readouterr().out.split("\n")
    ]
    assert sorted(path.suffix for path in tmp_path.glob("0*")) == [".jpg", ".json", ".png"]
    assert json.loads(next(tmp_path.glob("0*.json")).read_text())["objects"] == record["objects"]
    assert scene_graph(images=bus_image) == [record]


@pytest.mark.parametrize(
    ("package", "metric"),
    [
        ("dsr", "relationship/R@50"),
        ("kern", "sgdet_unconstrained/R@50"),
        ("reasoning", "class_ap"),
        ("referring_relationships", "subject_iou_0.5"),
    ],
)
def test_evaluation_uses_the_split_classes_and_known_predicates(
    package, metric, cat_image, tmp_path
):
    vocabulary = Vocabulary.from_names(["computer screen", "cat"], ["photobomb", "next to"])
    scene = Scene.from_lists("a", (500, 375), [SCREEN_BOX, CAT_BOX], [0, 1], [(1, 1, 0), (1, 0, 0)])
    write_store(tmp_path, vocabulary, [(scene, cat_image.read_bytes())])
    assert get_command(package, "evaluate")(data_dir=tmp_path).metrics[metric] > 0.7


@pytest.mark.parametrize("package", ["dsr", "kern"])
def test_exported_run_ranks_like_the_predictor(package, cat_image, tmp_path):
    signature = {"dsr": "rank", "kern": "from_boxes"}[package]
    get_command(package, "export")(export_dir=tmp_path / "model", signatures=signature)
    boxes, names = np.float32([CAT_BOX, SCREEN_BOX]), ["cat", "monitor"]
    outputs = tf.saved_model.load(str(tmp_path / "model")).signatures["serving_default"](
        image=cat_image.read_bytes(), boxes=boxes, names=names
    )
    result = load_predictor(package)(cat_image, boxes=boxes, names=names, readable=False)
    assert float(outputs["scores"][0]) == pytest.approx(result.relationships[0].score, abs=1e-4)


def test_exported_reasoning_run_has_the_classes_of_the_predictor(cat_image, tmp_path):
    get_command("reasoning", "export")(export_dir=tmp_path / "model")
    boxes = np.float32([CAT_BOX, SCREEN_BOX])
    outputs = tf.saved_model.load(str(tmp_path / "model")).signatures["serving_default"](
        image=cat_image.read_bytes(), boxes=boxes
    )
    expected = reasoning.load_predictor(precision="float32")(cat_image, boxes).objects
    assert [name.decode() for name in outputs["names"].numpy()] == [row.name for row in expected]
    np.testing.assert_allclose(outputs["scores"], [row.score for row in expected], atol=1e-3)


def test_first_use_without_network_reports_one_line(cat_image, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    command = [sys.executable, "-m", "visrel", "graph", cat_image]
    process = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=False)
    assert process.returncode
    [line] = process.stderr.splitlines()
    assert "google/owlvit-base-patch32 could not be downloaded" in line


def test_report_begins_with_the_absence_of_detections(cat_image, tmp_path):
    scene = Scene.from_lists("a", (500, 375), [SCREEN_BOX, CAT_BOX], [0, 1], [(1, 0, 0)])
    vocabulary = Vocabulary.from_names(["monitor", "cat"], ["next to"])
    write_store(tmp_path, vocabulary, [(scene, cat_image.read_bytes())])
    report = get_command("dsr", "evaluate")(data_dir=tmp_path, detector_threshold=1)
    assert report.protocol.startswith("No detection passed the threshold")
    assert "scores from 1.0, per-class NMS at IoU 0.4" in report.protocol


def test_default_int8_graph_is_close_to_that_of_float32(bus_image):
    predictors = load_predictor("dsr"), dsr.load_predictor(precision="float32")
    quantized, exact = (predictor(bus_image) for predictor in predictors)
    assert quantized.to_dict() != exact.to_dict()
    assert quantized.relationships[0].text == exact.relationships[0].text
    assert quantized.relationships[0].score == pytest.approx(exact.relationships[0].score, abs=0.03)
    assert compute_iou(*(np.array(result.objects[0].box) for result in (quantized, exact))) > 0.95
