"""Times KERN at the paper's layer dimensions."""

import functools
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from data.boxes import list_ordered_pairs
from data.sequence import Arrays
from data.store import Store
from experiments.reference.kern import ReferenceKern, ReferenceObjectGraph, ReferenceRelationGraph
from experiments.speed.scenes import (
    CLASS_COUNT,
    PREDICATE_COUNT,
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
from kern.batches import sample_ground_truth_pairs
from kern.config import Options
from kern.inference import UNLABELED, GraphScorer
from kern.knowledge import compute_routing_tables, count_knowledge
from kern.layers import ObjectGraph, RelationGraph
from kern.model import build_model
from kern.train import train
from visrel.detector.preprocessing import resize_and_pad_image, trace_feature_map
from visrel.hub import load_pretrained
from visrel.layers.core import Tensor, compute_cross_entropy
from visrel.model_definition import Run
from visrel.training.optimizers import build_optimizer

_FLAGS = {"opt": "adam", "lr": 1e-5, "mirror": False}
_OPTIONS = Options.of(mode="sgcls", **_FLAGS)
_GRAPH_ARGUMENTS = 512, 512, 3, False


@functools.cache
def _count_priors() -> Arrays:
    """Counts 4,000 synthetic scenes, which is the size of VRD's training split."""
    rng = np.random.default_rng(0)
    return count_knowledge((generate_scene(rng, "") for _ in range(4000)), VOCABULARY, True)


def _build_reference(options: Options, priors: Arrays) -> ReferenceKern:
    cooccurrence, prior = compute_routing_tables(options, priors)
    return ReferenceKern(cooccurrence, prior.to_dense())


def _generate_sparse_prior(rng: np.random.Generator) -> np.ndarray:
    """Returns a prior with about five distinct values per class pair, like that of VRD."""
    counts = np.zeros((CLASS_COUNT + 1, CLASS_COUNT + 1, PREDICATE_COUNT + 1), np.float32)
    counts[..., :6] = rng.integers(1, 12, (*counts.shape[:2], 6))
    return counts / counts.sum(axis=2, keepdims=True)


def _time_training_steps(
    graph: keras.Layer,
    graph_inputs: list[np.ndarray],
    reference: keras.Layer,
    reference_inputs: list[np.ndarray],
) -> Timing:
    def build_step(
        layer: keras.Layer, arrays: list[np.ndarray], optimizer: keras.Optimizer
    ) -> Callable[[], object]:
        inputs = list(map(tf.constant, arrays))
        layer(*inputs)
        train_step = build_training_step(
            lambda *batch: tf.reduce_mean(compute_cross_entropy(1, layer(*batch))),
            [layer],
            optimizer,
        )
        return lambda: train_step(*inputs)

    return time_interleaved_calls(
        build_step(graph, graph_inputs, build_optimizer(_OPTIONS, 1)),
        build_step(reference, reference_inputs, keras.optimizers.Adam()),
    )


def time_relation_graph(is_prior_dense: bool, _: Path) -> Timing:
    """Times a training step on 128 pairs."""
    rng = np.random.default_rng(0)
    prior = _generate_sparse_prior(rng)
    if is_prior_dense:
        prior = rng.dirichlet(np.ones(PREDICATE_COUNT + 1), prior.shape[:2]).astype(np.float32)
    features, union_features = (rng.random((count, 4096), np.float32) for count in (20, 128))
    labels, pairs = rng.integers(1, CLASS_COUNT, 20, np.int32), list_ordered_pairs(20)[:128]
    return _time_training_steps(
        RelationGraph(*_GRAPH_ARGUMENTS),
        [features[None], union_features[None], pairs[None], prior[*labels[pairs].T][None]],
        ReferenceRelationGraph(512, PREDICATE_COUNT + 1),
        [features, union_features, pairs, prior[*labels[pairs].T]],
    )


def time_object_graph(_: Path) -> Timing:
    """Times a training step on 20 boxes."""
    features = np.random.default_rng(0).random((20, 4096), np.float32)
    cooccurrence = _count_priors()["cooccurrence"]
    return _time_training_steps(
        ObjectGraph(*_GRAPH_ARGUMENTS),
        [features[None], np.ones((1, 20), bool), cooccurrence],
        ReferenceObjectGraph(512, len(cooccurrence)),
        [features, cooccurrence],
    )


def _build_reference_batches(store: Store) -> list[list[Tensor]]:
    """Returns in-memory batches of two resized images. The first tensor is the targets."""
    rng, batches = np.random.default_rng(0), []
    for start in range(0, len(store), 2):
        first, second = scenes = store[start], store[start + 1]
        scene_relations = [sample_ground_truth_pairs(scene, 256, rng) for scene in scenes]
        scene_relations[1][:, ::2] += len(first.boxes)
        relations = np.concatenate(scene_relations)
        batch = [
            relations[:, 1],
            [
                resize_and_pad_image(_OPTIONS, np.asarray(store.read_image(start + offset)))
                for offset in (0, 1)
            ],
            np.concatenate([scene.boxes * np.float32(592 / max(scene.size)) for scene in scenes]),
            np.repeat(np.arange(2, dtype=np.int32), [len(first.boxes), len(second.boxes)]),
            relations[:, ::2],
            np.concatenate([first.labels, second.labels]) + 1,
        ]
        batches.append(list(map(tf.convert_to_tensor, batch)))
    return batches


def time_later_epoch(directory: Path) -> Timing:
    """Times the second PredCls epoch of `train`. The reference time excludes validation."""
    train_store = generate_split(directory / "train", 16)
    generate_split(directory / "val", 1)
    knowledge_store = generate_split(directory / "knowledge", 4000, pixels=False)
    history = train(
        mode="predcls",
        **_FLAGS,
        epochs=2,
        data_dir=directory,
        knowledge_dir=knowledge_store.directory,
        save_dir=directory / "run",
    )
    reference = _build_reference(_OPTIONS, _count_priors())
    batches = _build_reference_batches(train_store)
    reference(*batches[0][1:])
    train_step = build_training_step(
        lambda targets, *inputs: tf.reduce_mean(
            compute_cross_entropy(targets, reference(*inputs, training=True))
        ),
        [reference],
        keras.optimizers.Adam(2e-5, epsilon=1e-3, global_clipnorm=5),
        batches,
    )
    train_step(*batches[0])
    reference_seconds = time_call(lambda: [train_step(*batch) for batch in batches])
    return Timing(get_median_epoch_seconds(history), reference_seconds)


def time_sgcls_inference(precision: str, _: Path) -> Timing:
    """Times SGCls on 20 boxes, from pixels."""
    rng = np.random.default_rng(1)
    scene = generate_scene(rng, "", 20)
    pixels = rng.integers(0, 256, (scene.height, scene.width, 3), np.uint8)
    priors = {
        "cooccurrence": _count_priors()["cooccurrence"],
        "relation_counts": _generate_sparse_prior(rng),
    }
    options = Options.of(mode="sgcls", precision=precision)
    run = Run(options, VOCABULARY, priors, build_model(options, priors))
    load_pretrained(run.model)
    compute_features, scorer = trace_feature_map(run), GraphScorer(run)
    labels = np.full(20, UNLABELED, np.int32)

    reference = _build_reference(options, priors)
    images = resize_and_pad_image(options, pixels)[None]
    boxes = scene.boxes * np.float32(592 / max(scene.size))
    image_indices = np.zeros(20, np.int32)
    inputs = list(map(tf.constant, (images, boxes, image_indices, list_ordered_pairs(20))))
    traced_reference = tf.function(reference, autograph=False)
    return time_interleaved_calls(
        lambda: scorer.predict_from_boxes(
            compute_features(pixels), scene.size, scene.boxes, labels
        ),
        lambda: traced_reference(*inputs),
    )


TIMINGS = {
    "kern-relation-graph": functools.partial(time_relation_graph, False),
    "kern-relation-graph-dense": functools.partial(time_relation_graph, True),
    "kern-object-graph": time_object_graph,
    "kern-later-epoch": time_later_epoch,
    "kern-20-boxes": functools.partial(time_sgcls_inference, "float32"),
    "kern-20-boxes-bfloat16": functools.partial(time_sgcls_inference, "bfloat16"),
}
