"""Connects the adapter to the shared training and inference code."""

import functools
from collections.abc import Callable

from PIL import Image

from data.detections import Detections
from data.scene import Scene
from data.store import Store
from visrel.detector.error_causes import DetectionErrorAnalysis
from visrel.detector.owlvit import batches
from visrel.detector.owlvit.adapter import build_adapter
from visrel.detector.owlvit.config import Options, PredictOptions
from visrel.detector.owlvit.detector import OwlVit
from visrel.detector.owlvit.scorer import (
    ADAPTER_MODEL_NAME,
    MAX_DETECTIONS,
    TokenScorer,
    get_token_scorer,
)
from visrel.detector.owlvit.signatures import select_output_classes
from visrel.detector.owlvit.tokens import get_token_encoder
from visrel.detector.scoring import DetectionPrecision, find_matched_boxes
from visrel.inference.inputs import read_class_flag
from visrel.inference.options import ClassExportOptions
from visrel.inference.scene_graphs import SceneGraph, create_objects
from visrel.metrics.evaluator import Breakdown, Evaluator, MetricResults
from visrel.model_definition import ModelDefinition, Run, Signature, Signatures
from visrel.results import InputImage

_SAMPLE_IMAGE_COUNT = 2


class AdapterEvaluator(Evaluator[list[Detections]]):
    """Evaluates the adapter, with OWL-ViT's own scores as the baseline outside validation."""

    def __init__(
        self, run: Run[Options], store: Store, options: object = None, *, is_validation: bool
    ) -> None:
        self._store = store
        precision = run.encoder_precision
        scorers = [get_token_scorer(run)] + ([] if is_validation else [TokenScorer()])
        self._detectors = [
            OwlVit(scorer, store.vocabulary.objects, 0, precision) for scorer in scorers
        ]
        self._load_tokens = get_token_encoder(precision).create_split_loader(store, run.cache)

    def reset_state(self) -> None:
        class_count = len(self._store.vocabulary.objects)
        self._precisions = [DetectionPrecision(class_count) for _ in self._detectors]
        self._error_analysis = DetectionErrorAnalysis(self._store.vocabulary.objects)

    def load_inputs(self, index: int) -> list[Detections]:
        tokens, size = self._load_tokens(index), self._store[index].size
        return [detector.detect_in_tokens(tokens, size) for detector in self._detectors]

    def update_state(self, index: int, scene: Scene, inputs: list[Detections]) -> None:
        for precision, (boxes, names, scores) in zip(self._precisions, inputs, strict=True):
            labels = self._store.vocabulary.objects.get_ids(names)
            precision.update_state(scene, boxes, labels, scores)
            if self.needs_error_analyses and precision is self._precisions[0]:
                matched_indices = find_matched_boxes(scene, boxes, labels)
                self._error_analysis.update_state(index, scene, boxes, labels, matched_indices)

    def compute_metrics(self) -> MetricResults:
        metrics, *baseline = (precision.compute_metrics() for precision in self._precisions)
        protocol = self._precisions[0].describe_protocol(MAX_DETECTIONS)
        if not baseline:
            return MetricResults(protocol, metrics, {})
        return MetricResults(
            f"{protocol} Baseline: OWL-ViT without the adapter.", metrics, *baseline
        )

    def compute_breakdown(self) -> Breakdown:
        precision, *baseline = self._precisions
        return precision.compute_breakdown(self._store.vocabulary.objects, *baseline)

    def get_error_analyses(self) -> list[DetectionErrorAnalysis]:
        return [self._error_analysis]


def _detect_graph(detector: OwlVit, image: InputImage) -> SceneGraph:
    return SceneGraph(image, create_objects(detector.detect(image)), [])


def build_predictor(
    run: Run[Options], options: PredictOptions, image_names: list[str]
) -> Callable[[InputImage], SceneGraph]:
    scorer = get_token_scorer(run)
    class_names = (
        scorer.default_classes if options.classes is None else read_class_flag(options.classes)
    )
    detector = OwlVit(scorer, class_names, options.threshold, run.encoder_precision)
    detector.load_weights()
    return functools.partial(_detect_graph, detector)


def draw_sample_predictions(run: Run[Options], store: Store) -> list[Image.Image]:
    detector = OwlVit(get_token_scorer(run), store.vocabulary.objects, 0.1, run.encoder_precision)
    load_detections = detector.create_split_loader(store, run.cache)
    return [
        SceneGraph(
            InputImage(store.read_image(index)), create_objects(load_detections(index)), []
        ).to_image()
        for index in range(min(_SAMPLE_IMAGE_COUNT, len(store)))
    ]


def build_signatures(run: Run[Options], options: ClassExportOptions) -> Signatures:
    classes = select_output_classes(run, options)
    detector = OwlVit(get_token_scorer(run), classes, 0, run.encoder_precision)
    detector.load_weights()
    signature = Signature(lambda pixels: detector.detect_in_pixels(pixels)._asdict(), [], classes)
    return {"detect": lambda: signature}


PAPER = ModelDefinition(
    name=ADAPTER_MODEL_NAME,
    options=Options,
    build_model=lambda options, _: build_adapter(options.hidden_dim, options.dropout),
    count_priors=batches.count_priors,
    build_training_task=batches.build_training_task,
    create_evaluator=AdapterEvaluator,
    draw_sample_predictions=draw_sample_predictions,
    build_predictor=build_predictor,
    build_signatures=build_signatures,
)
