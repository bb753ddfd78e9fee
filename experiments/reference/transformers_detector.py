"""OWL-ViT in `transformers`, which detects only boxes. Each detector takes an encoded image."""

import functools
import importlib
import io
import timeit
from collections.abc import Callable
from typing import Any

from PIL import Image

from data.errors import InputError
from visrel.detector.owlvit.network import SOURCE
from visrel.startup import get_cpu_features


def _load_transformers() -> tuple[Any, Any, Any]:
    """Returns the module `torch`, the processor and the model."""
    try:
        torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    except ImportError as error:
        raise InputError(
            "This baseline needs the `benchmark` extra: torch and transformers."
        ) from error
    processor, model = (
        loader.from_pretrained(SOURCE.repository, revision=SOURCE.revision)
        for loader in (transformers.OwlViTProcessor, transformers.OwlViTForObjectDetection)
    )
    return torch, processor, model


def _decode_image(encoded: bytes) -> Image.Image:
    return Image.open(io.BytesIO(encoded)).convert("RGB")


def load_default_detector(class_names: list[str]) -> Callable[[bytes], object]:
    """The processor and the model as `transformers` documents them, in float32."""
    torch, processor, model = _load_transformers()

    def detect(encoded: bytes) -> object:
        inputs = processor(text=[class_names], images=_decode_image(encoded), return_tensors="pt")
        with torch.inference_mode():
            return model(**inputs)

    return detect


def load_tuned_detector(class_names: list[str], sample: bytes) -> Callable[[bytes], object]:
    """Embeds the names once, and returns the form that is fastest on the image `sample`.

    The forms are eager and compiled, in float32 and, on a CPU with AVX-512, in bfloat16.
    """
    torch, processor, model = _load_transformers()
    with torch.inference_mode():
        inputs = processor(text=[class_names], images=_decode_image(sample), return_tensors="pt")
        text_embeddings = model(**inputs).text_embeds

    def predict_boxes(pixels: Any) -> object:
        feature_map = model.image_embedder(pixels)[0]
        features = feature_map.flatten(1, 2)
        logits = model.class_predictor(features, text_embeddings)[0]
        return logits, model.box_predictor(features, feature_map)

    def detect(network: Callable[[Any], object], uses_bfloat16: bool, encoded: bytes) -> object:
        inputs = processor(images=_decode_image(encoded), return_tensors="pt")
        with torch.inference_mode(), torch.autocast("cpu", enabled=uses_bfloat16):
            return network(inputs["pixel_values"])

    # Freezing treats the weights as constants, which lets the compiler pack them in advance.
    compiled = torch.compile(predict_boxes, options={"freezing": True})
    detectors = [
        functools.partial(detect, network, uses_bfloat16)
        for network in (predict_boxes, compiled)
        for uses_bfloat16 in {False, "X86_V4" in get_cpu_features()}
    ]
    return min(
        detectors, key=lambda detector: min(timeit.repeat(lambda: detector(sample), number=1))
    )
