"""The DSR predictor, its TensorBoard samples, and its exported signatures."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike
from PIL import Image

from data import boxes as geometry
from data.detections import Detections
from data.errors import InputError
from data.store import Store
from data.vocabulary import LabelMap
from dsr.config import Options, PredictOptions
from dsr.inference import PairScorer, compute_ranking_scores, compute_raw_scores
from dsr.priors import create_debiaser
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
from visrel.inference import serving
from visrel.inference.inputs import ImageLike, load_input_image
from visrel.inference.options import DebiasOptions, GraphExportOptions, SelectionOptions
from visrel.inference.predictor import NO_DETECTOR_MESSAGE, Detector, Predictor
from visrel.inference.readable import Objects
from visrel.inference.scene_graphs import SceneGraph
from visrel.inference.selection import SceneGraphBuilder
from visrel.inference.tracing import NO_PIXELS, get_image_size
from visrel.knowledge.class_vectors import ClassEmbedder
from visrel.layers.core import Tensor
from visrel.layers.pairs import list_ordered_pairs
from visrel.model_definition import Run, Signature, Signatures
from visrel.results import InputImage


class Ranker(Predictor[Options]):
    """Ranks the relationships between the named boxes of an image.

    Args:
        obj_prior: whether to weight a relationship by the scores of its two boxes. The default
            is the run's setting.
        debias: the strength of the logit adjustment that favors rare predicates.
    """

    def __init__(
        self,
        run: Run[Options],
        obj_prior: bool | None = None,
        detector: Detector | None = None,
        debias: float = 0.0,
    ) -> None:
        super().__init__(run, detector or get_own_detector(run))
        self._obj_prior = run.options.obj_prior if obj_prior is None else obj_prior
        self._scorer = run.get_or_create_resource(PairScorer)
        self._embedder = ClassEmbedder(run)
        self._debiaser = create_debiaser(run.priors, DebiasOptions.of(debias=debias).debias)

    def __call__(
        self,
        image: ImageLike,
        objects: Detections | None = None,
        k: int = 1,
        top: int = 100,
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
        detector finds for `classes`.
        """
        selection = SelectionOptions.of(
            k=k, top=top, min_score=min_score, one_way=one_way, readable=readable
        )
        image = load_input_image(image)
        is_detected = objects is None and boxes is None and not self._has_user_detector
        objects = self._get_detections(
            image, boxes if objects is None else objects, names, scores, classes
        )
        builder = SceneGraphBuilder(self._run, selection, is_detected)
        if builder.is_readable and self._run.options.loss != "sigmoid":
            raise InputError("--readable needs probabilities, from a run with --loss sigmoid.")
        objects = builder.select_objects(objects)
        return builder.build_graph(image, objects, *self._score_pairs(image.content, objects))

    def _adapt_detections(self, detections: Detections) -> Detections:
        if self._embedder.is_open_vocabulary:
            return detections
        return detections.filter_by_class(self._run.vocabulary.objects)

    def _score_pairs(
        self, image: Image.Image, objects: Detections
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns all `(num_pairs, 2)` pairs and their `(num_pairs, num_predicates)` scores.

        A score is a probability under the sigmoid loss, and has no unit under the ranking loss.
        """
        if not all(objects.names):
            raise InputError("A box has no name, and this model requires a name for every box.")
        options = self._run.options
        labels, vectors = self._embedder.embed_names(objects.names)
        pairs = geometry.list_ordered_pairs(len(labels))
        pixels = np.asarray(image) if options.pixels and len(pairs) else NO_PIXELS
        scores = self._scorer.compute_raw_scores(pixels, image.size, objects.boxes, vectors, pairs)
        confidences = objects.scores if self._obj_prior else np.ones_like(objects.scores)
        scores = self._scorer.compute_ranking_scores(scores, labels, pairs, confidences)
        scores = self._debiaser.adjust_log_scores(scores)
        return pairs, np.exp(scores) if options.loss == "sigmoid" else scores


def build_predictor(
    run: Run[Options], options: PredictOptions, image_names: list[str]
) -> Callable[[InputImage], SceneGraph]:
    detector = create_prediction_detector(options, run, image_names)
    if not detector:
        raise InputError(NO_DETECTOR_MESSAGE)
    ranker = Ranker(run, options.obj_prior, detector, options.debias)
    return functools.partial(ranker, **options.selection)


def draw_sample_predictions(run: Run[Options], store: Store) -> list[Image.Image]:
    ranker = Ranker(run)
    samples = iterate_sample_images(store, run.options.pixels)
    return [ranker(image, objects).to_image() for image, objects in samples]


def build_signatures(run: Run[Options], options: GraphExportOptions) -> Signatures:
    debiaser = create_debiaser(run.priors, options.debias)

    def create_pair_scoring(classes: LabelMap) -> ObjectPairScoring:
        class_tables = ClassEmbedder(run).embed_names(classes)

        def score_pairs(pixels: Tensor, objects: Objects) -> tuple[Tensor, Tensor]:
            boxes, class_ids, box_scores = objects
            labels, vectors = (tf.gather(table, class_ids) for table in class_tables)
            pairs = list_ordered_pairs(tf.shape(boxes)[0])
            scores = compute_raw_scores(run, pixels, get_image_size(pixels), boxes, vectors, pairs)
            confidences = box_scores if run.options.obj_prior else tf.ones_like(box_scores)
            scores = compute_ranking_scores(run, scores, labels, pairs, confidences)
            scores = debiaser.adjust_log_scores(scores)
            return pairs, tf.exp(scores) if run.options.loss == "sigmoid" else scores

        return score_pairs

    def build_rank_signature() -> Signature:
        classes = select_input_classes(run, options)
        score_pairs = create_pair_scoring(classes)

        def rank_pairs(pixels: Tensor, boxes: Tensor, labels: Tensor) -> dict[str, Tensor]:
            objects = Objects(boxes, labels, tf.ones_like(labels, tf.float32))
            return serving.rank_relationships(*score_pairs(pixels, objects))

        return Signature(rank_pairs, [serving.BOXES, serving.LABELS], classes)

    return {"rank": build_rank_signature} | list_graph_signatures(run, options, create_pair_scoring)
