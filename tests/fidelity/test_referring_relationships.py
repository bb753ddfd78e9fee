import functools
import json
import shutil
import zlib

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

from data import images
from data.formats import vrd
from data.preparation import image_loading
from data.prepare import prepare
from data.sequence import BatchSequence, Example
from data.store import Store
from referring_relationships import metrics
from referring_relationships.batches import get_query_inputs
from referring_relationships.commands import open_as_run
from referring_relationships.config import Options, ReleasedFileOptions
from referring_relationships.evaluate import evaluate
from referring_relationships.model import (
    QUERY_FIELDS,
    ROLES,
    build_head,
    compute_heatmap_loss,
    compute_query_loss,
)
from referring_relationships.paper import PAPER
from referring_relationships.queries import get_scene_queries
from referring_relationships.released import datasets
from referring_relationships.released.backbone import BGR_MEAN, ReleasedBackbone
from referring_relationships.released.checkpoints import assign_head_weights, read_head_weight
from tests.fidelity import golden
from tests.fidelity.golden import assert_close
from visrel.inference.tracing import trace_model
from visrel.model_definition import TrainingTask
from visrel.run_folder import load_run
from visrel.training.loop import compile_task
from visrel.training.optimizers import compute_plateau_learning_rate

GOLDEN_PREFIX = "referring_relationships"
QUERY_KEYS = "categories", "subject_locations", "object_locations"


def build_golden_head(arrays):
    config = json.loads(str(arrays["config"]))
    del config["output_dim"]
    config["use_predicate"] = int(config["use_predicate"])
    args = Options.of(**{key: value for key, value in config.items() if key != "hidden_dim"})
    # The recorded features have a channel count that no backbone has.
    object.__setattr__(args, "hidden_dim", config["hidden_dim"])
    head = build_head(args, arrays["features"].shape[1:])
    assign_head_weights(head, args, lambda name: arrays[f"w.{name}"])
    return args, head


def build_training_batch(arrays):
    """Builds a batch with one image per query, padded as in training."""

    def load_example(row, _):
        row_slice = slice(row, row + 1)
        return Example(
            {"features": arrays["features"][row]},
            {field: arrays[field][row_slice] for field in QUERY_FIELDS},
            {role: arrays[f"true_{role}"][row_slice] for role in ROLES},
            {role: np.ones(1, np.float32) for role in ROLES},
        )

    batch = BatchSequence(lambda _: [range(len(arrays["features"]))], load_example)[0]
    return keras.tree.map_structure(tf.constant, batch)


@pytest.mark.parametrize("name", golden.list_golden_names(f"{GOLDEN_PREFIX}/model_*.npz"))
def test_heatmaps_losses_and_gradients_match_golden(name):
    arrays = golden.load_golden(name)
    args, head = build_golden_head(arrays)
    inputs, targets, weights = build_training_batch(arrays)
    inputs = {name: inputs[name] for name in head.input}
    for loss_name in ("weighted", "basic"):
        loss = functools.partial(compute_query_loss, Options.of(loss_func=loss_name, w1=args.w1))
        compile_task(
            TrainingTask(head, dict.fromkeys(ROLES, loss), None, None), keras.optimizers.SGD()
        )
        with tf.GradientTape() as tape:
            tape.watch(inputs["features"])
            outputs = head(inputs, training=True)
            loss_value = head.compute_loss(inputs, targets, outputs, weights)
        feature_gradient, *weight_gradients = tape.gradient(
            loss_value, [inputs["features"], *head.weights]
        )

        for role in ROLES:
            assert_close(outputs[role][:, 0], arrays[f"out_{role}"], role)
        assert_close(loss_value, arrays[f"loss_{loss_name}"])
        assert_close(feature_gradient, arrays[f"grad_{loss_name}.features"])
        expected = {key.removeprefix(f"grad_{loss_name}."): value for key, value in arrays.items()}
        for weight, gradient in zip(head.weights, weight_gradients, strict=True):
            assert_close(gradient, read_head_weight(weight, args, expected.get), weight.path)


@pytest.mark.parametrize(
    "name", golden.list_golden_names(f"{GOLDEN_PREFIX}/model_ssas_t[1-9]*.npz")
)
def test_per_iteration_attention_and_shifts_match_golden(name):
    arrays = golden.load_golden(name)
    _, head = build_golden_head(arrays)
    outputs = keras.Model(head.input, head.get_layer("shifts").output)(
        build_training_batch(arrays)[0]
    )
    attention, shifts = (np.moveaxis(output[:, 0], 0, 2) for output in outputs)
    assert_close(attention[:, 0], arrays["subject_att"])
    assert_close(attention[:, 1], arrays["object_att"])
    assert_close(shifts[:, 0], arrays["inverse_shift"])
    assert_close(shifts[:, 1], arrays["shift"])


def test_metrics_match_golden():
    arrays = golden.load_golden(f"{GOLDEN_PREFIX}/metrics.npz")
    masks, heatmaps = arrays["true"], arrays["pred"]
    size = int(np.sqrt(masks.shape[1]))
    for column, threshold in enumerate(arrays["thresholds"]):
        actual = metrics.compute_threshold_metrics(masks, heatmaps, threshold)
        for name in ("iou", "precision", "recall", "iou_acc"):
            assert_close(actual[name], arrays[name][:, column], name)
        # The released iou_bbox is a bounding box only if occupied rows and columns are contiguous.
        grids = (heatmaps > threshold).reshape(-1, size, size)
        outer_products = grids.any(2)[:, :, None] & grids.any(1)[:, None, :]
        is_contiguous = (
            metrics.fill_bounding_boxes(heatmaps > threshold)
            == outer_products.reshape(heatmaps.shape)
        ).all(1)
        assert is_contiguous.sum() > len(heatmaps) / 3
        assert_close(actual["iou_bbox"][is_contiguous], arrays["iou_bbox"][is_contiguous, column])

    actual = metrics.compute_saliency_metrics(masks, heatmaps)
    assert_close(actual["kl"], arrays["kl"])
    assert_close(actual["cc"], arrays["cc"])
    # The released sim omits the cells where the two densities are equal.
    mask_density, heatmap_density = (
        values / (values.sum(1, keepdims=True) + 1e-7) for values in (masks, heatmaps)
    )
    assert_close(
        actual["sim"] - (mask_density * (mask_density == heatmap_density)).sum(1), arrays["sim"]
    )


def test_losses_at_clipping_bounds_match_golden():
    arrays = golden.load_golden(f"{GOLDEN_PREFIX}/metrics.npz")
    heatmaps = tf.constant(arrays["pred"])
    with tf.GradientTape() as tape:
        tape.watch(heatmaps)
        weighted = compute_heatmap_loss(arrays["true"], heatmaps, float(arrays["w1"]))
        mean = tf.reduce_mean(weighted)
    assert_close(weighted, arrays["loss_weighted"])
    assert_close(compute_heatmap_loss(arrays["true"], heatmaps, 1.0), arrays["loss_basic"])
    assert_close(tape.gradient(mean, heatmaps), arrays["grad_weighted.pred"])


def test_plateau_schedule_matches_golden():
    arrays = golden.load_golden(f"{GOLDEN_PREFIX}/schedule.npz")
    settings = float(arrays["lr"]), int(arrays["patience"]), float(arrays["rate"])
    losses = arrays["val_loss"].tolist()
    rates = [
        compute_plateau_learning_rate(*settings, losses[: epoch + 1])
        for epoch in range(len(losses))
    ]
    assert_close(rates, arrays["lr_after"])


def assert_queries_equal(scenes, size, categories, subject_masks, object_masks):
    queries = [get_scene_queries(scene, size) for scene in scenes]
    query_counts = [len(triplets) for triplets, _ in queries]
    image_indices = np.repeat(np.arange(len(scenes)), query_counts)
    triplets, masks = map(np.concatenate, zip(*queries, strict=True))
    np.testing.assert_array_equal(np.column_stack([triplets, image_indices]), categories)
    np.testing.assert_array_equal(masks[:, 0].reshape(-1, size, size), subject_masks)
    np.testing.assert_array_equal(masks[:, 1].reshape(-1, size, size), object_masks)


@pytest.fixture
def names_path(tmp_path):
    path = tmp_path / "names.json"
    path.write_text(json.dumps([f"name {index}" for index in range(200)]))
    return path


def test_masks_match_golden(names_path):
    directory = golden.get_golden_path(f"{GOLDEN_PREFIX}/masks")
    arrays = golden.load_golden(f"{GOLDEN_PREFIX}/masks/masks.npz")
    scenes = vrd.read(directory / "annotations.json", names_path, names_path).scenes
    scenes = image_loading.apply_metadata_sizes(scenes, directory / "image_metadata.json")
    scenes = [
        scene if scene.width else scene.keep_boxes(np.zeros(len(scene.boxes), bool))
        for scene in scenes
    ]
    size = json.loads(str(arrays["config"]))["output_dim"]
    assert_queries_equal(scenes, size, *(arrays[f"all.{key}"] for key in QUERY_KEYS))


def test_prepared_pixels_and_masks_match_golden(tmp_path, names_path):
    dataset = golden.get_golden_path(f"{GOLDEN_PREFIX}/tiny")
    prepare(
        format="vrd",
        annotations=dataset / "annotations.json",
        img_dir=dataset / "images",
        objects=names_path,
        predicates=names_path,
        save_dir=tmp_path,
    )
    store = Store(tmp_path / "train")
    with (
        h5py.File(dataset / "dataset.hdf5") as query_file,
        h5py.File(dataset / "images.hdf5") as image_file,
    ):
        columns = [query_file[key][:] for key in QUERY_KEYS]
        assert_queries_equal(list(store), columns[1].shape[1], *columns)
        for index, expected in enumerate(image_file["images"]):
            rgb = images.resize_to_square(store.read_image(index), len(expected))
            assert_close(rgb[..., ::-1] - np.array([103.939, 116.779, 123.68]), expected)


@pytest.mark.parametrize("version", ["206", "208"])
def test_released_resnet_matches_golden(version):
    arrays = golden.load_golden(f"{GOLDEN_PREFIX}/resnet50_keras{version}.npz")
    seed = int(arrays["seed"])
    pixels = (np.random.RandomState(seed).uniform(-1, 1, (1, 224, 224, 3)) + BGR_MEAN)[..., ::-1]
    for depth, name in ((2, "activation_22"), (3, "activation_40")):
        network = ReleasedBackbone(f"resnet-2.0.{version[-1]}", 64, depth)
        network.build(None)

        def generate_weight(key, convs=network.convs):
            layer_name, weight_name = key.split("/")
            shape = convs[layer_name.replace("bn_", "").replace("bn", "res")].kernel.shape
            rng = np.random.RandomState((zlib.crc32(key.encode()) + seed) % 2**32)
            if weight_name == "kernel":
                return rng.uniform(-1, 1, shape) * np.sqrt(3 / np.prod(shape[:3]))
            noise = rng.uniform(-1, 1, shape[3])
            return 1 + 0.3 * noise if weight_name in ("gamma", "moving_variance") else 0.1 * noise

        network.assign_weights(generate_weight)
        assert_close(network(pixels)[0, :, :, ::32], arrays[name])


def test_released_vgg19_matches_keras_applications():
    reference = keras.applications.VGG19(False, None, input_shape=(32, 32, 3))
    network = ReleasedBackbone("vgg19", 64, "block5_conv4")
    network.build(None)
    network.assign_weights({weight.path: weight.numpy() for weight in reference.weights}.get)
    pixels = np.random.default_rng(0).uniform(0, 255, (1, 32, 32, 3)).astype(np.float32)
    expected = keras.Model(reference.input, reference.get_layer("block5_conv4").output)
    assert_close(network(pixels), expected(pixels[..., ::-1] - BGR_MEAN))


@pytest.mark.parametrize("model", ["ssas", "vrd"])
def test_released_checkpoint_on_released_dataset_matches_golden(model, tmp_path):
    path = golden.get_golden_path(f"{GOLDEN_PREFIX}/checkpoint_{model}/model.h5")
    arrays = golden.load_golden(f"{GOLDEN_PREFIX}/checkpoint_{model}/outputs.npz")
    dataset = tmp_path / "test"
    dataset.mkdir()
    for name in ("images.hdf5", "dataset.hdf5"):
        shutil.copyfile(golden.get_golden_path(f"{GOLDEN_PREFIX}/tiny/{name}"), dataset / name)
    with open_as_run(path, ReleasedFileOptions()) as directory:
        run = load_run(PAPER, directory)
    size = run.options.heatmap_size
    store = Store(datasets.convert_to_split(dataset, run.vocabulary, size))
    with h5py.File(dataset / "dataset.hdf5") as query_file:
        columns = [query_file[key][:] for key in QUERY_KEYS]
    assert_queries_equal(list(store), size, *columns)

    triplets, image_indices = columns[0][:, :3].astype(np.int32), columns[0][:, 3].astype(int)
    pixels = np.stack([store.read_image(index) for index in image_indices])
    assert_close(trace_model(run.backbone)({"image": pixels})["features"], arrays["features"])
    heatmaps = trace_model(run.model)({"image": pixels} | get_query_inputs(triplets[..., None]))
    report = evaluate(model_checkpoint=path, data_dir=dataset, heatmap_threshold=0.5, batch_size=4)
    released_metrics = dict(zip(arrays["eval_names"], arrays["eval_values"], strict=True))
    for role, masks in zip(ROLES, columns[1:], strict=True):
        assert_close(heatmaps[role][:, 0], arrays[f"out_{role}"])
        ious = metrics.compute_mask_iou(masks.reshape(len(masks), -1), arrays[f"out_{role}"] > 0.5)
        assert_close(report.metrics[f"{role}_iou_0.5"], ious.mean())
        # The released evaluator drops the last partial batch.
        assert_close(ious[: len(ious) // 4 * 4].mean(), released_metrics[f"{role}_iou_0.5"])
