"""Computes one image's scene graph in a TensorFlow graph, for every command and for export."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from data.detections import Detections
from data.sequence import Arrays
from data.vocabulary import LabelMap
from kern.config import Options
from visrel.detector.geometry import apply_per_class_nms, compute_pairwise_iou
from visrel.detector.inference import detect_objects
from visrel.detector.preprocessing import compute_input_scale, get_feature_map_spec
from visrel.inference.predictor import Detector
from visrel.inference.tracing import BOXES, SIZE, call_unbatched, trace_function
from visrel.knowledge.class_vectors import ClassEmbedder
from visrel.layers.core import Tensor
from visrel.layers.pairs import list_ordered_pairs, map_pairs_in_chunks
from visrel.model_definition import Run

UNLABELED = -1
"""The label of a box that the model is to classify."""

_PAIRS_PER_CHUNK = 400


class GraphScores(NamedTuple):
    """An image's boxes and candidate pairs. Labels start at 0, and there is no background.

    Attributes:
        boxes, labels, scores: `(num_boxes, 4)` in the image's pixels, and `(num_boxes,)` each.
        pairs, probabilities: `(num_pairs, 2)` box indices, and `(num_pairs, num_predicates)`.
    """

    boxes: Tensor
    labels: Tensor
    scores: Tensor
    pairs: Tensor
    probabilities: Tensor

    def select_label_set(self, index: int) -> GraphScores:
        """For a graph whose labels, scores and probabilities have a leading `num_sets` axis."""
        boxes, labels, scores, pairs, probabilities = self
        return GraphScores(boxes, labels[index], scores[index], pairs, probabilities[index])

    @property
    def triplet_scores(self) -> Tensor:
        """`(num_pairs, num_predicates)` products of subject, predicate and object probability."""
        gather = np.take if isinstance(self.scores, np.ndarray) else tf.gather
        endpoint_scores = gather(self.scores, self.pairs)
        return endpoint_scores[:, :1] * endpoint_scores[:, 1:] * self.probabilities


def select_best_classes(logits: Tensor, class_boxes: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns each box's most probable foreground class, from 0, and its probability.

    With `class_boxes` of shape `(num_boxes, 1 + num_classes, 4)`, per-class NMS comes first. A box
    that is suppressed in every class has probability 0.
    """
    probabilities = tf.nn.softmax(logits)[:, 1:]
    if class_boxes is not None:
        probabilities = apply_per_class_nms(class_boxes[:, 1:], probabilities)
    return tf.argmax(probabilities, 1, tf.int32), tf.reduce_max(probabilities, axis=1)


def list_candidate_pairs(boxes: Tensor, require_overlap: bool) -> Tensor:
    pairs = list_ordered_pairs(tf.shape(boxes)[0])
    if not require_overlap:
        return pairs
    return tf.boolean_mask(pairs, tf.gather_nd(compute_pairwise_iou(boxes, boxes), pairs) > 0)


def adapt_detections(options: Options, detector: Detector, detections: Detections) -> Detections:
    """Clears the names of a detection network if the model can classify the boxes itself."""
    if options.can_classify_boxes and not detector.is_user_input:
        return detections._replace(names=[""] * len(detections.names))
    return detections


def encode_box_names(names: list[str], classes: LabelMap) -> np.ndarray:
    """Returns `(num_boxes,)` int32 labels, with `UNLABELED` for an empty name."""
    return np.array([classes.get_id(name) if name else UNLABELED for name in names], np.int32)


def select_prior_labels(priors: Arrays, class_vectors: np.ndarray) -> np.ndarray:
    """Returns, for each vector, the most similar class that has counts in the predicate prior."""
    labels = np.flatnonzero(priors["cooccurrence"][1:].any(axis=1)).astype(np.int32)
    return labels[(class_vectors @ priors["class_vectors"][labels].T).argmax(axis=1)]


def _add_object_outputs(run: Run[Options], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    if not (run.options.use_ggnn_rel or run.options.has_object_graph):
        return tensors
    return tensors | call_unbatched(run.get_submodel("objects"), tensors)


def _compute_predicate_probabilities(
    run: Run[Options], tensors: dict[str, Tensor], label_sets: Tensor, pairs: Tensor
) -> Tensor:
    """Maps `(num_sets, num_boxes)` labels to `(num_sets, num_pairs, num_predicates)`.

    All label sets share the union features, and pass through the relation model as one batch.
    """
    union_model, relation_model = run.get_submodel("unions"), run.get_submodel("relations")
    set_count, predicate_count = keras.ops.shape(label_sets)[0], run.options.num_predicates

    def score_chunk(chunk: Tensor) -> Tensor:
        inputs = tensors | {"pairs": chunk}
        inputs |= call_unbatched(union_model, inputs)
        batch = {
            name: label_sets + 1
            if name == "labels"
            else tf.tile(inputs[name][None], (set_count, 1, 1))
            for name in relation_model.input
        }
        logits = relation_model(batch, training=False)["predicate_logits"]
        probabilities = tf.transpose(tf.nn.softmax(logits)[..., 1:], (1, 0, 2))
        return tf.reshape(probabilities, (-1, set_count * predicate_count))

    rows = map_pairs_in_chunks(score_chunk, pairs, _PAIRS_PER_CHUNK, set_count * predicate_count)
    return tf.transpose(tf.reshape(rows, (-1, set_count, predicate_count)), (1, 0, 2))


def predict_graphs_from_boxes(
    run: Run[Options],
    features: Tensor,
    image_size: Tensor,
    boxes: Tensor,
    label_sets: Tensor,
    require_overlap: bool = False,
) -> GraphScores:
    """Returns a graph for each row of `label_sets`, with its `UNLABELED` boxes classified.

    `features` is the feature map, or the boxes' class vectors for a model that reads no pixels.
    `label_sets` is `(num_sets, num_boxes)`. `GraphScores.select_label_set` extracts one graph.
    """
    options = run.options
    scale = compute_input_scale(options, image_size)
    tensors = {"boxes": boxes * scale, "size": image_size * scale}
    tensors["features" if options.pixels else "vectors"] = features
    tensors = _add_object_outputs(run, tensors)
    predicted_labels, confidences = label_sets, 1.0
    if options.has_object_graph:
        predicted_labels, confidences = select_best_classes(tensors["object_logits"])
    elif options.detector:
        logits = call_unbatched(run.get_submodel("classifier"), tensors)["detector_logits"]
        predicted_labels, confidences = select_best_classes(logits)
    scores = tf.where(label_sets == UNLABELED, confidences, 1.0)
    completed = tf.where(label_sets == UNLABELED, predicted_labels, label_sets)
    pairs = list_candidate_pairs(boxes, require_overlap)
    probabilities = _compute_predicate_probabilities(run, tensors, completed, pairs)
    return GraphScores(boxes, completed, scores, pairs, probabilities)


def predict_graph_from_image(
    run: Run[Options], features: Tensor, image_size: Tensor
) -> GraphScores:
    """Returns the graph of the boxes that the run's own detector finds."""
    scale = compute_input_scale(run.options, image_size)
    detections = detect_objects(run, features, image_size * scale)
    proposals = detections.class_boxes[:, 0]
    tensors = _add_object_outputs(run, {"features": features, "boxes": proposals})
    logits = tensors.get("object_logits", detections.logits)
    labels, scores = select_best_classes(logits, detections.class_boxes)
    boxes = tf.gather(detections.class_boxes, labels + 1, batch_dims=1) / scale
    pairs = list_candidate_pairs(proposals, run.options.require_overlap)
    probabilities = _compute_predicate_probabilities(run, tensors, labels[None], pairs)[0]
    return GraphScores(boxes, labels, scores, pairs, probabilities)


class GraphScorer:
    """The functions of this module for NumPy arrays. Each is traced once, on first use."""

    def __init__(self, run: Run[Options]) -> None:
        self._run = run
        options = run.options
        vectors_spec = tf.TensorSpec((None, options.vector_dim))
        features_spec = get_feature_map_spec(run) if options.pixels else vectors_spec
        self._embedder = ClassEmbedder(run) if options.open_vocabulary else None

        @functools.cache
        def trace(require_overlap: bool) -> Callable[..., GraphScores]:
            return trace_function(
                functools.partial(predict_graphs_from_boxes, run, require_overlap=require_overlap),
                *(features_spec, SIZE, BOXES, tf.TensorSpec((None, None), tf.int32)),
            )

        self._trace = trace
        self.predict_from_image: Callable[[np.ndarray | None, tuple[int, int]], GraphScores] = (
            trace_function(functools.partial(predict_graph_from_image, run), features_spec, SIZE)
        )

    def predict_from_boxes(
        self,
        features: np.ndarray | None,
        image_size: tuple[int, int],
        boxes: np.ndarray,
        *label_sets: np.ndarray,
        classes: LabelMap | None = None,
        require_overlap: bool = False,
    ) -> list[GraphScores]:
        """`features` is None for a model that reads no pixels.

        The labels index `classes`, which differs from the run's only with an open vocabulary.
        """
        predict = self._trace(require_overlap)
        if features is not None:
            graphs = predict(features, image_size, boxes, np.array(label_sets, np.int32))
            return [graphs.select_label_set(index) for index in range(len(label_sets))]
        [labels] = label_sets
        if self._embedder and classes is not None:
            _, vectors = self._embedder.embed_names([classes[label] for label in labels])
            prior_labels = select_prior_labels(self._run.priors, vectors)
        else:
            prior_labels, vectors = labels, self._run.priors["class_vectors"][labels]
        graphs = predict(vectors, image_size, boxes, np.array([prior_labels], np.int32))
        return [graphs.select_label_set(0)._replace(labels=labels)]

    def predict_from_detections(
        self,
        features: np.ndarray | None,
        image_size: tuple[int, int],
        detections: Detections,
        classes: LabelMap,
        require_overlap: bool = False,
    ) -> GraphScores:
        """Classifies the unnamed boxes, and multiplies each box score by its detection score."""
        labels = encode_box_names(detections.names, classes)
        [graph] = self.predict_from_boxes(
            features,
            image_size,
            detections.boxes,
            labels,
            classes=classes,
            require_overlap=require_overlap,
        )
        return graph._replace(scores=graph.scores * detections.scores)
