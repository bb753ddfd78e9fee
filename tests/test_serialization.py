"""Every model and registered layer is saved as `.keras`, and reloaded and fitted in a new process.

A new layer must occur in `build_models`, or the last test fails.
"""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

from referring_relationships.released.backbone import ReleasedBackbone
from tests.keras_workflow import PACKAGE_FLAGS
from visrel.backbones.custom import CustomBackbone
from visrel.backbones.dinov2 import DINOv2
from visrel.backbones.resnet import ResNet50, ResNetTop
from visrel.backbones.vgg import VGG16, VGGDense
from visrel.detector.owlvit import adapter, network
from visrel.layers.core import iterate_nested_layers
from visrel.training.keras_model import PaddedBatchModel

ROOT = Path(__file__).parents[1]
# The layers of these networks are compiled with a placeholder loss, and fitted on random inputs.
NETWORK_FLAGS = {
    "ssas": ("referring_relationships", {"recipe": "shapes", "input_dim": 16, "iterations": 1}),
    "box_pairs": ("referring_relationships", {"recipe": "pretrained"}),
    "geometry": ("kern", {"recipe": "pretrained", "use_ggnn_rel": False, "num_objects": 2}),
    "open_reasoning": ("reasoning", {"recipe": "pretrained", "num_objects": 2}),
}

# The packages are imported before Keras, and none of their other modules explicitly.
RELOAD_PROGRAM = """
import json, pathlib, sys
import dsr, kern, reasoning, referring_relationships, visrel.detector
assert "keras" not in sys.modules
import keras, numpy as np
import visrel.detector.owlvit.adapter

results = {}
for path in pathlib.Path(sys.argv[1]).glob("*.keras"):
    model = keras.models.load_model(path)
    batch = [dict(np.load(path.with_suffix(f".{index}.npz"))) for index in range(3)]
    inputs = keras.tree.map_structure(keras.ops.convert_to_tensor, batch[0])
    np.savez(path.with_suffix(".outputs.npz"), **model(inputs))
    initial_weights = model.get_weights()
    model.run_eagerly = True  # One step is faster without tracing.
    history = model.fit(*batch[:2], sample_weight=batch[2], batch_size=64, verbose=0).history
    results[path.stem] = {
        "is_finite": bool(np.isfinite(history["loss"]).all()),
        "has_changed": not all(map(np.array_equal, initial_weights, model.get_weights())),
        "trainable": [weight.path.split("/")[-2:] for weight in model.trainable_weights],
    }
pathlib.Path(sys.argv[1], "results.json").write_text(json.dumps(results))
"""


def build_backbone_model():
    sizes = network.Architecture(1, 8, 2, 8, 2, 8, 2, 4, 2)
    inputs = {
        "image": keras.Input((16, 16, 3), name="image"),
        "ids": keras.Input((2,), dtype="int32", name="ids"),
    }
    image, resnet = inputs["image"], ResNet50(1)
    convolution = keras.Sequential([keras.Input((None, None, 3)), keras.layers.Conv2D(2, 3)])
    outputs = {
        "resnet": resnet(image),
        "resnet_top": ResNetTop(trainable=False)(keras.layers.Conv2D(1024, 1, 16)(image)),
        "vgg": VGGDense("fc7", 2)(VGG16(1)(image)),
        "dinov2": DINOv2(1)(image),
        "custom": CustomBackbone(convolution, 8)(image),
        "released": ReleasedBackbone("vgg19", 2, "block1_conv1")(image),
        "owlvit_image": network.ImageEncoder(sizes)(image)["boxes"],
        "owlvit_text": network.TextEncoder(sizes)(inputs["ids"]),
    }
    resnet.freeze_first_stage()
    return keras.Model(inputs, outputs)


def compile_with_random_batch(network_model):
    model = PaddedBatchModel(network_model.input, network_model.output)
    rng = np.random.default_rng(0)
    inputs = {}
    for name, tensor in model.input.items():
        # Increasing values between 1 and 2 are valid as boxes, sizes, ids and indices.
        shape = [size or 2 for size in (1, *tensor.shape[1:])]
        inputs[name] = np.sort(rng.uniform(1, 2, shape)).astype(tensor.dtype)
    outputs = model(keras.tree.map_structure(keras.ops.convert_to_tensor, inputs))
    targets = {name: np.ones(output.shape, np.float32) for name, output in outputs.items()}
    model.compile("adam", dict.fromkeys(outputs, "mean_absolute_error"))
    model.optimizer.build(model.trainable_weights)
    return model, (inputs, targets, {name: np.ones(1, np.float32) for name in outputs})


def build_models(data_directory):
    """Yields the name, the compiled model and one batch of each case."""
    for name, flags in PACKAGE_FLAGS.items():
        package = importlib.import_module(name)
        args = package.Options.of(**flags | {"batch_size": 2}, data_dir=data_directory)
        yield name.replace(".", "_"), package.build_model(args), package.build_sequence(args)[0]
    for name, (package_name, flags) in NETWORK_FLAGS.items():
        definition = importlib.import_module(f"{package_name}.paper").PAPER
        model = definition.build_model(definition.options.of(**flags), None)
        yield name, *compile_with_random_batch(model)
    yield "adapter", *compile_with_random_batch(adapter.build_adapter(2))
    yield "backbones", *compile_with_random_batch(build_backbone_model())


@pytest.fixture(scope="module")
def saved_models(shapes, tmp_path_factory):
    directory, models = tmp_path_factory.mktemp("keras_files"), {}
    for name, model, batch in build_models(shapes):
        model.save(directory / f"{name}.keras")
        for index, arrays in enumerate(batch):
            np.savez(directory / f"{name}.{index}.npz", **arrays)
        models[name] = model, keras.tree.map_structure(keras.ops.convert_to_tensor, batch[0])
    return directory, models


def test_new_process_reloads_and_fits_every_model(saved_models):
    directory, models = saved_models
    subprocess.run([sys.executable, "-c", RELOAD_PROGRAM, directory], check=True, cwd=ROOT)
    results = json.loads((directory / "results.json").read_text())
    for name, (model, inputs) in models.items():
        trainable_paths = [weight.path.split("/")[-2:] for weight in model.trainable_weights]
        expected = {"is_finite": True, "has_changed": True, "trainable": trainable_paths}
        assert results[name] == expected, name
        reloaded_outputs = np.load(directory / f"{name}.outputs.npz")
        for key, output in model(inputs).items():
            np.testing.assert_allclose(reloaded_outputs[key], output, 1e-5, 1e-6, err_msg=name)


def test_every_registered_layer_is_in_a_saved_model(saved_models):
    saved_types = {
        type(layer)
        for model, _ in saved_models[1].values()
        for layer in iterate_nested_layers(model)
    }
    registered_types = {
        value
        for value in keras.saving.get_custom_objects().values()
        if isinstance(value, type)
        and issubclass(value, keras.layers.Layer)
        and value.__module__.partition(".")[0] in (*PACKAGE_FLAGS, "visrel")
    }
    assert registered_types <= saved_types
