"""Writes a run's TensorBoard logs."""

import functools
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from PIL import Image
from tensorboard.plugins.hparams import summary_v2  # type: ignore[import-untyped]

from visrel.layers.graph import list_graph_nodes

IMAGE_COUNT_KEY = "image_count"
"""The entry of a step's logs that counts its images. All others are losses."""


class SummaryWriters:
    """The writers of `directory` and of its subdirectories `train` and `val`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._writers: dict[str, tf.summary.SummaryWriter] = {}

    def _get_or_create_writer(self, name: str) -> tf.summary.SummaryWriter:
        if name not in self._writers:
            self._writers[name] = tf.summary.create_file_writer(
                str(self._directory / name), filename_suffix=".visrel"
            )
        return self._writers[name]

    def write_scalars(self, name: str, step: int, values: Mapping[str, float]) -> None:
        writer = self._get_or_create_writer(name)
        with writer.as_default(step):
            for tag, value in values.items():
                tf.summary.scalar(tag, value)
        writer.flush()

    def write_images(self, step: int, images: Iterable[Image.Image]) -> None:
        writer = self._get_or_create_writer("val")
        with writer.as_default(step):
            for index, image in enumerate(images):
                tf.summary.image(f"samples/{index}", np.asarray(image)[None])
        writer.flush()

    def write_graph(self, model: keras.Model) -> None:
        """Writes one node per layer. The graph of TensorFlow operations has thousands."""
        nodes = list_graph_nodes(model)
        graph = tf.compat.v1.GraphDef()
        for path, operation, input_indices in nodes:
            input_paths = [nodes[index].path for index in input_indices]
            graph.node.add(name=path, op=type(operation).__name__, input=input_paths)
        with self._get_or_create_writer("train").as_default():
            tf.summary.graph(graph)

    def write_hyperparameters(self, flags: Mapping[str, object]) -> None:
        """The HParams table takes a row's metrics from the directories below that of its flags."""
        with self._get_or_create_writer("").as_default():
            summary_v2.hparams(
                {
                    name: value if isinstance(value, str | int | float) else str(value)
                    for name, value in flags.items()
                },
                trial_id="",  # The row is then named after the directory, and not by a hash.
            )

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()


class StepSummaryCallback(keras.callbacks.Callback):
    """Logs the mean losses, the learning rate and the speed of every `interval` steps.

    The last step of an epoch also ends an interval, so that the speed excludes validation.
    """

    def __init__(self, writers: SummaryWriters, interval: int) -> None:
        super().__init__()
        self._write_scalars = functools.partial(writers.write_scalars, "train")
        self._interval = interval

    def _start_interval(self) -> None:
        self._values: dict[str, list[float]] = defaultdict(list)
        self._start_time = time.perf_counter()

    def on_epoch_begin(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self._first_step = epoch * self.params["steps"]
        self._start_interval()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        for name, value in logs.items():
            self._values[name].append(value)
        step_count = batch + 1
        if step_count % self._interval and step_count < self.params["steps"]:
            return
        seconds = time.perf_counter() - self._start_time
        scalars = {
            "images_per_second": sum(self._values.pop(IMAGE_COUNT_KEY)) / seconds,
            "lr": float(keras.ops.convert_to_numpy(self.model.optimizer.learning_rate)),
        } | {name: fmean(values) for name, values in self._values.items()}
        self._write_scalars(
            self._first_step + step_count,
            {f"step/{name}": value for name, value in scalars.items()},
        )
        self._start_interval()
