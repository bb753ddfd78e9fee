"""The pretrained models through each interface, against `transformers` or a lower bound."""

import functools
import importlib
import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image

from data.images import decode_image
from dsr.export import export
from dsr.graph import graph
from experiments.reference.transformers_detector import load_default_detector, load_tuned_detector
from experiments.speed.scenes import generate_jpeg, generate_scene
from experiments.speed.timing import Timing, time_call, time_interleaved_calls, time_subprocess
from visrel.detector.owlvit.tokens import get_token_encoder
from visrel.inference.onnx.sessions import create_session
from visrel.layers.precision import should_quantize
from visrel.options import ADAPTER_PACKAGE_DIRECTORY

_CLASS_COUNT = 100
_DIRECTORY_IMAGE_COUNT = 40


def _read_class_names() -> list[str]:
    class_list = ADAPTER_PACKAGE_DIRECTORY / "default_classes.txt"
    return class_list.read_text(encoding="utf-8").splitlines()[:_CLASS_COUNT]


def generate_images(image_count: int) -> list[bytes]:
    rng = np.random.default_rng(0)
    return [generate_jpeg(rng, generate_scene(rng, "")) for _ in range(image_count)]


def write_images(directory: Path, image_count: int) -> list[Path]:
    directory.mkdir()
    paths = [directory / f"{index}.jpg" for index in range(image_count)]
    for path, encoded in zip(paths, generate_images(image_count), strict=True):
        path.write_bytes(encoded)
    return paths


def _time_against_transformers(
    predict: Callable[[bytes], object], is_tuned: bool = False
) -> Timing:
    """One encoded image to the complete result, with the same 100 class names on both sides."""
    [encoded], names = generate_images(1), _read_class_names()
    detect = load_tuned_detector(names, encoded) if is_tuned else load_default_detector(names)
    return time_interleaved_calls(lambda: predict(encoded), lambda: detect(encoded))


def time_predictor(
    package: str, _: Path, precision: str | None = None, is_tuned: bool = False
) -> Timing:
    # The ranked graph relates all detections, however few of them a synthetic image justifies.
    arguments: dict[str, object] = {"classes": _read_class_names(), "readable": False}
    if package == "reasoning":
        boxes = generate_scene(np.random.default_rng(0), "").boxes
        arguments = {"classes": _read_class_names(), "boxes": boxes}
    elif package == "referring_relationships":
        arguments = {"queries": "person riding a horse"}
    predictor = importlib.import_module(package).load_predictor(precision=precision)
    return _time_against_transformers(
        lambda encoded: predictor(encoded, **arguments).to_dict(), is_tuned
    )


def _export_pipeline(directory: Path, **flags: object) -> Path:
    return export(
        export_dir=directory / "exported",
        signatures="scene_graph",
        classes=_read_class_names(),
        readable=False,
        **flags,
    )


def time_onnx_model(precision: str, work_directory: Path) -> Timing:
    directory = _export_pipeline(work_directory, format="onnx", precision=precision)
    session = create_session(directory / "scene_graph.onnx")
    return _time_against_transformers(
        lambda encoded: session.run(None, {"image": np.asarray(Image.open(io.BytesIO(encoded)))})
    )


def time_saved_model(work_directory: Path) -> Timing:
    model = tf.saved_model.load(str(_export_pipeline(work_directory)))
    return _time_against_transformers(
        lambda encoded: model.signatures["scene_graph"](image=encoded)
    )


def time_cold_start(work_directory: Path) -> Timing:
    """`visrel graph` on one image in a new process. The baseline only imports TensorFlow."""
    [path] = write_images(work_directory / "images", 1)
    time_subprocess("-m", "visrel", "graph", path)  # Fills the caches.
    seconds, megabytes = time_subprocess("-m", "visrel", "graph", path)
    import_seconds, import_megabytes = time_subprocess("-c", "import tensorflow")
    return Timing(seconds, import_seconds, megabytes, import_megabytes)


def time_encoding(paths: list[Path]) -> float:
    """Returns a lower bound: the seconds to decode the images and run only the image encoder."""
    encoder = get_token_encoder("int8" if should_quantize(None) else "float32")
    images = (decode_image(path.read_bytes(), "") for path in paths)
    return time_call(lambda: list(map(encoder.encode_image, images)))


def time_directory(work_directory: Path) -> Timing:
    """`graph`, from loading the run to writing each image's JSON and visualizations."""
    paths = write_images(work_directory / "images", _DIRECTORY_IMAGE_COUNT)
    graph(images=paths[0])
    return Timing(
        time_call(lambda: graph(images=paths, output_dir=work_directory / "out")),
        time_encoding(paths),
    )


TIMINGS: dict[str, Callable[[Path], Timing]] = {
    "pretrained-scene-graph": functools.partial(time_predictor, "dsr"),
    "pretrained-tuned": functools.partial(time_predictor, "dsr", is_tuned=True),
    "pretrained-float32": functools.partial(time_predictor, "dsr", precision="float32"),
    "pretrained-kern": functools.partial(time_predictor, "kern"),
    "pretrained-referring": functools.partial(time_predictor, "referring_relationships"),
    "pretrained-reasoning": functools.partial(time_predictor, "reasoning"),
    "pretrained-onnx-int8": functools.partial(time_onnx_model, "int8"),
    "pretrained-onnx-float32": functools.partial(time_onnx_model, "float32"),
    "pretrained-saved-model": time_saved_model,
    "pretrained-cold": time_cold_start,
    "pretrained-directory": time_directory,
}
