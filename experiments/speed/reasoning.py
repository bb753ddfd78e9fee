"""Benchmarks the released form of Iterative Visual Reasoning, at the paper's sizes."""

import functools
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from experiments.reference.reasoning import (
    ReferenceLocalModule,
    build_reference_base,
    crop_reference_regions,
)
from experiments.speed.scenes import VOCABULARY, generate_split
from experiments.speed.timing import (
    Timing,
    build_fit_step,
    build_training_step,
    time_interleaved_calls,
)
from reasoning.batches import build_training_task
from reasoning.config import Options
from reasoning.inference import compute_model_inputs
from reasoning.model import build_model
from visrel.hub import load_pretrained
from visrel.layers.core import Tensor
from visrel.model_definition import Run


def time_training_step(box_count: int, precision: str, work_directory: Path) -> Timing:
    """Times one training step on one image, with a trainable backbone."""
    store = generate_split(work_directory / "train", 1, boxes=box_count)
    options = Options.of(form="local", precision=precision, mirror=False)
    run = Run(options, VOCABULARY, {}, build_model(options))
    load_pretrained(run.model)
    inputs = compute_model_inputs(options, np.asarray(store.read_image(0)), store[0].boxes)
    batch = inputs["image"][None] / 255, inputs["boxes"], tf.constant(store[0].labels + 1)
    return time_interleaved_calls(
        build_fit_step(build_training_task(run, store), options),
        _build_reference_step(options, *batch),
    )


def _build_reference_step(
    options: Options, image: Tensor, boxes: Tensor, labels: Tensor
) -> Callable[[], object]:
    backbone, classifier = build_reference_base(options.num_objects + 1)
    local_module = ReferenceLocalModule(options)
    models = [backbone, classifier, local_module]

    def compute_loss(image: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
        feature_maps = backbone(image)
        base_logits = classifier(crop_reference_regions(feature_maps, boxes))
        data_loss = local_module(feature_maps[0], boxes, base_logits, labels)
        kernels = [
            weight for model in models for weight in model.trainable_weights if weight.ndim > 1
        ]
        return data_loss + options.weight_decay * sum(tf.nn.l2_loss(kernel) for kernel in kernels)

    compute_loss(image, boxes[:1], labels[:1])  # Creates the weights.
    run_step = build_training_step(compute_loss, models, keras.optimizers.SGD(1e-6, 0.9))
    return lambda: run_step(image, boxes, labels)


TIMINGS = {
    f"reasoning-step{size_suffix}{precision_suffix}": functools.partial(
        time_training_step, box_count, precision
    )
    for size_suffix, box_count in (("", 30), ("-150", 150))
    for precision_suffix, precision in (("", "float32"), ("-bfloat16", "bfloat16"))
}
