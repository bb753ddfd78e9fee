"""The outputs of `predict`: what it may replace, and how an interrupted job resumes."""

import dataclasses
import json
import shutil
import weakref
from pathlib import Path

import pytest
from PIL import Image

from data.errors import InputError
from dsr.config import PredictOptions
from dsr.paper import PAPER
from tests.test_released_formats import VERSION_1
from visrel.inference import prediction
from visrel.inference.scene_graphs import DetectedObject, SceneGraph
from visrel.run_folder import load_run

IMAGE_NAMES = [f"{index}.png" for index in range(5)]


class MockJob:
    """Runs `predict` with a predictor whose only box depends on the image's color."""

    def __init__(self):
        self.predicted_names = []
        self.on_image = lambda image: None

    def __call__(self, images="left", print_tables=False, **flags):
        self.predicted_names.clear()
        definition = dataclasses.replace(PAPER, build_predictor=lambda *_: self._predict_image)
        options = PredictOptions.of(images=images, model_checkpoint="run", **flags)
        return prediction.predict(definition, options, print_tables)

    def interrupt_at_last_image(self, **flags):
        def interrupt(image):
            if image.name.endswith(IMAGE_NAMES[-1]):
                raise KeyboardInterrupt

        self.on_image = interrupt
        with pytest.raises(KeyboardInterrupt):
            self(**flags)
        self.on_image = lambda image: None

    def _predict_image(self, image):
        self.on_image(image)
        self.predicted_names.append(Path(image.name).name)
        box = (0, 0, image.content.getpixel((0, 0))[0], 9)
        return SceneGraph(image, [DetectedObject(0, "red circle", box, 1.0)], [])


@pytest.fixture(scope="module")
def run():
    return load_run(PAPER, VERSION_1 / "dsr")


@pytest.fixture
def job(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(prediction, "load_run", lambda *_, **__: run)
    shutil.copytree(VERSION_1 / "dsr", "run")
    for color, directory in enumerate(["left", "right"], start=10):
        Path(directory).mkdir()
        for name in IMAGE_NAMES:
            Image.new("RGB", (32, 24), (color, 0, 0)).save(Path(directory, name))
    return MockJob()


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).iterdir()}


def test_coco_output_replaces_only_an_earlier_output(job):
    for _ in range(2):
        job(coco_output="coco.json")
    with pytest.raises(InputError, match="is an input"):
        job(coco_output="coco.json", detections_index="coco.json")
    content = json.loads(Path("coco.json").read_text())
    del content["annotations"][-1]["score"]
    Path("coco.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match="not an earlier output"):
        job(coco_output="coco.json")
    assert not job.predicted_names
    assert json.loads(Path("coco.json").read_text()) == content


@pytest.mark.parametrize("is_absolute", [False, True])
def test_result_of_another_image_is_not_replaced(job, tmp_path, is_absolute):
    root = tmp_path if is_absolute else Path()
    job(root / "left", output_dir="out")
    expected = read_files("out")
    with pytest.raises(InputError, match=r"is the result for .*left/0\.png"):
        job(root / "right", output_dir="out")
    assert not job.predicted_names
    assert read_files("out") == expected
    assert len(job(tmp_path / "left", output_dir="out")) == len(IMAGE_NAMES)


def test_same_relative_path_in_another_working_directory_is_another_image(job, monkeypatch):
    for directory in ("left", "right"):
        Path(directory, "run").symlink_to("../run")
    job("left/0.png", output_dir="out")
    monkeypatch.chdir("left")
    job("0.png", output_dir="../out")
    monkeypatch.chdir("../right")
    with pytest.raises(InputError, match=r"is the result for .*left/0\.png"):
        job("0.png", output_dir="../out")


def test_result_of_a_concurrent_job_is_not_replaced(job):
    job.on_image = lambda _: MockJob()("right/0.png", output_dir="out")
    with pytest.raises(InputError, match=r"is the result for .*right/0\.png"):
        job("left", output_dir="out")
    assert job.predicted_names == ["0.png"]
    assert json.loads(Path("out/0.prediction.json").read_text())["image"] == "right/0.png"


def test_result_does_not_replace_an_input_or_another_type_of_file(job):
    job(output_dir="out")
    with pytest.raises(InputError, match="is an input"):
        job("left/0.png", output_dir="out", detections="out/0.prediction.json")
    Path("out/1.prediction.json").write_text("[]")
    with pytest.raises(InputError, match="is not a result"):
        job(output_dir="out")


@pytest.mark.parametrize(
    "flags",
    [
        {"output_dir": "out"},
        {"coco_output": "out/all.json"},
        {"output_dir": "out", "print_tables": True},
    ],
)
def test_rerun_predicts_only_the_remaining_images(job, flags, capsys):
    expected = job(**flags), capsys.readouterr().out, read_files("out")
    shutil.rmtree("out")
    job.interrupt_at_last_image(**flags)
    [journal_path] = Path("out").glob(".*.partial")
    with journal_path.open("a") as file:
        file.write('\n["a truncated entry", [{"ima')
    capsys.readouterr()
    assert (job(**flags), capsys.readouterr().out, read_files("out")) == expected
    assert job.predicted_names == IMAGE_NAMES[-1:]


def test_rerun_predicts_changed_images_and_missing_results(job):
    job.interrupt_at_last_image(output_dir="out")
    Image.new("RGB", (32, 24), (20, 0, 0)).save("left/0.png")
    Path("out/1.prediction.jpg").unlink()
    records = job(output_dir="out")
    assert job.predicted_names == ["0.png", "1.png", "4.png"]
    assert records[0]["objects"][0]["box"][2] == 20


@pytest.mark.parametrize("changed_path", [None, "run/best.safetensors", "boxes.json"])
def test_rerun_reuses_nothing_after_a_change_of_options_model_or_boxes(job, changed_path):
    Path("boxes.json").write_text("{}")
    flags = {"output_dir": "out", "detections": "boxes.json"}
    job.interrupt_at_last_image(**flags)
    if changed_path:
        Path(changed_path).write_text("[]")
    job(**flags, **({} if changed_path else {"top": 3}))
    assert job.predicted_names == IMAGE_NAMES


def test_each_record_is_printed_before_the_next_image_is_predicted(job, capsys):
    line_counts = []
    job.on_image = lambda _: line_counts.append(capsys.readouterr().out.count("\n"))
    job()
    assert line_counts == [0, 1, 1, 1, 1]


def test_decoded_images_are_released(job):
    for index in range(5, 80):
        shutil.copy("left/0.png", f"left/{index}.png")
    references, live_counts = [], []

    def count_live_images(image):
        references.append(weakref.ref(image.content))
        live_counts.append(sum(reference() is not None for reference in references))

    job.on_image = count_live_images
    job(coco_output="coco.json")
    assert max(live_counts) < 20


def test_images_in_unsupported_formats_are_counted(job, capsys):
    for name in ("a.CR2", "b.jxl", "notes.txt"):
        Path("left", name).touch()
    assert len(job()) == len(IMAGE_NAMES)
    assert "Skipped 2 image(s) in unsupported formats" in capsys.readouterr().err
