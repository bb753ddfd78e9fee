"""The cases of the stock Keras workflow that `test_every_model` does not train."""

import importlib
import shutil

import keras
import numpy as np
import pytest

import kern
from data.sequence import BatchSequence, EpochSequence, Example, create_batch_sampler
from data.store import Store
from kern.paper import PAPER as KERN
from tests.keras_workflow import PACKAGE_FLAGS, assert_stock_program_matches_train
from tests.test_released_formats import VERSION_1
from visrel import variants
from visrel.detector.paper import PAPER as DETECTOR
from visrel.detector.train import train as train_detector
from visrel.model_definition import Run
from visrel.run_folder import load_run
from visrel.training.building import build_task, open_inputs


def compute_eager_loss(model, task_model, batch):
    inputs, targets, weights = keras.tree.map_structure(keras.ops.convert_to_tensor, batch)
    outputs = task_model(inputs)
    return sum(
        float(loss(targets[name], outputs[name], weights[name]))
        for name, loss in model.loss.items()
    )


def test_detector_program_on_two_replicas_matches_train(shapes, tmp_path):
    flags = PACKAGE_FLAGS["visrel.detector"] | {"data_dir": shapes}
    history = train_detector(**flags, save_dir=tmp_path / "trained")
    assert_stock_program_matches_train(
        "visrel.detector", flags, tmp_path / "trained", history, tmp_path
    )


@pytest.mark.parametrize("package_name", PACKAGE_FLAGS)
def test_frozen_backbone_has_the_same_loss_on_images_as_on_features(
    package_name, shapes, monkeypatch
):
    def build_backbone(args):
        return keras.Sequential([keras.layers.Rescaling(1 / 255), keras.layers.Dense(4)])

    monkeypatch.setitem(variants._VARIANTS, "frozen", variants.Variant(backbone=build_backbone))
    package = importlib.import_module(package_name)
    flags = PACKAGE_FLAGS[package_name] | {"cnn": "resnet", "batch_size": 1}
    if package_name == "reasoning":
        flags |= {"finetune_cnn": False}
    if package_name == "referring_relationships":
        flags |= {"nb_conv_im_map": 1, "conv_im_kernel": 1, "hidden_dim": 4}
    args = package.Options.of(**flags, variant="frozen", data_dir=shapes, cache=False)
    model = package.build_model(args)
    assert not model.get_layer("backbone").trainable_weights
    step = 2  # The first two batches pad each image by a pixel.
    image_batch = package.build_sequence(args)[step]

    definition = importlib.import_module(f"{package_name}.paper").PAPER
    args, store, _ = open_inputs(args)
    run = Run(args, store.vocabulary, definition.count_priors(args, store), model)
    task = build_task(definition, run, store)
    feature_batch = BatchSequence(task.sample_batches, task.load_example, args.seed)[step]
    assert "image" not in feature_batch[0]
    # Without a second replica's padding, the two batches have the same shapes.
    image_batch = keras.tree.map_structure(lambda array: array[:1], image_batch)
    assert compute_eager_loss(model, model, image_batch) == pytest.approx(
        compute_eager_loss(model, task.model, feature_batch), rel=1e-4
    )


def test_kern_fits_on_the_proposals_of_a_trained_detector(tmp_path):
    split = shutil.copytree(VERSION_1 / "split", tmp_path / "split")
    flags = PACKAGE_FLAGS["kern"] | {"mode": "sgdet", "detector": VERSION_1 / "detector"}
    args = kern.Options.of(**flags, data_dir=split, val_percent=0)
    model = kern.build_model(args)
    model.run_eagerly = True
    [loss] = model.fit(kern.build_sequence(args), verbose=0).history["loss"]
    assert loss > 0
    kern.save_run(model, args, tmp_path / "run")
    run, detector_run = load_run(KERN, tmp_path / "run"), load_run(DETECTOR, flags["detector"])
    assert run.vocabulary == Store(split).vocabulary
    for name in ("backbone", "proposer", "classifier"):
        np.testing.assert_equal(
            run.get_submodel(name).get_weights(), detector_run.get_submodel(name).get_weights()
        )


@pytest.mark.parametrize("reshuffle", [True, False])
def test_sequence_reshuffles_when_keras_ends_an_epoch(reshuffle):
    def load_example(item, rng):
        return Example({"item": np.array([item])}, {}, {}, {})

    sequence = EpochSequence(create_batch_sampler(range(8), 8), load_example, reshuffle=reshuffle)
    first_order = sequence[0][0]["item"].tolist()
    sequence.on_epoch_end()
    assert (sequence[0][0]["item"].tolist() != first_order) == reshuffle
