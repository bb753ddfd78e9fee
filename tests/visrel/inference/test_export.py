"""`export` leaves either the old or the complete new model, and changes no other file."""

import dataclasses
import errno
import resource
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from data.errors import InputError
from dsr.paper import PAPER
from tests.onnx_client import call_onnx_model
from tests.test_released_formats import VERSION_1
from visrel.inference import export, saved_model, serving
from visrel.inference.onnx import model_files
from visrel.inference.onnx.builder import TRANSLATIONS
from visrel.inference.options import ExportOptions, GraphExportOptions
from visrel.model_definition import Signature
from visrel.run_folder import load_run


@pytest.fixture(scope="module")
def run():
    return load_run(PAPER, VERSION_1 / "dsr")


@pytest.fixture
def export_constant(run, monkeypatch):
    """Returns a function that exports a model whose output is the variable `value`."""
    monkeypatch.setattr(export, "load_run", lambda *_, **__: run)

    def export_value(directory, value, size=1, **flags):
        variable = tf.Variable(tf.fill([size], value))
        signature = Signature(lambda _: {"scores": variable[0]}, [], run.vocabulary.objects)
        definition = dataclasses.replace(
            PAPER, build_signatures=lambda *_: {"get": lambda: signature}
        )
        options = ExportOptions.of(export_dir=directory, **{"overwrite": True} | flags)
        export.export(definition, options)

    return export_value


@pytest.fixture(autouse=True)
def skip_image_decoding(monkeypatch):
    """Tracing, saving and loading the decoder would take most of these tests' time."""
    monkeypatch.setattr(serving, "decode_upright", lambda _: tf.zeros((1, 1, 3), tf.uint8))
    monkeypatch.setattr(saved_model, "_add_batch_axis", lambda function: function)


def read_constant(directory):
    assert not list(directory.glob(".*"))
    if (path := directory / "get.onnx").exists():
        return call_onnx_model(path, image=np.zeros((1, 1, 3), np.uint8))["scores"]
    model = tf.saved_model.load(str(directory))
    return model.get("")["scores"].numpy()


def test_overwrite_works_in_a_mount_point(export_constant, tmp_path, monkeypatch):
    volume, rename = tmp_path / "volume", Path.rename
    (volume / "lost+found").mkdir(parents=True)

    def rename_within_volume(source, target):
        if not (volume in source.parents and volume in target.parents):
            raise OSError(errno.EBUSY, "Device or resource busy")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", rename_within_volume)
    for value in (1, 2):
        export_constant(volume, value)
        assert read_constant(volume) == value


def test_failed_replacement_restores_the_old_model(export_constant, tmp_path, monkeypatch):
    export_constant(tmp_path, 1)
    rename = Path.rename

    def fail_for_new_graph(source, target):
        if source.match("new/saved_model.pb"):
            raise OSError(errno.EIO, "Input/output error")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", fail_for_new_graph)
    with pytest.raises(InputError, match="Input/output error"):
        export_constant(tmp_path, 2)
    assert read_constant(tmp_path) == 1


@pytest.mark.parametrize("max_file_size", [2000, 500_000])
def test_full_disk_leaves_nothing_partial(export_constant, tmp_path, max_file_size):
    export_constant(tmp_path / "old", 1)
    size = 1 if max_file_size < 10_000 else max_file_size
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for name in ("old", "new"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, original_limits[1]))
        try:
            with pytest.raises(InputError, match=f"{name} cannot be written: File too large$"):
                export_constant(tmp_path / name, 2, size)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
    assert read_constant(tmp_path / "old") == 1


@pytest.mark.parametrize("name", ["sweep[3]/model", "a\\b"])
def test_path_that_tensorflow_cannot_load_is_rejected(export_constant, tmp_path, name):
    with pytest.raises(InputError, match="glob pattern"):
        export_constant(tmp_path / name, 1)
    assert not list(tmp_path.iterdir())


def test_onnx_export_replaces_only_its_own_files(export_constant, tmp_path):
    export_constant(tmp_path, 1, format="onnx")
    with pytest.raises(InputError, match="Add --overwrite"):
        export_constant(tmp_path, 2, format="onnx", overwrite=False)
    with pytest.raises(InputError, match="contains other files"):
        export_constant(tmp_path, 2)
    backup = (tmp_path / "get.onnx").copy(tmp_path / "backup.onnx")
    with pytest.raises(InputError, match="contains other files"):
        export_constant(tmp_path, 2, format="onnx")
    assert read_constant(tmp_path) == 1
    backup.unlink()
    export_constant(tmp_path, 2, format="onnx")
    assert read_constant(tmp_path) == 2


def test_large_onnx_weights_are_in_a_separate_file(export_constant, tmp_path, monkeypatch):
    monkeypatch.setattr(model_files, "_MAX_EMBEDDED_BYTES", 5000)
    export_constant(tmp_path, 1, size=2000, format="onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["get.onnx", "get.onnx.weights"]
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    assert read_constant(tmp_path) == 1
    export_constant(tmp_path, 2, format="onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["get.onnx"]


def test_failed_onnx_export_keeps_the_old_model(export_constant, tmp_path, monkeypatch):
    export_constant(tmp_path, 1, format="onnx")
    monkeypatch.setitem(TRANSLATIONS, "ReadVariableOp", lambda add, _, x: add("Neg", x))
    with pytest.raises(InputError, match="get cannot be converted to ONNX: its scores differ"):
        export_constant(tmp_path, 2, format="onnx")
    monkeypatch.delitem(TRANSLATIONS, "ReadVariableOp")
    with pytest.raises(InputError, match=r"ReadVariableOp .* is not supported"):
        export_constant(tmp_path, 2, format="onnx")
    assert read_constant(tmp_path) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"classes": "cat"}, "--classes requires an open-vocabulary run"),
        ({"top": 5}, "only to the signature scene_graph"),
        ({"signatures": "scene_graph"}, "This run has rank"),
        ({"format": "onnx", "precision": "bfloat16"}, "computes in float32"),
    ],
)
def test_inapplicable_flags_are_rejected(export_constant, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        export.export(PAPER, GraphExportOptions.of(export_dir=tmp_path / "model", **flags))
    assert not list(tmp_path.iterdir())
