"""The `box-pairs` model, which locates a query by choosing among OWL-ViT's boxes.

It is not in the paper. Each entity has a few candidate boxes. A frozen relationship network, taken
from a DSR run, scores the query's predicate for every pair of candidates. The pairs are weighted by
that score and by their boxes' scores, and the weighted boxes are rasterized into heatmaps.
"""

from typing import Any

import keras
import tensorflow as tf
from keras import layers, ops

from referring_relationships.config import Options
from visrel.layers.core import Tensor
from visrel.layers.pair_geometry import compute_extended_geometry
from visrel.layers.pairs import Pack, Unpack

CANDIDATE_COUNT = 12
VECTOR_DIM = 384

# The heatmap is 0.5 at this coverage. Under uncertainty, a larger mask has a better expected IoU.
_MIN_COVERAGE = 0.3
# Selected for IoU on validation data. Cross-entropy prefers 0.6, which costs over 2 points.
_BOX_SCORE_EXPONENT = 1.5

_register = keras.saving.register_keras_serializable(package="referring_relationships")


@_register
class CandidateGeometry(layers.Layer):
    """Maps `(num_queries, 2, K, 4)` boxes and their `(num_queries, 2)` image sizes to features.

    The result has shape `(num_queries, K, K, 45)`, by subject and then object candidate.
    """

    def call(self, boxes: Tensor, image_sizes: Tensor) -> Tensor:
        count = boxes.shape[2]
        subjects, objects = tf.repeat(boxes[:, 0], count, 1), tf.tile(boxes[:, 1], (1, count, 1))
        pair_boxes = tf.reshape(tf.stack([subjects, objects], axis=2), (-1, 2, 4))
        features = compute_extended_geometry(pair_boxes, tf.repeat(image_sizes, count**2, axis=0))
        return tf.reshape(features, (-1, count, count, features.shape[-1]))


@_register
class PairWeighting(layers.Layer):
    """Weights each pair by the probabilities of its two boxes and of the predicate.

    Call arguments:
        box_scores: `(num_queries, 2, K)` detection probabilities.
        predicate_logits: `(num_queries, K, K, num_predicates)`.
        predicates: `(num_queries,)` ids.

    Returns:
        `(num_queries, 2, K)`: the probability that each candidate is the subject, or the object.
    """

    def call(self, box_scores: Tensor, predicate_logits: Tensor, predicates: Tensor) -> Tensor:
        is_queried = tf.one_hot(predicates, predicate_logits.shape[-1])[:, None, None]
        log_scores = _BOX_SCORE_EXPONENT * tf.math.log(tf.maximum(box_scores, 1e-8))
        logits = tf.math.log_sigmoid(tf.reduce_sum(predicate_logits * is_queried, axis=3))
        logits += log_scores[:, 0, :, None] + log_scores[:, 1, None]
        weights = tf.exp(logits - tf.reduce_logsumexp(logits, axis=(1, 2), keepdims=True))
        return tf.stack([tf.reduce_sum(weights, axis=2), tf.reduce_sum(weights, axis=1)], axis=1)


@_register
class BoxRasterizer(layers.Layer):
    """Sums weighted boxes into `(num_queries, 2, size * size)` heatmaps.

    Call arguments:
        boxes, weights: `(num_queries, 2, K, 4)` and `(num_queries, 2, K)`.
        image_sizes: `(num_queries, 2)` width and height.
    """

    def __init__(self, size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.size = size

    def build(self, boxes_shape: tuple[int | None, ...]) -> None:
        # Training calibrates the heatmap's values, and cannot move its 0.5 contour.
        self.log_slope = self.add_weight((), keras.initializers.Constant(2.0), name="log_slope")

    def call(self, boxes: Tensor, weights: Tensor, image_sizes: Tensor) -> Tensor:
        cell_boxes = tf.floor(boxes * self.size / tf.tile(image_sizes, (1, 2))[:, None, None])
        x1, y1, x2, y2 = tf.unstack(cell_boxes[..., None], axis=3)
        cells = tf.range(self.size, dtype=tf.float32)
        rows = tf.where((y1 <= cells) & (cells <= y2), weights[..., None], 0)
        columns = tf.cast((x1 <= cells) & (cells <= x2), tf.float32)
        coverage = tf.reshape(tf.matmul(rows, columns, transpose_a=True), (-1, 2, self.size**2))
        return tf.sigmoid(tf.exp(self.log_slope) * (coverage - _MIN_COVERAGE))


def build_box_pair_model(args: Options) -> keras.Model:
    """Builds the model. `K` is `CANDIDATE_COUNT`, and axis 2 is subject and then object.

    Inputs:
        boxes, box_scores: `(batch_size, num_queries, 2, K, 4)` pixels, and their probabilities.
        vectors: `(batch_size, num_queries, 2, 384)` MiniLM vectors of the entity names.
        sizes: `(batch_size, num_queries, 2)` image width and height.
        predicates: `(batch_size, num_queries)` int32 ids; -1 is padding.

    Outputs:
        subject, object: `(batch_size, num_queries, size * size)` heatmaps.
        box_weights: `(batch_size, num_queries, 2, K)`, from `PairWeighting`.
    """
    shapes = {
        "boxes": (2, CANDIDATE_COUNT, 4),
        "box_scores": (2, CANDIDATE_COUNT),
        "vectors": (2, VECTOR_DIM),
        "sizes": (2,),
    }
    inputs = {name: keras.Input((None, *shape), name=name) for name, shape in shapes.items()}
    inputs["predicates"] = keras.Input((None,), dtype="int32", name="predicates")
    valid_mask = inputs["predicates"] >= 0
    boxes, box_scores, vectors, sizes, predicates = (
        Pack()(tensor, valid_mask) for tensor in inputs.values()
    )

    def create_frozen_layer(name: str) -> layers.Dense:
        """The names are those in a DSR checkpoint."""
        if name == "score":
            return layers.Dense(args.num_predicates, name=name, trainable=False)
        return layers.Dense(args.embedding_dim, "relu", name=name, trainable=False)

    geometry = CandidateGeometry()(boxes, sizes)
    location = create_frozen_layer("location")(geometry)
    semantic = create_frozen_layer("semantic")(layers.Flatten()(vectors))
    semantic = ops.tile(semantic[:, None, None], (1, CANDIDATE_COUNT, CANDIDATE_COUNT, 1))
    fused = create_frozen_layer("fusion")(ops.concatenate([location, semantic], axis=3))
    predicate_logits = create_frozen_layer("score")(fused)

    weights = PairWeighting(name="pair_weighting")(box_scores, predicate_logits, predicates)
    heatmaps = BoxRasterizer(args.heatmap_size, name="rasterizer")(boxes, weights, sizes)
    outputs = {"subject": heatmaps[:, 0], "object": heatmaps[:, 1], "box_weights": weights}
    outputs = {name: Unpack()(rows, valid_mask) for name, rows in outputs.items()}
    return keras.Model(inputs, outputs, name="head")
