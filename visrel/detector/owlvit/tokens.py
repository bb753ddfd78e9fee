"""Encodes images as OWL-ViT tokens: the outputs of `ImageEncoder`, without a batch axis."""

import functools
import os
import threading
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from PIL import Image

from data.common.parallel import map_with_prefetch
from data.sequence import Arrays
from data.store import Store
from visrel.cache import FeatureCache
from visrel.detector.owlvit.network import BASE, SOURCE, ImageEncoder
from visrel.inference import int8_encoder
from visrel.inference.tracing import trace_function
from visrel.layers.core import Tensor
from visrel.layers.precision import get_compute_dtype
from visrel.layers.resizing import resize_bicubic_like_pillow
from visrel.options import InferencePrecision

TOKEN_COUNT = BASE.grid_size**2
TOKEN_SPECS = {
    "boxes": tf.TensorSpec((TOKEN_COUNT, 4)),
    # float16 halves the cache. Fresh tokens are rounded too, so that caching changes no result.
    "features": tf.TensorSpec((TOKEN_COUNT, BASE.image_width), tf.float16),
    "embeddings": tf.TensorSpec((TOKEN_COUNT, BASE.text_width), tf.float16),
    "biases": tf.TensorSpec((TOKEN_COUNT,)),
}
_PIXELS = tf.TensorSpec((BASE.input_size, BASE.input_size, 3), tf.uint8, "pixels")


def get_encoder_key(precision: InferencePrecision) -> tuple[object, ...]:
    """Returns everything besides the image that determines its tokens."""
    return tuple(SOURCE), int8_encoder.MODEL_NAME if precision == "int8" else precision


def _load_network(precision: str) -> ImageEncoder:
    return ImageEncoder.from_hub((1, *_PIXELS.shape), dtype=get_compute_dtype(precision))


def _compute_tokens(network: ImageEncoder, pixels: Tensor) -> dict[str, Tensor]:
    outputs = network(pixels[None])
    return {name: tf.cast(outputs[name][0], spec.dtype) for name, spec in TOKEN_SPECS.items()}


def _convert_to_int8() -> bytes:
    from visrel.inference.onnx.conversion import convert_function
    from visrel.inference.onnx.quantization import quantize_products

    compute_tokens = functools.partial(_compute_tokens, _load_network("float32"))
    model = convert_function(compute_tokens, [_PIXELS])
    quantize_products(model)
    return model.SerializeToString()


def _load_int8_encoder() -> Callable[[np.ndarray], Arrays]:
    session = int8_encoder.load_session(_convert_to_int8)
    names = list(TOKEN_SPECS)
    return lambda pixels: dict(zip(names, session.run(names, {_PIXELS.name: pixels}), strict=True))


class TokenEncoder:
    """The frozen image encoder. Its weights are downloaded and loaded on first use."""

    def __init__(self, precision: InferencePrecision) -> None:
        self._precision = precision
        # One call already uses every core, and concurrent calls would multiply peak memory.
        self._lock = threading.RLock()

    @functools.cached_property
    def _network(self) -> ImageEncoder:
        return _load_network(self._precision)

    @functools.cached_property
    def _encode_resized(self) -> Callable[[np.ndarray], Arrays]:
        if self._precision == "int8":
            return _load_int8_encoder()
        return trace_function(
            functools.partial(_compute_tokens, self._network),
            _PIXELS,
            # Without oneDNN, XLA's kernels are a third faster than TensorFlow's own.
            jit_compile=os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "0",
        )

    def load_weights(self) -> None:
        with self._lock:
            self._encode_resized  # noqa: B018  The property loads them.

    def encode_image(self, image: Image.Image) -> Arrays:
        pixels = np.asarray(image.resize((BASE.input_size,) * 2, Image.Resampling.BICUBIC))
        with self._lock:
            return self._encode_resized(pixels)

    def encode_pixels(self, pixels: Tensor) -> dict[str, Tensor]:
        """Like `encode_image`, in a graph, which excludes int8. Call `load_weights` first."""
        return _compute_tokens(self._network, resize_bicubic_like_pillow(pixels, BASE.input_size))

    def create_split_loader(
        self, store: Store, cache: FeatureCache | None
    ) -> Callable[[int], Arrays]:
        """Returns a function from a scene's index to its tokens."""
        store.require_images()

        def compute_tokens(index: int) -> Arrays:
            return self.encode_image(store.read_image(index))

        if not cache:
            return compute_tokens
        features = cache.get_or_compute_features(
            store,
            get_encoder_key(self._precision),
            lambda: map_with_prefetch(compute_tokens, range(len(store))),
            depends_on_labels=False,
        )
        return features.read_arrays


_get_encoder = functools.cache(TokenEncoder)


def get_token_encoder(precision: InferencePrecision) -> TokenEncoder:
    """Returns the process's one encoder, so that several predictors share its weights."""
    return _get_encoder(precision)
