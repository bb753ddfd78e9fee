"""Benchmarks of Referring Relationships at the sizes of the `vrd` recipe."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from data import images
from data.store import Store
from experiments.reference.ssas import ReferenceHead, build_reference_backbone
from experiments.speed.scenes import VOCABULARY, generate_jpeg, generate_scene, generate_split
from experiments.speed.timing import (
    Timing,
    build_training_step,
    get_median_epoch_seconds,
    time_call,
    time_interleaved_calls,
)
from referring_relationships.batches import get_query_inputs
from referring_relationships.config import Options
from referring_relationships.features import resize_input_image
from referring_relationships.locator import Locator
from referring_relationships.model import ROLES, build_head, build_model, compute_heatmap_loss
from referring_relationships.queries import get_scene_queries
from referring_relationships.train import train
from visrel.frozen_features import read_pixels
from visrel.layers.core import Tensor
from visrel.model_definition import Run
from visrel.training.optimizers import build_optimizer

_OPTIONS = Options.of(recipe="vrd")
_TRAINING_IMAGE_COUNT, _VALIDATION_IMAGE_COUNT = 36, 4


def _compute_loss(masks: Tensor, role_heatmaps: list[Tensor]) -> Tensor:
    return sum(
        keras.ops.mean(compute_heatmap_loss(masks[:, index], heatmaps, _OPTIONS.w1))
        for index, heatmaps in enumerate(role_heatmaps)
    )


def time_head_step(_: Path) -> Timing:
    """Times one training step on 16 queries, each with its own features."""
    rng = np.random.default_rng(0)
    features = rng.uniform(0, 0.3, (16, 14, 14, 1024)).astype(np.float32)
    triplets = rng.integers(0, 70, (16, 3), np.int32)
    masks = rng.integers(0, 2, (16, 2, 196)).astype(np.float32)
    batch = [keras.ops.convert_to_tensor(array) for array in (features, triplets, masks)]

    head = build_head(_OPTIONS, features.shape[1:])

    def compute_head_loss(features: Tensor, triplets: Tensor, masks: Tensor) -> Tensor:
        queries = {field: ids[:, None] for field, ids in get_query_inputs(triplets).items()}
        heatmaps = head({"features": features} | queries)
        return _compute_loss(masks, [heatmaps[role][:, 0] for role in ROLES])

    reference_head = ReferenceHead(_OPTIONS)
    reference_head(features[:1], triplets[:1])
    step = build_training_step(compute_head_loss, [head], build_optimizer(_OPTIONS, 1))
    reference_step = build_training_step(
        lambda features, triplets, masks: _compute_loss(masks, reference_head(features, triplets)),
        [reference_head],
        keras.optimizers.RMSprop(_OPTIONS.lr),
    )
    return time_interleaved_calls(lambda: step(*batch), lambda: reference_step(*batch), 9)


def time_finetuned_epoch(directory: Path) -> Timing:
    return _time_later_epoch(directory, finetune=True)


def time_frozen_epoch(directory: Path) -> Timing:
    return _time_later_epoch(directory, finetune=False)


def _time_later_epoch(directory: Path, finetune: bool) -> Timing:
    """Times the training and validation of an epoch of `train` after the first."""
    training_store = generate_split(directory / "train", _TRAINING_IMAGE_COUNT)
    validation_store = generate_split(directory / "val", _VALIDATION_IMAGE_COUNT)
    run_path = directory / "run"
    history = train(
        recipe="vrd", finetune_cnn=finetune, epochs=4, data_dir=directory, save_dir=run_path
    )

    backbone, head = build_reference_backbone(finetune), ReferenceHead(_OPTIONS)

    def compute_reference_loss(pixels: Tensor, triplets: Tensor, masks: Tensor) -> Tensor:
        return _compute_loss(masks, head(backbone(pixels), triplets))

    training_batches = _load_reference_batches(training_store)
    validation_batches = _load_reference_batches(validation_store)
    compute_reference_loss(*(array[:1] for array in training_batches[0]))
    training_step = build_training_step(
        compute_reference_loss, [backbone, head], keras.optimizers.RMSprop(_OPTIONS.lr)
    )
    validation_step = tf.function(compute_reference_loss, autograph=False)
    training_step(*training_batches[0])
    validation_step(*validation_batches[0])

    def run_reference_epoch() -> None:
        for batch in training_batches:
            training_step(*batch)
        for batch in validation_batches:
            validation_step(*batch)

    return Timing(get_median_epoch_seconds(history), time_call(run_reference_epoch))


def _load_reference_batches(store: Store) -> list[list[np.ndarray]]:
    """Loads resized batches into memory. Like the released code, drops the last partial batch."""
    rows = []
    for index, scene in enumerate(store):
        pixels = (
            resize_input_image(read_pixels(store, index), _OPTIONS).astype(np.float32) / 128 - 1
        )
        rows += [(pixels, *query) for query in zip(*get_scene_queries(scene, 14), strict=True)]
    batch_size = _OPTIONS.batch_size
    return [
        [np.stack(column) for column in zip(*rows[start : start + batch_size], strict=True)]
        for start in range(0, len(rows) - batch_size + 1, batch_size)
    ]


def time_twenty_queries(_: Path) -> Timing:
    """Times a loaded model on one image, from JPEG bytes to boxes. The baseline has one query."""
    rng = np.random.default_rng(0)
    jpeg_bytes = generate_jpeg(rng, generate_scene(rng, ""))
    locator = Locator(Run(_OPTIONS, VOCABULARY, {}, build_model(_OPTIONS)))
    queries = [f"class {index},predicate {index},class 0" for index in range(20)]

    def run_queries(query_count: int) -> None:
        locator(images.decode_image(jpeg_bytes, ""), queries[:query_count])

    return time_interleaved_calls(lambda: run_queries(20), lambda: run_queries(1), 21)


TIMINGS = {
    "ssas-head": time_head_step,
    "ssas-finetuned-epoch": time_finetuned_epoch,
    "ssas-frozen-epoch": time_frozen_epoch,
    "ssas-20-queries": time_twenty_queries,
}
