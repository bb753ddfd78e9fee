"""The predictor classes accept every documented input type, and validate it themselves."""

import functools
import importlib
import io
import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from data.detections import Detections
from data.errors import InputError
from data.store import Store
from dsr.ranker import Ranker
from kern.grapher import Grapher
from reasoning.namer import Namer
from referring_relationships.locator import Locator
from tests.models import get_command
from tests.test_released_formats import VERSION_1
from visrel.run_folder import load_run

PREDICTOR_TYPES = {
    "dsr": Ranker,
    "kern": Grapher,
    "reasoning": Namer,
    "referring_relationships": Locator,
}
STORE = Store(VERSION_1 / "split")
IMAGE = STORE.read_image(0)
OBJECTS = Detections.from_scene(STORE[0], STORE.vocabulary.objects)
QUERIES = ["red circle,left of,blue square"]


@functools.cache
def load_predictor(package):
    definition = importlib.import_module(f"{package}.paper").PAPER
    return PREDICTOR_TYPES[package](load_run(definition, VERSION_1 / package))


def call_predictor(package, image):
    arguments = {"reasoning": OBJECTS.boxes, "referring_relationships": QUERIES}
    return load_predictor(package)(image, arguments.get(package, OBJECTS))


@pytest.mark.parametrize("package", PREDICTOR_TYPES)
def test_all_image_types_produce_equal_results(package, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = tmp_path / "rotated.png"
    IMAGE.rotate(90, expand=True).save(path, exif=exif)
    expected, draw = call_predictor(package, IMAGE)
    assert draw().width >= IMAGE.width
    lazy_image = Image.open(io.BytesIO(path.read_bytes()))
    for image in (path.read_bytes(), lazy_image, np.asarray(IMAGE), IMAGE.convert("RGBA")):
        assert call_predictor(package, image).to_dict() == expected
    result = call_predictor(package, path)
    assert result.to_dict() == {"image": str(path)} | expected
    assert "score" in str(result)


@pytest.mark.parametrize("package", PREDICTOR_TYPES)
@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("missing.jpg", "No such file"),
        (b"text", "not an image"),
        (np.zeros((8, 8, 3)), "dtype float64"),
        (np.zeros((3, 8, 8), np.uint8), r"shape \(3, 8, 8\)"),
        (None, "type NoneType"),
    ],
)
def test_invalid_image_raises_input_error(package, image, message):
    with pytest.raises(InputError, match=message):
        call_predictor(package, image)


@pytest.mark.parametrize("package", ["dsr", "kern", "reasoning"])
@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([[50, 50, 10, 90]], "inverted"),
        ([[500, 500, 600, 600]], "outside"),
        ([[0.1, 0.1, 0.5, 0.5]], "look like fractions"),
        ([[0, 0, np.nan, 9]], "not finite"),
        ([0, 0, 9, 9], "shape"),
        ([[0, 0, 9, 9]] * 1001, "limit"),
        (None, "no detector"),
    ],
)
def test_invalid_boxes_raise_input_error(package, boxes, message):
    with pytest.raises(InputError, match=message):
        load_predictor(package)(IMAGE, boxes=boxes)


@pytest.mark.parametrize("package", ["dsr", "kern"])
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"names": ["red circle"]}, "there are 2 boxes"),
        ({"names": ["red circle", "horse"]}, "Unknown class 'horse'"),
        ({"names": ["red circle"] * 2, "scores": [1, 7]}, "between 0 and 1"),
        ({"names": ["red circle"] * 2, "top": 0}, "top 0"),
    ],
)
def test_invalid_keywords_raise_input_error(package, keywords, message):
    with pytest.raises(InputError, match=message):
        load_predictor(package)(IMAGE, boxes=OBJECTS.boxes[:2], **keywords)


def test_kern_classifies_detector_boxes_in_both_evaluate_and_predict(tmp_path):
    image_directory = tmp_path / "images"
    image_directory.mkdir()
    for index, scene in enumerate(STORE):
        (image_directory / scene.name).write_bytes(STORE.read_encoded_image(index))
    run_flags = {"model_checkpoint": VERSION_1 / "kern-staged/stages/sgcls"}
    detector_flags = {"detector": VERSION_1 / "detector"}

    def predict_names(predict_command, **flags):
        records = predict_command(
            images=image_directory, pictures=False, output_dir=tmp_path, **flags
        )
        path = tmp_path / "detections.json"
        path.write_text(json.dumps({record["image"]: record["objects"] for record in records}))
        return [entry["name"] for record in records for entry in record["objects"]], path

    def compute_metrics(**flags):
        flags |= run_flags | {"data_dir": STORE.directory, "mode": "sgdet"}
        return get_command("kern", "evaluate")(**flags).metrics

    detector_names, path = predict_names(
        get_command("visrel.detector", "predict"),
        model_checkpoint=detector_flags["detector"],
        threshold=0.01,
    )
    metrics_with_detector_names = compute_metrics(detections=path)
    assert (
        predict_names(get_command("kern", "predict"), **run_flags, detections=path)[0]
        == detector_names
    )
    model_names, path = predict_names(get_command("kern", "predict"), **run_flags, **detector_flags)
    assert model_names != detector_names
    assert (
        compute_metrics(**detector_flags)
        == compute_metrics(detections=path)
        != metrics_with_detector_names
    )
