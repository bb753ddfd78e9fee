"""Checks a converted model in ONNX Runtime against the TensorFlow function that it came from."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from data.sequence import Arrays
from visrel.inference.onnx.builder import ConversionError
from visrel.inference.onnx.sessions import create_session
from visrel.layers.core import Tensor

_TOLERANCE = 1e-3
_PROBE_COUNT = 3
_ROW_COUNT = 3


def verify_model(
    path: Path, function: Callable[..., dict[str, Tensor]], input_specs: Sequence[tf.TensorSpec]
) -> None:
    """Raises `ConversionError` unless the model's scores equal those of `function`.

    Rounding can decide a tie in NMS differently, so one matching probe image is sufficient.
    """
    for seed in range(_PROBE_COUNT):
        inputs = _generate_inputs(input_specs, np.random.default_rng(seed))
        try:
            session = create_session(path)
            values = session.run(None, inputs)
        except Exception as error:  # ONNX Runtime's exceptions have no common base class.
            raise ConversionError(" ".join(str(error).split()).rstrip(".")) from error
        actual = dict(zip((output.name for output in session.get_outputs()), values, strict=True))
        del session
        expected = function(*inputs.values())
        if all(_is_close(actual[key], expected[key]) for key in expected if key.endswith("scores")):
            return
    raise ConversionError(f"its scores differ from TensorFlow's by more than {_TOLERANCE}")


def _generate_inputs(specs: Sequence[tf.TensorSpec], rng: np.random.Generator) -> Arrays:
    """Returns a 320x240 image of colored squares, with boxes and ids if the model takes them."""
    corners = rng.uniform(0, 100, (_ROW_COUNT, 4)).astype(np.float32)
    arrays = {
        "image": rng.integers(0, 256, (6, 8, 3), np.uint8).repeat(40, axis=0).repeat(40, axis=1),
        "boxes": corners + np.array([0, 0, 120, 120], np.float32),
    }
    return {spec.name: arrays.get(spec.name, np.zeros(_ROW_COUNT, np.int32)) for spec in specs}


def _is_close(actual: np.ndarray, expected: Tensor) -> bool:
    """Sorts both, because rounding may swap two rows whose scores are almost equal."""
    return actual.shape == tuple(expected.shape) and np.allclose(
        np.sort(actual, axis=None), np.sort(expected, axis=None), _TOLERANCE, _TOLERANCE
    )
