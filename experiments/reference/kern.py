"""A reference implementation of KERN that follows the released code.

It computes every node of every graph, and runs VGG16 at every step.
"""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from experiments.reference.dsr import build_reference_dense, build_reference_vgg
from kern.union_features import compute_pair_masks
from visrel.layers.core import Tensor
from visrel.layers.pairs import compute_union_boxes


class ReferenceGraph(layers.Layer):
    def __init__(self, hidden_dim: int, num_classes: int, num_steps: int = 3) -> None:
        super().__init__()
        self.num_steps = num_steps
        names = (
            "object_proj",
            "update_w",
            "update_u",
            "reset_w",
            "candidate_w",
            "candidate_u",
            "output",
        )
        self.dense = {name: layers.Dense(hidden_dim, name=name) for name in names}
        self.classifier = layers.Dense(num_classes, name="classifier")

    def compute_logits(
        self, initial_states: Tensor, compute_messages: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Propagates and classifies `(num_rows, num_nodes, hidden_dim)` states.

        `compute_messages` maps such states to `(num_rows, num_nodes, 2 * hidden_dim)`.
        """
        dense, (_, node_count, dim) = self.dense, initial_states.shape
        states = initial_states = ops.reshape(initial_states, (-1, dim))
        for _ in range(self.num_steps):
            messages = compute_messages(ops.reshape(states, (-1, node_count, dim)))
            messages = ops.reshape(messages, (-1, 2 * dim))
            update = ops.sigmoid(dense["update_w"](messages) + dense["update_u"](states))
            reset = ops.sigmoid(dense["reset_w"](messages) + dense["update_u"](states))
            candidate = ops.tanh(
                dense["candidate_w"](messages) + dense["candidate_u"](reset * states)
            )
            states = (1 - update) * states + update * candidate
        outputs = ops.relu(dense["output"](ops.concatenate([states, initial_states], axis=1)))
        return self.classifier(ops.reshape(outputs, (-1, node_count * dim)))


class ReferenceObjectGraph(ReferenceGraph):
    """Classifies the `(num_boxes, feature_dim)` features of one image."""

    def call(self, features: Tensor, cooccurrence: Tensor) -> Tensor:
        def compute_messages(states: Tensor) -> Tensor:
            neighbor_sums = ops.sum(states, axis=0, keepdims=True) - states
            adjacency = ops.transpose(cooccurrence)[None], cooccurrence[None]
            return ops.concatenate([ops.matmul(matrix, neighbor_sums) for matrix in adjacency], 2)

        box_states = self.dense["object_proj"](features)[:, None]
        initial_states = ops.tile(box_states, (1, cooccurrence.shape[0], 1))
        return self.compute_logits(initial_states, compute_messages)


class ReferenceRelationGraph(ReferenceGraph):
    """Scores predicates. `prior` has shape `(num_pairs, num_predicates)`."""

    def __init__(self, hidden_dim: int, num_classes: int, num_steps: int = 3) -> None:
        super().__init__(hidden_dim, num_classes, num_steps)
        self.union_proj = layers.Dense(hidden_dim, name="union_proj")

    def call(
        self, features: Tensor, union_features: Tensor, pairs: Tensor, prior: Tensor
    ) -> Tensor:
        def compute_messages(states: Tensor) -> Tensor:
            endpoint_messages = ops.tile(ops.matmul(prior[:, None], states[:, 2:]), (1, 2, 1))
            predicate_messages = prior[..., None] * ops.sum(states[:, :2], axis=1, keepdims=True)
            messages = ops.concatenate([endpoint_messages, predicate_messages], axis=1)
            return ops.tile(messages, (1, 1, 2))

        endpoint_states = tf.gather(self.dense["object_proj"](features), pairs)
        union_states = self.union_proj(union_features)[:, None]
        predicate_states = ops.tile(union_states, (1, prior.shape[1], 1))
        initial_states = ops.concatenate([endpoint_states, predicate_states], axis=1)
        return self.compute_logits(initial_states, compute_messages)


class ReferenceKern(keras.Model):
    """Scores the predicates of a batch whose boxes are concatenated along axis 0.

    Call arguments:
        image_indices: `(num_boxes,)`, the image of each box.
        pairs: `(num_pairs, 2)` indices into the concatenated boxes.
        labels: `(num_boxes,)`. If None, the object graph classifies the boxes.
    """

    def __init__(self, cooccurrence: np.ndarray, prior: np.ndarray, hidden_dim: int = 512) -> None:
        super().__init__()
        self.cooccurrence, self.prior = tf.constant(cooccurrence), tf.constant(prior)
        self.vgg = build_reference_vgg()
        self.object_fc = build_reference_dense()
        self.union_fc = build_reference_dense(output_activation=None)
        self.mask_branch = keras.Sequential(
            [
                layers.Conv2D(256, 7, 2, "same", activation="relu"),
                layers.BatchNormalization(),
                layers.MaxPooling2D(3, 2, "same"),
                layers.Conv2D(512, 3, 1, "same", activation="relu"),
                layers.BatchNormalization(),
            ]
        )
        self.object_graph = ReferenceObjectGraph(hidden_dim, len(cooccurrence))
        self.relation_graph = ReferenceRelationGraph(hidden_dim, prior.shape[-1])

    def call(
        self,
        images: Tensor,
        boxes: Tensor,
        image_indices: Tensor,
        pairs: Tensor,
        labels: Tensor | None = None,
    ) -> Tensor:
        feature_maps = self.vgg(images)

        def align_regions(regions: Tensor, indices: Tensor) -> Tensor:
            corners = tf.gather(regions, [1, 0, 3, 2], axis=1) / 16 / (feature_maps.shape[1] - 1)
            return tf.image.crop_and_resize(feature_maps, corners, indices, (7, 7))

        features = self.object_fc(align_regions(boxes, image_indices))
        pair_boxes = tf.gather(boxes, pairs)
        union_boxes = compute_union_boxes(pair_boxes)
        pooled_unions = align_regions(union_boxes, tf.gather(image_indices, pairs[:, 0]))
        mask_features = self.mask_branch(compute_pair_masks(pair_boxes) - 0.5)
        union_features = self.union_fc(pooled_unions + mask_features)
        if labels is None:
            labels = 1 + tf.argmax(self.object_graph(features, self.cooccurrence)[:, 1:], axis=1)
        prior = tf.gather_nd(self.prior, tf.gather(labels, pairs))
        return self.relation_graph(features, union_features, pairs, prior)
