"""Times Deep Structural Ranking at the sizes of the `vrd` recipe."""

import functools
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from data.boxes import list_ordered_pairs
from data.scene import Scene
from dsr.batches import compute_pair_targets, get_annotated_pairs
from dsr.config import Options
from dsr.inference import PairScorer, resize_input_image
from dsr.model import build_model
from dsr.train import train
from experiments.reference.dsr import ReferenceDsr, compute_reference_ranking_loss
from experiments.speed.scenes import (
    VOCABULARY,
    generate_scene,
    generate_split,
)
from experiments.speed.timing import (
    Timing,
    build_training_step,
    get_median_epoch_seconds,
    time_call,
    time_interleaved_calls,
)
from visrel.hub import load_pretrained
from visrel.knowledge.priors import count_triplets
from visrel.layers.core import Tensor
from visrel.model_definition import Run

_FLAGS = {"recipe": "vrd", "class_vectors": "random"}
_OPTIONS = Options.of(**_FLAGS)


def _build_inputs(pixels: np.ndarray, scene: Scene, pairs: np.ndarray) -> list[np.ndarray]:
    vectors = np.ones((len(scene.boxes), _OPTIONS.vector_dim), np.float32)
    return [pixels, np.array([scene.width, scene.height], np.float32), scene.boxes, vectors, pairs]


def _build_reference_inputs(pixels: np.ndarray, scene: Scene, pairs: np.ndarray) -> list[Tensor]:
    return list(map(tf.constant, _build_inputs(resize_input_image(pixels, _OPTIONS), scene, pairs)))


def time_later_epoch(directory: Path) -> Timing:
    """Times the epochs of `train` after the first. The reference time excludes validation."""
    train_store = generate_split(directory / "train", 24)
    generate_split(directory / "val", 2)
    history = train(**_FLAGS, epochs=6, data_dir=directory, save_dir=directory / "run")

    reference, batches = ReferenceDsr(_OPTIONS), []
    for index, scene in enumerate(train_store):
        pairs = get_annotated_pairs(scene)[0]
        targets = compute_pair_targets(scene, pairs, count_triplets([], train_store.vocabulary))
        inputs = _build_reference_inputs(np.asarray(train_store.read_image(index)), scene, pairs)
        batches.append([*tf.unstack(targets, axis=1), *inputs])
    reference(*batches[0][2:])
    train_step = build_training_step(
        lambda *batch: compute_reference_ranking_loss(
            batch[0], batch[1], reference(*batch[2:], training=True)
        ),
        [reference],
        keras.optimizers.Adam(_OPTIONS.learning_rate),
        batches,
    )
    train_step(*batches[0])
    reference_seconds = time_call(lambda: [train_step(*batch) for batch in batches])
    return Timing(get_median_epoch_seconds(history), reference_seconds)


def time_pair_scoring(precision: str, _: Path) -> Timing:
    """Times the scoring of all pairs of 20 boxes, from pixels."""
    scene = generate_scene(np.random.default_rng(1), "", 20)
    pixels = np.random.default_rng(0).integers(0, 256, (scene.height, scene.width, 3), np.uint8)
    options = Options.of(**_FLAGS, precision=precision)
    model = build_model(options)
    load_pretrained(model)
    scorer = PairScorer(Run(options, VOCABULARY, {}, model))
    example = pixels, scene, list_ordered_pairs(20)
    reference, reference_inputs = ReferenceDsr(_OPTIONS), _build_reference_inputs(*example)
    reference(*reference_inputs)
    traced_reference = tf.function(reference, autograph=False)
    return time_interleaved_calls(
        lambda: scorer.compute_raw_scores(*_build_inputs(*example)),
        lambda: traced_reference(*reference_inputs),
    )


TIMINGS = {
    "dsr-later-epoch": time_later_epoch,
    "dsr-20-boxes": functools.partial(time_pair_scoring, "float32"),
    "dsr-20-boxes-bfloat16": functools.partial(time_pair_scoring, "bfloat16"),
}
