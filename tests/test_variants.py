"""The programs of docs/keras.md, and the guards around a changed model."""

import json
import re
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

import dsr
import kern
from data.errors import InputError
from dsr.evaluate import evaluate
from dsr.paper import PAPER
from dsr.train import train
from visrel import variants
from visrel.run_folder import load_run
from visrel.training.devices import Devices
from visrel.variants import register_variant

PAGE = Path(__file__).parents[1] / "docs/keras.md"
STOCK_PROGRAM, VARIANT_MODULE, VARIANT_PROGRAM = re.findall(
    r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL
)
SMALL_FLAGS = {"recipe": "shapes", "short_side": 32, "long_side": 32, "hidden_dim": 4, "epochs": 1}


@pytest.fixture(autouse=True)
def working_directory(shapes, tmp_path, monkeypatch):
    shutil.copytree(shapes, tmp_path / "datasets/shapes")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(variants, "_VARIANTS", {})


def test_stock_program_writes_a_run_and_save_run_rejects_other_models():
    # The program's own strategy must not collide with one that `train` has used in this process.
    strategy = Devices(("CPU:0", "CPU:1")).strategy
    tf.function(strategy.run)(lambda: tf.distribute.get_replica_context().all_reduce("SUM", [1.0]))
    scope = {}
    exec(STOCK_PROGRAM, scope)
    model, args = scope["model"], scope["args"]
    assert evaluate(model_checkpoint="runs/mine", data_dir="datasets/shapes/test").metrics
    with pytest.raises(InputError, match="already contains a run"):
        dsr.save_run(model, args, "runs/mine")
    for layer, message in (
        (keras.layers.Dense(model.output["scores"].shape[-1]), "weights have other shapes"),
        (keras.layers.Softmax(), "output scores differs"),
    ):
        extended_model = keras.Model(model.input, {"scores": layer(model.output["scores"])})
        with pytest.raises(InputError, match=message):
            dsr.save_run(extended_model, args, "runs/extended")
    assert not Path("runs/extended").exists()


def test_tutorial_trains_the_added_layer_and_its_run_requires_the_same_variant(monkeypatch):
    Path("my_variants.py").write_text(VARIANT_MODULE)
    exec(VARIANT_PROGRAM, {})
    assert json.loads(Path("runs/focal/run.json").read_text())["options"]["variant"] == "focal"
    kernel = safetensors.numpy.load_file("runs/focal/best.safetensors")["focal/head/0/kernel"]
    assert kernel.any()

    variants._VARIANTS.clear()
    del sys.modules["my_variants"]
    with pytest.raises(InputError, match="'focal', which is not registered"):
        load_run(PAPER, "runs/focal")
    monkeypatch.setenv("VISREL_MODULES", "my_variants")
    head = load_run(PAPER, "runs/focal").head
    assert any(np.array_equal(weight, kernel) for weight in head.get_weights())

    del sys.modules["my_variants"]
    monkeypatch.delenv("VISREL_MODULES")
    exec(VARIANT_MODULE.replace("ops.relu", "ops.tanh"), {})
    with pytest.raises(InputError, match="no longer builds the network"):
        load_run(PAPER, "runs/focal")


def test_custom_backbone_optimizer_and_callback_train_and_resume():
    optimizers, epoch_logs = [], []

    def build_backbone(args):
        layers = keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(5, 3, 3)
        return keras.Sequential([keras.Input((None, None, 3)), *layers])

    def build_optimizer(args, steps_per_epoch):
        optimizers.append(keras.optimizers.Lion(args.lr))
        return optimizers[-1]

    recorder = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: epoch_logs.append(logs))
    register_variant(
        "custom", backbone=build_backbone, optimizer=build_optimizer, callbacks=lambda _: [recorder]
    )
    flags = SMALL_FLAGS | {"variant": "custom", "data_dir": "datasets/shapes", "save_dir": "run"}
    train(**flags)
    first_weights = safetensors.numpy.load_file("run/latest.safetensors")
    history = train(**flags | {"epochs": 2})
    assert optimizers[1].iterations.numpy() == 2 * optimizers[0].iterations.numpy() > 0
    assert [logs["val_loss"] for logs in epoch_logs] == [record["val_loss"] for record in history]
    kernel = load_run(PAPER, "run/latest.safetensors").backbone.get_weights()[0]
    assert not np.array_equal(kernel, first_weights["custom/backbone/0/kernel"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"submodels": {"haed": None}}, "no replaceable submodel haed"),
        ({"losses": {"score": None}}, "trained outputs are scores"),
        (
            {"submodels": {"head": lambda _, head: keras.Model(head.input, head.outputs)}},
            "must have the outputs",
        ),
    ],
)
def test_variant_that_does_not_fit_the_model_is_rejected(changes, message):
    register_variant("invalid", **changes)
    args = dsr.Options.of(**SMALL_FLAGS, variant="invalid", data_dir="datasets/shapes")
    with pytest.raises(InputError, match=message):
        dsr.build_model(args)


def test_model_is_never_compiled_without_its_detector_or_priors():
    with pytest.raises(InputError, match="pass detector=RUN"):
        kern.build_model(kern.Options.of(recipe="shapes", data_dir="datasets/shapes"))
    with pytest.warns(UserWarning, match="no data_dir"):
        assert not dsr.build_model(dsr.Options.of(**SMALL_FLAGS)).compiled
