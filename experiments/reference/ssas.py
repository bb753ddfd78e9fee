"""SSAS as released: one image per query, and the shifts of all predicates for every query."""

import keras
from keras import layers, ops

from referring_relationships.config import Options
from visrel.layers.core import Tensor


class ReferenceHead(keras.Model):
    """Computes the `(num_queries, size * size)` subject and object heatmaps.

    Call arguments:
        features: `(num_queries, size, size, channels)`.
        triplets: `(num_queries, 3)` subject, predicate and object ids.
    """

    def __init__(self, args: Options) -> None:
        super().__init__()
        self.args = args
        self.embedding = layers.Embedding(args.num_objects, args.embedding_dim)
        self.subject_dense = layers.Dense(args.hidden_dim, activation="relu")
        self.object_dense = layers.Dense(args.hidden_dim, activation="relu")
        self.shifts = [self._build_conv_stack() for _ in range(args.num_predicates)]
        self.inverse_shifts = [self._build_conv_stack() for _ in range(args.num_predicates)]

    def _build_conv_stack(self) -> list[layers.Conv2D]:
        channel_counts = [self.args.conv_predicate_channels] * (self.args.nb_conv_att_map - 1) + [1]
        kernel_size = self.args.conv_predicate_kernel
        return [
            layers.Conv2D(channels, kernel_size, padding="same", use_bias=False, activation="relu")
            for channels in channel_counts
        ]

    def call(self, features: Tensor, triplets: Tensor) -> list[Tensor]:
        subject_query = self.subject_dense(self.embedding(triplets[:, 0]))
        object_query = self.object_dense(self.embedding(triplets[:, 2]))
        predicate_mask = ops.one_hot(triplets[:, 1], self.args.num_predicates)[:, None, None, :]
        subject_attention = [_compute_attention(features, subject_query)]
        object_attention = [_compute_attention(features, object_query)]
        for _ in range(self.args.iterations):
            shift = _apply_shift(subject_attention[-1], self.shifts, predicate_mask)
            inverse_shift = _apply_shift(object_attention[-1], self.inverse_shifts, predicate_mask)
            object_attention.append(_compute_attention(features * shift, object_query))
            subject_attention.append(_compute_attention(features * inverse_shift, subject_query))
        return [self._compute_heatmap(subject_attention), self._compute_heatmap(object_attention)]

    def _compute_heatmap(self, iterations: list[Tensor]) -> Tensor:
        attention = iterations[-1]
        if self.args.use_internal_loss:
            weights = [self.args.internal_loss_weight**index for index in range(len(iterations))]
            total = sum(weight * term for weight, term in zip(weights, iterations, strict=True))
            attention = total / sum(weights) / len(iterations)
        return ops.tanh(ops.reshape(attention, (ops.shape(attention)[0], -1)))


def _compute_attention(features: Tensor, query: Tensor) -> Tensor:
    return ops.relu(ops.sum(features * query[:, None, None, :], axis=3, keepdims=True))


def _apply_shift(
    attention: Tensor, conv_stacks: list[list[layers.Conv2D]], predicate_mask: Tensor
) -> Tensor:
    outputs = []
    for conv_stack in conv_stacks:
        shifted = attention
        for conv in conv_stack:
            shifted = conv(shifted)
        outputs.append(shifted)
    masked_outputs = ops.concatenate(outputs, axis=3) * predicate_mask
    return ops.tanh(ops.sum(masked_outputs, axis=3, keepdims=True))


def build_reference_backbone(trainable: bool) -> keras.Model:
    """Builds ResNet-50 up to its fourth stage, with random weights and frozen BatchNorm."""
    resnet = keras.applications.ResNet50(include_top=False, weights=None)
    backbone = keras.Model(resnet.input, resnet.get_layer("conv4_block6_out").output)
    for layer in backbone.layers:
        layer.trainable = trainable and not isinstance(layer, layers.BatchNormalization)
    return backbone
