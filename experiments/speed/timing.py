"""Timers, and a plain training step for the reference implementations."""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import keras
import tensorflow as tf

from data.sequence import BatchSequence
from visrel.layers.core import Tensor
from visrel.model_definition import TrainingTask
from visrel.options import TrainOptions
from visrel.results import JsonObject
from visrel.training.loop import compile_task
from visrel.training.optimizers import build_optimizer

# The first call traces. On a GPU, the next ones may still load kernels and grow the memory pool.
_WARM_UP_COUNT = 3


class Timing(NamedTuple):
    """Peak memory is measured only if the operation and its baseline run as subprocesses."""

    seconds: float
    baseline_seconds: float
    megabytes: float | None = None
    baseline_megabytes: float | None = None


def get_median_epoch_seconds(history: list[JsonObject]) -> float:
    """Returns the median duration of the epochs after the first, including validation."""
    return statistics.median(epoch["seconds"] for epoch in history[1:])


def time_subprocess(*arguments: object) -> tuple[float, float]:
    """Runs Python with `arguments`. Returns the elapsed seconds and peak memory in megabytes."""
    start_time = time.perf_counter()
    with tempfile.TemporaryFile() as output:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=output, stderr=output)
        peak_kilobytes = 0.0
        # The child's `ru_maxrss` would include the memory of this process.
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            readings = map(float, re.findall(r"VmHWM:\s*(\d+)", status))
            peak_kilobytes = max([peak_kilobytes, *readings])
            time.sleep(0.02)
        output.seek(0)
        if process.returncode:
            raise RuntimeError(output.read().decode())
    return time.perf_counter() - start_time, peak_kilobytes / 1024


def time_call(function: Callable[[], object]) -> float:
    """Returns the elapsed seconds, including the operations that `function` queues on a GPU."""
    tf.test.experimental.sync_devices()
    start_time = time.perf_counter()
    function()
    tf.test.experimental.sync_devices()
    return time.perf_counter() - start_time


def time_interleaved_calls(
    function: Callable[[], object], baseline: Callable[[], object], repeat_count: int = 5
) -> Timing:
    """Returns the median durations, after `_WARM_UP_COUNT` untimed calls of each function.

    Interleaving exposes `function` and `baseline` to the same background load.
    """
    for _ in range(_WARM_UP_COUNT):
        function(), baseline()
    samples = [(time_call(function), time_call(baseline)) for _ in range(repeat_count)]
    return Timing(*map(statistics.median, zip(*samples, strict=True)))


def build_training_step(
    compute_loss: Callable[..., Tensor],
    layers: Sequence[keras.Layer],
    optimizer: keras.Optimizer,
    like: Sequence[Sequence[Tensor]] = (),
) -> Callable[..., Tensor]:
    """Returns a `tf.function` that applies one gradient update for `compute_loss(*batch)`.

    Args:
        layers: the layers to train, which must already be built.
        like: example batches. The input signature covers all of them, so one trace suffices.
    """
    weights = [weight for layer in layers for weight in layer.trainable_weights]
    optimizer.build(weights)

    def run_step(*batch: Tensor) -> Tensor:
        with tf.GradientTape() as tape:
            loss = compute_loss(*batch)
        optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    specs = [list(map(tf.TensorSpec.from_tensor, column)) for column in zip(*like, strict=True)]
    signature = [first.most_specific_common_supertype(rest) for first, *rest in specs]
    return tf.function(run_step, signature or None, autograph=False)


def build_fit_step(task: TrainingTask, options: TrainOptions) -> Callable[[], object]:
    """Returns a function that runs the training step of `fit` on the first batch of `task`."""
    first_batch = BatchSequence(task.sample_batches, task.load_example)[0]
    batches = iter(tf.data.Dataset.from_tensors(first_batch).repeat())
    compile_task(task, build_optimizer(options, 1))
    return lambda: task.model.train_function(batches)
