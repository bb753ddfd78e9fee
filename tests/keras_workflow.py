"""The stock Keras program of docs/keras.md, for any package."""

import importlib

import keras
import numpy as np
import pytest
import safetensors.numpy

from tests.models import TINY_FLAGS, load_latest_weights
from visrel.run_folder import load_run
from visrel.training.devices import Devices

PACKAGE_FLAGS = TINY_FLAGS | {
    "visrel.detector": {"recipe": "shapes", "image_size": 48, "pooling_dim": 8, "regions": 8}
    | {"opt": "sgd", "batch_size": 20, "epochs": 1}
}


def assert_stock_program_matches_train(package_name, flags, run_directory, history, directory):
    """`run_directory` and `history` are the results of `train` with `flags` on one device."""
    package = importlib.import_module(package_name)
    args = package.Options.of(**flags)
    with Devices(("CPU:0", "CPU:1")).strategy.scope():
        model = package.build_model(args)
    logs = model.fit(
        package.build_sequence(args, "train"),
        validation_data=package.build_sequence(args, "val"),
        epochs=args.epochs,
        callbacks=[
            keras.callbacks.ModelCheckpoint(directory / "{epoch}.keras"),
            keras.callbacks.EarlyStopping(patience=5),
            keras.callbacks.TensorBoard(directory / "logs"),
        ],
        verbose=0,
    ).history
    # An evaluator that reports a loss averages it over queries, and `fit` over batches.
    for name in ["loss"] if "loss" in history[0]["val"] else ["loss", "val_loss"]:
        assert logs[name] == pytest.approx([record[name] for record in history], rel=1e-3), name

    reloaded_model = keras.models.load_model(directory / f"{args.epochs}.keras")
    assert reloaded_model.optimizer.iterations.numpy() == model.optimizer.iterations.numpy()
    package.save_run(reloaded_model, args, directory / "run")
    expected_weights = load_latest_weights(run_directory)
    for name, weight in safetensors.numpy.load_file(directory / "run/best.safetensors").items():
        np.testing.assert_allclose(weight, expected_weights[name], atol=1e-4, err_msg=name)
    definition = importlib.import_module(f"{package_name}.paper").PAPER
    assert load_run(definition, directory / "run").options.epochs == args.epochs
