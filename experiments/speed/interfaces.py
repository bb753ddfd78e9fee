"""Benchmarks of every command of every model, against decoding and the backbone as a lower bound.

`small` is the `shapes` recipe on 20 images, and `large` is the `cpu` recipe on 200 images.
"""

import dataclasses
import functools
import importlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from data import images
from data.common.files import write_json
from data.sequence import Example
from data.store import Store
from dsr.inference import resize_input_image
from experiments.speed.scenes import VOCABULARY, generate_split
from experiments.speed.timing import Timing, get_median_epoch_seconds, time_call, time_subprocess
from reasoning.inference import RegionClassifier
from referring_relationships import features
from visrel.detector.preprocessing import trace_feature_map
from visrel.inference.onnx.sessions import create_session
from visrel.inference.tracing import PIXELS, call_unbatched, trace_function, trace_model
from visrel.layers.core import Tensor
from visrel.model_definition import Run, TrainingTask
from visrel.results import JsonObject
from visrel.run_folder import load_run
from visrel.training import loop

_PACKAGES = {
    "ssas": "referring_relationships",
    "dsr": "dsr",
    "kern": "kern",
    "reasoning": "reasoning",
}
_RECIPES_AND_IMAGE_COUNTS = {"small": ("shapes", 20), "large": ("cpu", 200)}
_TRAINING_IMAGE_COUNT = 40
_SERVED_IMAGE_COUNT = 20
_QUERY = {"subject": "class 0", "predicate": "predicate 0", "object": "class 1"}


def _trace_backbone(package: str, run: Run[Any]) -> Callable[[np.ndarray, np.ndarray], object]:
    """Returns the backbone of `run` as a function of pixels and `(num_boxes, 4)` boxes."""
    if package == "reasoning":
        return RegionClassifier(run).compute_region_features
    if package == "referring_relationships":
        call_backbone = trace_model(run.backbone)
        return lambda pixels, _: call_backbone(
            {"image": features.resize_input_image(pixels, run.options)[None]}
        )

    def compute_dsr_features(pixels: Tensor) -> Tensor:
        inputs = {"image": resize_input_image(pixels, run.options)}
        return call_unbatched(run.backbone, inputs)["maxima"][0, 0]

    if package == "kern":
        compute_features = trace_feature_map(run)
    else:
        compute_features = trace_function(compute_dsr_features, PIXELS)
    return lambda pixels, _: compute_features(pixels)


class Workload:
    """The data and the trained run that all benchmarks of one model and size share."""

    def __init__(self, package: str, size: str, directory: Path) -> None:
        self.package, self.directory = package, directory
        self.run_directory, self.image_directory = directory / "run", directory / "photos"
        self.definition = importlib.import_module(f"{package}.paper").PAPER
        recipe, image_count = _RECIPES_AND_IMAGE_COUNTS[size]
        self.train_split = generate_split(directory / "train", _TRAINING_IMAGE_COUNT)
        generate_split(directory / "val", _TRAINING_IMAGE_COUNT // 10)
        self.scenes = generate_split(self.image_directory, image_count)
        self.image_paths: list[Path] = []
        self.detections: dict[str, list[JsonObject]] = {}
        for index, scene in enumerate(self.scenes):
            self.image_paths.append(self.image_directory / scene.name)
            self.image_paths[-1].write_bytes(self.scenes.read_encoded_image(index))
            self.detections[scene.name] = [
                {"box": box, "name": VOCABULARY.objects[label]}
                for box, label in zip(scene.boxes.tolist(), scene.labels, strict=True)
            ]
        write_json(directory / "boxes.json", self.detections)
        self.predict_flags: dict[str, object] = {"detections": directory / "boxes.json"}
        if package == "referring_relationships":
            self.predict_flags = {"query": ",".join(_QUERY.values())}

        flags: dict[str, object] = {"recipe": recipe, "epochs": 4, "data_dir": directory}
        flags |= {"mode": "sgcls", "detector": None} if package == "kern" else {}
        self.options = self.definition.options.of(**flags, save_dir=self.run_directory)
        self.history: list[JsonObject] = []
        self.training_seconds = time_call(
            lambda: self.history.extend(loop.train(self.definition, self.options))
        )

    def _time_command(self, name: str, **flags: Any) -> float:
        command = getattr(importlib.import_module(f"{self.package}.{name}"), name)
        return time_call(lambda: command(model_checkpoint=self.run_directory, **flags))

    @functools.cached_property
    def image_lower_bound(self) -> float:
        """The mean seconds to decode one image and to run the backbone on it."""
        call_backbone = _trace_backbone(self.package, load_run(self.definition, self.run_directory))

        def process_image(index: int) -> None:
            image = images.decode_image(self.image_paths[index].read_bytes(), "")
            call_backbone(np.asarray(image), self.scenes[index].boxes)

        process_image(0)
        image_count = min(len(self.image_paths), _TRAINING_IMAGE_COUNT)
        return time_call(lambda: list(map(process_image, range(image_count)))) / image_count

    @property
    def epoch_lower_bound(self) -> float:
        """The lower bound for the training images and the 10% more that validation reads."""
        return self.image_lower_bound * 1.1 * _TRAINING_IMAGE_COUNT

    def time_first_epoch(self) -> Timing:
        """Times `train` up to its second epoch, including building, caching, tracing and saving."""
        later_epoch_seconds = sum(epoch["seconds"] for epoch in self.history[1:])
        return Timing(self.training_seconds - later_epoch_seconds, self.epoch_lower_bound)

    def time_later_epoch(self) -> Timing:
        return Timing(get_median_epoch_seconds(self.history), self.epoch_lower_bound)

    def time_input_pipeline(self) -> Timing:
        """Times an epoch. The baseline is the same epoch with every example already in memory."""
        examples: dict[str, Example] = {}

        def build_memoized_task(run: Run[Any], store: Store) -> TrainingTask:
            task = self.definition.build_training_task(run, store)

            def load_example(item: object, rng: np.random.Generator) -> Example:
                key = repr(item)
                return examples.get(key) or examples.setdefault(key, task.load_example(item, rng))

            return task._replace(load_example=load_example)

        # Both are trained again, because the first run also paid the warm-up cost of each shape.
        definitions = {
            "streamed": self.definition,
            "memoized": dataclasses.replace(
                self.definition, build_training_task=build_memoized_task
            ),
        }
        histories = (
            loop.train(
                definition, dataclasses.replace(self.options, save_dir=self.directory / name)
            )
            for name, definition in definitions.items()
        )
        return Timing(*map(get_median_epoch_seconds, histories))

    def time_evaluation(self) -> Timing:
        seconds = self._time_command("evaluate", data_dir=self.train_split.directory)
        return Timing(seconds, self.image_lower_bound * _TRAINING_IMAGE_COUNT)

    def time_directory_prediction(self) -> Timing:
        """Times `predict`, from loading the run to writing each image's JSON and visualization."""
        flags = {"images": self.image_directory, "output_dir": self.directory / "out"}
        seconds = self._time_command("predict", **flags, **self.predict_flags)
        return Timing(seconds, self.image_lower_bound * len(self.image_paths))

    def time_cold_start_prediction(self) -> Timing:
        """Times one image in a new process. The baseline only imports TensorFlow and Keras."""
        [(flag_name, value)] = self.predict_flags.items()
        seconds, megabytes = time_subprocess(
            *("-m", f"{self.package}.predict", self.image_paths[0], f"--{flag_name}", value),
            *("--model-checkpoint", self.run_directory, "--output-dir", self.directory / "one"),
        )
        import_seconds, import_megabytes = time_subprocess("-c", "import tensorflow, keras")
        return Timing(seconds, import_seconds, megabytes, import_megabytes)

    def time_saved_model(self) -> Timing:
        self._time_command("export", export_dir=self.directory / "exported")
        model = tf.saved_model.load(str(self.directory / "exported"))
        signature = model.signatures["serving_default"]

        def serve_image(path: Path) -> None:
            detections = self.detections[path.name]
            inputs = {role: [name] for role, name in _QUERY.items()} | {
                "boxes": [detection["box"] for detection in detections],
                "names": [detection["name"] for detection in detections],
            }
            input_names = signature.structured_input_signature[1].keys() - {"image"}
            signature(
                image=tf.constant(path.read_bytes()),
                **{name: tf.constant(inputs[name]) for name in input_names},
            )

        serve_image(self.image_paths[0])
        seconds = time_call(lambda: list(map(serve_image, self.image_paths[:_SERVED_IMAGE_COUNT])))
        return Timing(seconds, self.image_lower_bound * _SERVED_IMAGE_COUNT)

    def time_onnx_model(self) -> Timing:
        self._time_command("export", export_dir=self.directory / "onnx", format="onnx")
        [model_path] = (self.directory / "onnx").iterdir()
        session = create_session(model_path)

        def serve_image(index: int) -> None:
            image = images.decode_image(self.image_paths[index].read_bytes(), "")
            inputs = dict.fromkeys(_QUERY, np.zeros(1, np.int32)) | {
                "image": np.asarray(image),
                "boxes": self.scenes[index].boxes,
                "labels": self.scenes[index].labels.astype(np.int32),
            }
            session.run(None, {entry.name: inputs[entry.name] for entry in session.get_inputs()})

        serve_image(0)
        seconds = time_call(lambda: list(map(serve_image, range(_SERVED_IMAGE_COUNT))))
        return Timing(seconds, self.image_lower_bound * _SERVED_IMAGE_COUNT)


_METHODS_BY_SUFFIX = {
    "first-epoch": Workload.time_first_epoch,
    "later-epoch": Workload.time_later_epoch,
    "input": Workload.time_input_pipeline,
    "evaluate": Workload.time_evaluation,
    "predict-folder": Workload.time_directory_prediction,
    "predict-cold": Workload.time_cold_start_prediction,
    "saved-model": Workload.time_saved_model,
    "onnx": Workload.time_onnx_model,
}


@functools.lru_cache(maxsize=1)
def _get_or_create_workload(package: str, size: str, root: Path) -> Workload:
    return Workload(package, size, Path(tempfile.mkdtemp(dir=root)))


def _run_benchmark(
    package: str, size: str, method: Callable[[Workload], Timing], directory: Path
) -> Timing:
    return method(_get_or_create_workload(package, size, directory.parent))


TIMINGS = {
    f"{prefix}-{size}-{suffix}": functools.partial(_run_benchmark, package, size, method)
    for prefix, package in _PACKAGES.items()
    for size in _RECIPES_AND_IMAGE_COUNTS
    for suffix, method in _METHODS_BY_SUFFIX.items()
}
