"""The open-vocabulary model, which revises OWL-ViT's classification of boxes from their context.

It has no weights for any one class. From the paper it takes only the iteration over a region graph.
The messages are the count-based votes of `reasoning.votes`.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from data.sequence import Arrays
from reasoning.config import Options
from reasoning.votes import RELATION_COUNT, compute_votes
from visrel.layers.core import ConstantTable, Tensor

MATCH_COUNT = 12

_register = keras.saving.register_keras_serializable(package="reasoning")


@_register
class TokenPooling(layers.Layer):
    """Combines the logits of the tokens that match each box, with more weight on a higher IoU.

    Call arguments:
        match_ious: `(batch_size, num_boxes, MATCH_COUNT)`.
        match_logits: `(batch_size, num_boxes, MATCH_COUNT, num_classes)`.

    Returns:
        `(batch_size, num_boxes, num_classes)` logits.
    """

    def build(self, match_ious_shape: tuple[int | None, ...]) -> None:
        def add_vector(name: str, values: list[float]) -> keras.Variable:
            return self.add_weight((len(values),), lambda *_, **__: tf.constant(values), name=name)

        self.log_exponents = add_vector("log_exponents", [2.0, 0.7])
        self.coefficients = add_vector("coefficients", [1.0, 0.0, 0.0])

    def call(self, match_ious: Tensor, match_logits: Tensor) -> Tensor:
        log_ious = tf.math.log(match_ious + 1e-3)[..., None]
        narrow, wide = (
            tf.reduce_logsumexp(match_logits + exponent * log_ious, axis=2)
            for exponent in tf.unstack(tf.exp(self.log_exponents))
        )
        mean = tf.reduce_sum(tf.nn.softmax(8 * log_ious, axis=2) * match_logits, axis=2)
        terms = tf.stack([narrow, wide, mean], axis=3)
        return tf.reduce_sum(terms * self.coefficients, axis=3)


@_register
class ContextVoting(layers.Layer):
    """Adds the other boxes' votes to the base logits, for `iteration_count` iterations.

    Call arguments:
        base_logits: `(batch_size, num_boxes, num_classes)`.
        boxes, valid_mask: `(batch_size, num_boxes, 4)` and `(batch_size, num_boxes)`.
        class_ids: `(batch_size, num_classes)` ids in `lifts`. A class with the id -1 has no counts,
            so it neither casts nor receives votes.
        lifts: see `compute_lifts`.

    Returns:
        `(batch_size, num_boxes, 1 + iteration_count, num_classes)`, starting with the base logits.
    """

    def __init__(self, iteration_count: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.iteration_count = iteration_count

    def build(self, base_logits_shape: tuple[int | None, ...]) -> None:
        self.vote_weights = self.add_weight((self.iteration_count,), "zeros", name="vote_weights")

    def call(
        self,
        base_logits: Tensor,
        boxes: Tensor,
        valid_mask: Tensor,
        class_ids: Tensor,
        lifts: Tensor,
    ) -> Tensor:
        lifts = tf.pad(lifts, [(0, 0), (1, 0), (1, 0)], constant_values=1)
        assignment = tf.one_hot(class_ids + 1, lifts.shape[1])
        predictions = [base_logits]
        for weight in tf.unstack(self.vote_weights.value):
            probabilities = tf.nn.softmax(predictions[-1]) @ assignment
            logits = tf.pad(tf.math.log(probabilities + 1e-12), [(0, 0), (0, 0), (1, 0)])
            votes = compute_votes(lifts, boxes, valid_mask, logits)[..., 1:]
            predictions.append(
                base_logits + weight * tf.matmul(votes, assignment, transpose_b=True)
            )
        return tf.stack(predictions, axis=2)


def build_open_model(args: Options, priors: Arrays | None) -> keras.Model:
    """Builds the model. Its outputs are `logits` and `fused`, as in `build_model`.

    The inputs are `boxes` and `real`, as in `build_model`, and the other arguments of
    `TokenPooling` and `ContextVoting`. The number of classes may differ from call to call.
    """
    inputs = {
        "boxes": keras.Input((None, 4), name="boxes"),
        "real": keras.Input((None,), dtype="int32", name="real"),
        "class_ids": keras.Input((None,), dtype="int32", name="class_ids"),
        "match_ious": keras.Input((None, MATCH_COUNT), name="match_ious"),
        "match_logits": keras.Input((None, MATCH_COUNT, None), name="match_logits"),
    }
    valid_mask = inputs["real"] > 0
    base_logits = TokenPooling(name="token_pooling")(inputs["match_ious"], inputs["match_logits"])
    shape = RELATION_COUNT, args.num_objects, args.num_objects
    lifts = ConstantTable.from_array(priors["lifts"] if priors else np.ones(shape, "f"), "lifts")
    logits = ContextVoting(args.rounds or 0, name="context_voting")(
        base_logits, inputs["boxes"], valid_mask, inputs["class_ids"], lifts(valid_mask)
    )
    # The other forms have a background class at index 0.
    logits = keras.ops.pad(logits, [(0, 0), (0, 0), (0, 0), (1, 0)], constant_values=-1e4)
    return keras.Model(inputs, {"logits": logits, "fused": logits[:, :, -1]}, name="head")
