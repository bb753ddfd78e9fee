import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from data.errors import InputError
from data.store import Store
from referring_relationships.demo import demo
from referring_relationships.export import export
from referring_relationships.predict import predict
from tests.saved_model_client import call_saved_model

QUERY = "red circle,left of,blue square"


@pytest.fixture(scope="module")
def demo_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    run_path = directory / "run"
    report = demo(data_dir=directory / "scenes", save_dir=run_path, num_images=150, epochs=3)
    return run_path, report


@pytest.fixture
def image_directory(shapes, tmp_path):
    """One scene at two sizes, and a rotated copy with an EXIF orientation tag."""
    directory = tmp_path / "images"
    directory.mkdir()
    image = Store(shapes / "train").read_image(0)
    image.save(directory / "scene.png")
    image.resize((500, 333)).save(directory / "scene.jpg")
    exif = Image.Exif()
    exif[0x0112] = 6
    image.resize((300, 200)).rotate(90, expand=True).save(directory / "phone.JPG", exif=exif)
    return directory


def test_demo_outperforms_baseline_and_writes_visualization(demo_run):
    run_path, report = demo_run
    assert report.metrics["subject_iou_0.5"] > 2 * report.baseline["subject_iou_0.5"]
    assert Image.open(run_path / "queries.png").width > 800


def test_predict_into_input_directory_preserves_input_images(demo_run, image_directory):
    original_contents = {path: path.read_bytes() for path in image_directory.iterdir()}
    for _ in range(2):
        records = predict(
            model_checkpoint=demo_run[0],
            images=image_directory,
            query=QUERY,
            output_dir=image_directory,
        )
    sizes = [(record["width"], record["height"]) for record in records]
    assert sizes == [(300, 200), (500, 333), (224, 224)]
    assert len(list(image_directory.iterdir())) == 9
    assert all(path.read_bytes() == content for path, content in original_contents.items())
    assert json.loads((image_directory / "phone.prediction.json").read_text()) == records[0]


def test_predict_writes_other_results_if_one_image_is_corrupt(demo_run, image_directory, tmp_path):
    (image_directory / "broken.jpg").write_bytes(b"not an image")
    with pytest.raises(InputError, match=r"broken\.jpg is not an image"):
        predict(
            model_checkpoint=demo_run[0],
            images=image_directory,
            query=QUERY,
            output_dir=tmp_path / "out",
        )
    assert len(list((tmp_path / "out").glob("*.json"))) == 3


def test_unknown_class_prints_one_line_error(demo_run, image_directory):
    command = [sys.executable, "-m", "referring_relationships.predict", image_directory]
    command += ["--model-checkpoint", demo_run[0], "--query", "red circel,left of,blue square"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1
    [line] = process.stderr.splitlines()
    assert line.startswith("error: Unknown class 'red circel'. Nearest: 'red circle'")


def test_saved_model_matches_predict(demo_run, image_directory, tmp_path):
    export(model_checkpoint=demo_run[0], export_dir=tmp_path / "exported")
    with pytest.raises(InputError, match="--overwrite"):
        export(model_checkpoint=demo_run[0], export_dir=tmp_path / "exported")
    with pytest.raises(InputError, match="contains other files"):
        export(model_checkpoint=demo_run[0], export_dir=image_directory, overwrite=True)

    records = predict(model_checkpoint=demo_run[0], images=image_directory, query=QUERY)
    names = {"subject": ["Red  Circle"], "predicate": ["left of"], "object": ["blue square"]}
    calls = [{"image": record["image"]} | names for record in records]
    *served_outputs, rejected_output = call_saved_model(
        tmp_path / "exported", [*calls, calls[0] | {"object": ["x"]}]
    )
    assert "Unknown class" in str(rejected_output["error"])
    for record, outputs in zip(records, served_outputs, strict=True):
        for role in ("subject", "object"):
            regions = record["queries"][0][role]
            np.testing.assert_allclose(
                outputs[f"{role}_boxes"][0], [region["box"] for region in regions], atol=0.06
            )
            np.testing.assert_allclose(
                outputs[f"{role}_scores"][0], [region["score"] for region in regions], atol=1e-3
            )
