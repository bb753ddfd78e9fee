"""The KERN predictor, its TensorBoard samples, and its exported signatures."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike
from PIL import Image

from data.detections import Detections
from data.errors import InputError
from data.store import Store
from data.vocabulary import LabelMap
from kern import inference
from kern.config import Mode, Options, PredictOptions
from kern.inference import UNLABELED, GraphScorer, GraphScores
from kern.knowledge import create_debiaser
from kern.stage_selection import StageSelector
from visrel.detector.box_sources import (
    create_prediction_detector,
    get_own_detector,
    iterate_sample_images,
)
from visrel.detector.owlvit.signatures import (
    ObjectPairScoring,
    list_graph_signatures,
    select_input_classes,
)
from visrel.detector.preprocessing import compute_feature_map, trace_feature_map
from visrel.inference import serving
from visrel.inference.inputs import ImageLike, load_input_image
from visrel.inference.options import DebiasOptions, GraphExportOptions, SelectionOptions
from visrel.inference.predictor import NO_DETECTOR_MESSAGE, Detector, Predictor
from visrel.inference.readable import Objects
from visrel.inference.scene_graphs import SceneGraph
from visrel.inference.selection import SceneGraphBuilder
from visrel.inference.tracing import get_image_size
from visrel.knowledge.class_vectors import ClassEmbedder
from visrel.layers.core import Tensor
from visrel.model_definition import Run, Signature, Signatures
from visrel.results import InputImage


class Grapher(Predictor[Options]):
    """Predicts the scene graph of an image. `detector` replaces the run's own Faster R-CNN.

    A staged run scores the caller's boxes with the stage that was trained on ground-truth boxes.
    `debias` is the strength of the logit adjustment that favors rare predicates.
    """

    def __init__(
        self, run: Run[Options], detector: Detector | None = None, debias: float = 0.0
    ) -> None:
        super().__init__(run, detector or get_own_detector(run))
        self._stages = run.get_or_create_resource(StageSelector)
        self._debiaser = create_debiaser(run.priors, DebiasOptions.of(debias=debias).debias)

    def __call__(
        self,
        image: ImageLike,
        objects: Detections | None = None,
        k: int = 1,
        top: int = SelectionOptions.top,
        min_score: float | None = None,
        one_way: bool = False,
        *,
        boxes: ArrayLike | None = None,
        names: Sequence[str] | None = None,
        scores: ArrayLike | None = None,
        classes: Sequence[str] | None = None,
        readable: bool | None = None,
    ) -> SceneGraph:
        """Returns the `top` relationships; `SelectionOptions` describes the other settings.

        The boxes are `objects`, or `boxes` with their `names` and `scores`, or those that the
        detector finds for `classes`. The model classifies every box that has no name.
        """
        selection = SelectionOptions.of(
            k=k, top=top, min_score=min_score, one_way=one_way, readable=readable
        )
        image = load_input_image(image)
        is_detected = objects is None and boxes is None and not self._has_user_detector
        builder = SceneGraphBuilder(self._run, selection, is_detected)
        class_names = self._run.vocabulary.objects
        box_sources = objects, boxes, names, scores, classes, self._detector
        if self._run.options.detector and all(source is None for source in box_sources):
            graph = self._get_scorer("sgdet").predict_from_image(
                *self._encode_image(image.content, "sgdet")
            )
        else:
            objects = self._get_detections(
                image, boxes if objects is None else objects, names, scores, classes
            )
            objects = builder.select_objects(objects)
            if self._run.options.open_vocabulary:
                class_names = LabelMap.from_distinct(objects.names, "class")
            graph = self._predict_from_detections(image.content, objects, class_names, is_detected)
        predicted_names = [class_names[label] for label in graph.labels]
        objects = Detections(graph.boxes, predicted_names, graph.scores)
        triplet_scores = self._debiaser.adjust_probabilities(graph.triplet_scores)
        return builder.build_graph(image, objects, graph.pairs, triplet_scores)

    def _adapt_detections(self, detections: Detections) -> Detections:
        assert self._detector
        if self._run.options.open_vocabulary:
            return detections
        detections = inference.adapt_detections(self._run.options, self._detector, detections)
        return detections.filter_by_class(self._run.vocabulary.objects, allow_unnamed=True)

    def _get_scorer(self, task: Mode) -> GraphScorer:
        return self._stages.get_stage(task).get_or_create_resource(GraphScorer)

    def _encode_image(
        self, image: Image.Image, task: Mode
    ) -> tuple[np.ndarray | None, tuple[int, int]]:
        if not self._run.options.pixels:
            return None, image.size
        stage = self._stages.get_backbone_stage(task)
        return stage.get_or_create_resource(trace_feature_map)(np.asarray(image)), image.size

    def _predict_from_detections(
        self, image: Image.Image, objects: Detections, classes: LabelMap, is_detected: bool
    ) -> GraphScores:
        if not all(objects.names) and not self._run.options.can_classify_boxes:
            raise InputError("A box has no name, and a run in --mode predcls cannot classify it.")
        task: Mode = "sgdet" if is_detected else "predcls" if all(objects.names) else "sgcls"
        return self._get_scorer(task).predict_from_detections(
            *self._encode_image(image, task), objects, classes
        )


def build_predictor(
    run: Run[Options], options: PredictOptions, image_names: list[str]
) -> Callable[[InputImage], SceneGraph]:
    detector = create_prediction_detector(options, run, image_names)
    if not (detector or run.options.detector):
        raise InputError(NO_DETECTOR_MESSAGE)
    return functools.partial(Grapher(run, detector, options.debias), **options.selection)


def draw_sample_predictions(run: Run[Options], store: Store) -> list[Image.Image]:
    grapher = Grapher(run)
    return [
        grapher(image, None if run.options.mode == "sgdet" else objects).to_image()
        for image, objects in iterate_sample_images(store, run.options.pixels)
    ]


def _create_box_scoring(
    run: Run[Options], task: Mode, classes: LabelMap
) -> Callable[[Tensor, Tensor, Tensor], GraphScores]:
    """Returns a function from pixels, boxes and their ids in `classes` to the graph of `task`."""
    # A stage cannot be loaded while a function is traced.
    stages = run.get_or_create_resource(StageSelector)
    stage, backbone_stage = stages.get_stage(task), stages.get_backbone_stage(task)
    vectors = run.priors.get("class_vectors")
    if run.options.open_vocabulary:
        _, vectors = ClassEmbedder(run).embed_names(classes)
        prior_labels = inference.select_prior_labels(run.priors, vectors)

    def score_boxes(pixels: Tensor, boxes: Tensor, labels: Tensor) -> GraphScores:
        if run.options.pixels:
            features = compute_feature_map(backbone_stage, pixels)
        else:
            features = tf.gather(vectors, labels)
        is_open = run.options.open_vocabulary
        model_labels = tf.gather(prior_labels, labels) if is_open else labels
        graph = inference.predict_graphs_from_boxes(
            stage, features, get_image_size(pixels), boxes, model_labels[None]
        ).select_label_set(0)
        return graph._replace(labels=labels) if is_open else graph

    return score_boxes


def build_signatures(run: Run[Options], options: GraphExportOptions) -> Signatures:
    debiaser = create_debiaser(run.priors, options.debias)
    classes = select_input_classes(run, options)

    def format_outputs(graph: GraphScores) -> dict[str, Tensor]:
        scores = debiaser.adjust_probabilities(graph.triplet_scores)
        objects = {"boxes": graph.boxes, "labels": graph.labels, "box_scores": graph.scores}
        return serving.rank_relationships(graph.pairs, scores) | objects

    def predict_from_image(pixels: Tensor) -> dict[str, Tensor]:
        features = compute_feature_map(run, pixels)
        return format_outputs(
            inference.predict_graph_from_image(run, features, get_image_size(pixels))
        )

    def build_box_signature() -> Signature:
        stages = run.get_or_create_resource(StageSelector)
        score_named = _create_box_scoring(run, "predcls", classes)
        score_unnamed = _create_box_scoring(run, "sgcls", classes)

        def predict_from_boxes(pixels: Tensor, boxes: Tensor, labels: Tensor) -> dict[str, Tensor]:
            if stages.get_stage_name("predcls") == stages.get_stage_name("sgcls"):
                return format_outputs(score_named(pixels, boxes, labels))
            graph = tf.cond(
                tf.reduce_any(labels == UNLABELED),
                lambda: score_unnamed(pixels, boxes, labels),
                lambda: score_named(pixels, boxes, labels),
            )
            return format_outputs(graph)

        special_labels = {"": UNLABELED} if run.options.can_classify_boxes else {}
        specs = serving.BOXES, serving.LABELS
        return Signature(predict_from_boxes, specs, classes, special_labels)

    def create_pair_scoring(detected_classes: LabelMap) -> ObjectPairScoring:
        score_boxes = _create_box_scoring(run, "sgdet", detected_classes)

        def score_pairs(pixels: Tensor, objects: Objects) -> tuple[Tensor, Tensor]:
            graph = score_boxes(pixels, objects.boxes, objects.labels)
            graph = graph._replace(scores=objects.scores)
            return graph.pairs, debiaser.adjust_probabilities(graph.triplet_scores)

        return score_pairs

    signatures: Signatures = {}
    if run.options.detector:
        signatures["from_image"] = lambda: Signature(predict_from_image, [], classes)
    signatures["from_boxes"] = build_box_signature
    return signatures | list_graph_signatures(run, options, create_pair_scoring)
