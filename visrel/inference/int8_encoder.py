"""Loads the int8 form of OWL-ViT's image encoder. This module does not import TensorFlow."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

MODEL_NAME = "owlvit-base-patch32-int8-1"
"""Increment the version with any change to the encoder's weights, graph or quantization."""


def _load_cached_session() -> InferenceSession | None:
    from visrel.inference.onnx import sessions  # Slow to import.

    model = sessions.read_cached_model(MODEL_NAME)
    return sessions.create_session(model) if model else None


@functools.cache
def start_loading() -> Future[InferenceSession | None]:
    """Loads the cached model on another thread, so that a command can import TensorFlow too."""
    executor = ThreadPoolExecutor(1)
    future = executor.submit(_load_cached_session)
    executor.shutdown(wait=False)
    return future


def load_session(convert_model: Callable[[], bytes]) -> InferenceSession:
    """Calls `convert_model` only if the cache has no intact model."""
    from visrel.inference.onnx import sessions

    return start_loading().result() or sessions.create_session(
        sessions.get_or_convert_model(MODEL_NAME, convert_model)
    )
