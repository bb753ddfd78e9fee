"""The detector's `ModelDefinition`, for the shared training and inference code."""

import functools
from collections.abc import Callable

import numpy as np
from PIL import Image

from data.scene import MAX_BOXES
from data.sequence import Example, create_batch_sampler
from data.store import Store
from visrel.detector import model, scoring
from visrel.detector.config import Options, PredictOptions
from visrel.detector.geometry import generate_anchors
from visrel.detector.inference import FasterRcnn, detect_in_image_coordinates
from visrel.detector.losses import weight_output_loss
from visrel.detector.preprocessing import (
    TrainingImageLoader,
    compute_feature_map,
    get_feature_map_spec,
)
from visrel.inference.options import ExportOptions
from visrel.inference.scene_graphs import SceneGraph, create_objects
from visrel.inference.tracing import get_image_size
from visrel.layers.core import Tensor
from visrel.model_definition import ModelDefinition, Run, Signature, Signatures, TrainingTask
from visrel.results import InputImage

_SAMPLE_IMAGE_COUNT = 2


def build_training_task(run: Run[Options], store: Store) -> TrainingTask:
    options = run.options
    load_image = TrainingImageLoader(run, store)
    anchor_count = len(generate_anchors(options, get_feature_map_spec(run).shape[0]))
    noise_size = anchor_count + options.proposals + MAX_BOXES
    # The model outputs its losses, so the targets and the sample weights are all 1.
    ones = dict.fromkeys(model.LOSS_NAMES, np.ones(1, np.float32))

    def load_example(index: int, rng: np.random.Generator) -> Example:
        scene, fixed_inputs, _ = load_image(index, rng)
        fixed_inputs["noise"] = rng.random(noise_size, np.float32)
        ground_truth = {"boxes": scene.boxes, "labels": scene.labels + 1}
        return Example(fixed_inputs, ground_truth, ones, ones)

    annotated_indices = [index for index, scene in enumerate(store) if len(scene.boxes)]
    return TrainingTask(
        run.fitted_model,
        dict.fromkeys(model.LOSS_NAMES, weight_output_loss),
        create_batch_sampler(annotated_indices, options.batch_size),
        load_example,
    )


def _detect_graph(detector: FasterRcnn, image: InputImage) -> SceneGraph:
    return SceneGraph(image, create_objects(detector.detect(image)), [])


def build_predictor(
    run: Run[Options], options: PredictOptions, image_names: list[str]
) -> Callable[[InputImage], SceneGraph]:
    return functools.partial(_detect_graph, FasterRcnn(run, options.threshold))


def draw_sample_predictions(run: Run[Options], store: Store) -> list[Image.Image]:
    detector = FasterRcnn(run, threshold=0.3)
    images = map(store.read_image, range(min(_SAMPLE_IMAGE_COUNT, len(store))))
    return [_detect_graph(detector, InputImage(image)).to_image() for image in images]


def build_signatures(run: Run[Options], options: ExportOptions) -> Signatures:
    def detect_objects(pixels: Tensor) -> dict[str, Tensor]:
        boxes, labels, scores = detect_in_image_coordinates(
            run, compute_feature_map(run, pixels), get_image_size(pixels)
        )
        return {"boxes": boxes, "labels": labels, "scores": scores}

    return {"detect": lambda: Signature(detect_objects, [], run.vocabulary.objects)}


PAPER = ModelDefinition(
    name="detector",
    options=Options,
    build_model=lambda options, _: model.build_model(options),
    count_priors=lambda *_: {},
    build_training_task=build_training_task,
    create_evaluator=scoring.DetectorEvaluator,
    draw_sample_predictions=draw_sample_predictions,
    build_predictor=build_predictor,
    build_signatures=build_signatures,
    validation_overrides={"mirror": False},
)
