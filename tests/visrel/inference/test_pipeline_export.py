"""The exported pretrained pipelines give the graphs of `predict`.

A small random image encoder replaces OWL-ViT's. The adapter and the runs are the shipped ones.
"""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import ExifTags, Image

from tests.models import get_command
from tests.onnx_client import call_with_names
from visrel.detector.owlvit import tokens
from visrel.detector.owlvit.network import BASE, ImageEncoder

DOCUMENTATION = Path(__file__).parents[3] / "docs/export.md"
BLOCKED_MODULES = "tensorflow", "keras", "onnx", "visrel", "data"


class SmallEncoder:
    """Has the outputs of the real encoder. It detects nothing in the black parts of an image."""

    def __init__(self):
        self._network = ImageEncoder(BASE._replace(depth=0, image_width=12))
        self._network.build((1, BASE.input_size, BASE.input_size, 3))
        rng = np.random.default_rng(0)
        for weight in self._network.weights:
            weight.assign(rng.normal(0, 0.5, weight.shape))

    def __call__(self, pixels):
        outputs = self._network(pixels)
        patches = tf.nn.avg_pool2d(tf.cast(pixels, tf.float32), 32, 32, "VALID")
        is_black = tf.reshape(tf.reduce_max(patches, axis=3) == 0, (1, -1))
        return outputs | {
            "features": tf.tile(outputs["features"], (1, 1, BASE.image_width // 12)) / 10,
            "embeddings": 20 * tf.nn.l2_normalize(outputs["embeddings"], axis=2),
            "biases": tf.where(is_black, -50.0, 0.0),
            "boxes": outputs["boxes"] + tf.constant([-0.15, -0.2, 0.15, 0.2]),
        }


@pytest.fixture(autouse=True)
def use_small_encoder(monkeypatch):
    encoder = tokens.TokenEncoder("float32")
    monkeypatch.setattr(encoder, "_network", SmallEncoder())
    monkeypatch.setattr(tokens, "_get_encoder", lambda _: encoder)


@pytest.fixture
def image_paths(tmp_path):
    """Images of three sizes. The second is stored rotated, and the last has no detection."""
    rng, exif = np.random.default_rng(0), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image = Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8))
    paths = [tmp_path / f"{index}.png" for index in range(3)]
    image.resize((320, 200)).save(paths[0])
    image.resize((900, 500)).save(paths[1], exif=exif)
    Image.new("RGB", (64, 80)).save(paths[2])
    return paths


def test_documented_program_prints_the_triplets_of_predict(image_paths, tmp_path):
    [program, *_] = re.findall(r"```python\n(.*?)```", DOCUMENTATION.read_text(), re.DOTALL)
    assert len(program.splitlines()) <= 15
    get_command("dsr", "export")(
        export_dir=tmp_path / "exported", format="onnx", signatures="scene_graph"
    )
    blocker = f"import sys; sys.modules.update(dict.fromkeys({BLOCKED_MODULES}))\n"
    command = [sys.executable, "-I", "-c", blocker + program, *image_paths]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    rows = [line.split("\t") for line in output.splitlines()]

    records = get_command("dsr", "predict")(images=image_paths)
    assert [bool(record["relationships"]) for record in records] == [True, True, False]
    assert not records[2]["objects"]
    edges = [
        (str(path), edge)
        for path, record in zip(image_paths, records, strict=True)
        for edge in record["relationships"]
    ]
    assert [(row[0], " ".join(row[1:4])) for row in rows] == [(p, e["text"]) for p, e in edges]
    expected_scores = [edge["score"] for _, edge in edges]
    assert [float(row[4]) for row in rows] == pytest.approx(expected_scores, abs=1e-3)


def assert_outputs_match_graph(outputs, graph):
    assert outputs["names"].tolist() == [entry.name for entry in graph.objects]
    edges = graph.relationships
    assert outputs["pairs"].tolist() == [[edge.subject.index, edge.object.index] for edge in edges]
    assert outputs["predicates"].tolist() == [edge.predicate for edge in edges]
    np.testing.assert_allclose(outputs["scores"], [edge.score for edge in edges], rtol=2e-3)


@pytest.mark.parametrize(("package", "model_format"), [("dsr", "saved-model"), ("kern", "onnx")])
def test_flags_are_built_into_the_export(package, model_format, image_paths, tmp_path):
    flags = {"classes": "horse, person, hat", "debias": 1, "detector_threshold": 0.05}
    selection = {"readable": False, "k": 2, "top": 6, "one_way": True}
    directory, paths = tmp_path / "model", image_paths[::2]
    get_command(package, "export")(
        export_dir=directory, format=model_format, signatures="scene_graph", **flags, **selection
    )
    if model_format == "onnx":
        results = call_with_names(directory / "scene_graph.onnx", [{"image": p} for p in paths])
    else:
        model = tf.saved_model.load(str(directory))
        assert model.objects.numpy().tolist() == [b"horse", b"person", b"hat"]
        batch = model.scene_graph_batch(image=[path.read_bytes() for path in paths])
        batch = {
            key: value.numpy().astype(str) if value.dtype == tf.string else value.numpy()
            for key, value in batch.items()
        }
        assert (batch["predicates"][1] == "").all() and (batch["pairs"][1] == -1).all()
        results, paths = [{key: values[0] for key, values in batch.items()}], paths[:1]
    predictor = importlib.import_module(package).load_predictor(**flags)
    assert len(results[0]["scores"]) == 6
    for path, outputs in zip(paths, results, strict=True):
        assert_outputs_match_graph(outputs, predictor(path, **selection))
