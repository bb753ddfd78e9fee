"""Runs per-image functions as TensorFlow graphs, which are traced once for all input sizes."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from data.sequence import Arrays
from visrel.layers.core import Tensor

PIXELS = tf.TensorSpec((None, None, 3), tf.uint8)
SIZE = tf.TensorSpec((2,))
BOXES = tf.TensorSpec((None, 4))
LABELS = tf.TensorSpec((None,), tf.int32)
SCORES = tf.TensorSpec((None,))
PAIRS = tf.TensorSpec((None, 2), tf.int32)

NO_PIXELS = np.zeros((1, 1, 3), np.uint8)
"""The placeholder image for a model that does not use pixels."""


def trace_function(
    function: Callable[..., Any],
    *signature: tf.TensorSpec | dict[str, tf.TensorSpec],
    jit_compile: bool = False,
) -> Callable[..., Any]:
    """Returns a graph version of `function` that accepts and returns NumPy arrays."""
    graph = tf.function(
        lambda *inputs: function(*inputs), signature, autograph=False, jit_compile=jit_compile
    )
    lock = threading.Lock()
    get_concrete_function = functools.cache(graph.get_concrete_function)

    def call_graph(*inputs: Any) -> Any:
        # Calling `graph` itself with an argument that does not match the signature would raise
        # without releasing TensorFlow's lock, and block all other threads.
        with lock:
            concrete_function = get_concrete_function()
        return tf.nest.map_structure(lambda output: output.numpy(), concrete_function(*inputs))

    return call_graph


def get_image_size(pixels: Tensor) -> Tensor:
    """Returns the float32 width and height of a `(height, width, channels)` tensor."""
    return tf.cast(tf.gather(tf.shape(pixels), [1, 0]), tf.float32)


def call_unbatched(model: keras.Model, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Runs `model` on one image's tensors, which have no batch axis. Unused inputs are ignored."""
    outputs = model({name: inputs[name][None] for name in model.input}, training=False)
    return {name: output[0] for name, output in outputs.items()}


def trace_model(model: keras.Model) -> Callable[[Arrays], Arrays]:
    """Like `trace_function`, for a batch. Entries that `model` does not accept are ignored."""
    specs = {
        name: tf.TensorSpec(tensor.shape, tensor.dtype) for name, tensor in model.input.items()
    }
    call_model = trace_function(lambda batch: model(batch, training=False), specs)
    return lambda batch: call_model({name: batch[name] for name in specs})
