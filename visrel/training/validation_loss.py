"""Computes the training loss on the validation split."""

from statistics import fmean
from typing import Any

import numpy as np
import tensorflow as tf

from data.sequence import Arrays, BatchSequence
from data.store import Store
from visrel.inference.tracing import trace_function
from visrel.layers.core import Tensor
from visrel.model_definition import ModelDefinition, Run
from visrel.training.building import build_task

type _Tensors = dict[str, Tensor]


class ValidationLoss:
    """Runs on one device, without dropout or flips, and on the same batches every time."""

    def __init__(self, definition: ModelDefinition[Any], run: Run[Any], store: Store) -> None:
        self._task = task = build_task(definition, run, store, is_validation=True)
        self._batches = BatchSequence(task.sample_batches, task.load_example, run.options.seed)
        if len(self._batches):
            _, targets, weights = self._batches[0]
            input_specs = {
                name: tf.TensorSpec(tensor.shape, tensor.dtype)
                for name, tensor in task.model.input.items()
            }
            self._compute_batch_loss = trace_function(
                self._sum_losses, input_specs, _get_row_specs(targets), _get_row_specs(weights)
            )

    def _sum_losses(self, inputs: _Tensors, targets: _Tensors, weights: _Tensors) -> Tensor:
        outputs = self._task.model(inputs, training=False)
        return tf.add_n(
            [
                tf.reduce_sum(
                    compute_losses(tf.cast(targets[name], tf.float32), outputs[name])
                    * tf.cast(weights[name], tf.float32)
                )
                for name, compute_losses in self._task.losses.items()
            ]
        )

    def compute_loss(self) -> float | None:
        """Returns the mean over batches, or None if the split has no training example."""
        losses = [
            self._compute_batch_loss(*self._batches[index]) for index in range(len(self._batches))
        ]
        return fmean(np.asarray(losses).tolist()) if losses else None


def _get_row_specs(arrays: Arrays) -> dict[str, tf.TensorSpec]:
    return {
        name: tf.TensorSpec((None, None, *array.shape[2:]), array.dtype)
        for name, array in arrays.items()
    }
