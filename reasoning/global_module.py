"""The global module: message passing on a region, an assignment and a knowledge graph."""

from typing import Any

import numpy as np
import tensorflow as tf
from keras import layers, ops

from data.sequence import Arrays
from reasoning.config import Options
from reasoning.module import ReasoningModule
from reasoning.regions import compute_neighbor_mask, compute_relative_offsets
from visrel.detector.geometry import compute_pairwise_iou
from visrel.layers.core import Packing, Tensor

REGION_EDGE_TYPES = ("left", "right", "above", "below", "overlap")

type _Projections = dict[str, layers.Dense]
"""The linear maps of one graph layer, by name."""


def compute_region_edges(boxes: Tensor, valid_mask: Tensor, bandwidth: float) -> Tensor:
    """Returns `(batch_size, num_receivers, num_edge_types, num_senders)` weights between boxes.

    A sender has one direction: that of the axis along which its center is farthest from the
    receiver's. A receiver's weights of one type are normalized if they sum to more than 1, so
    that the message does not grow with the number of neighbors.
    """
    dx, dy, is_horizontal = compute_relative_offsets(boxes[:, :, None], boxes[:, None])
    proximity = tf.exp(-tf.sqrt(dx**2 + dy**2) / bandwidth)
    direction_masks = (
        is_horizontal & (dx < 0),
        is_horizontal & (dx > 0),
        ~is_horizontal & (dy < 0),
        ~is_horizontal & (dy > 0),
    )
    edges = [tf.where(mask, proximity, 0.0) for mask in direction_masks]
    edges.append(compute_pairwise_iou(boxes, boxes))
    edges = tf.where(compute_neighbor_mask(valid_mask)[:, :, None], tf.stack(edges, axis=2), 0.0)
    return edges / tf.maximum(tf.reduce_sum(edges, axis=3, keepdims=True), 1)


class GlobalModule(ReasoningModule):
    """Has a `(num_regions, graph_dim)` memory. `num_regions` counts a batch's valid boxes.

    Args:
        cross_dim: the size of the cross-fed features, or 0 if there are none.
        priors: the class vectors and edges of `reasoning.knowledge`.
    """

    def __init__(
        self, options: Options, pooled_dim: int, cross_dim: int, priors: Arrays, **kwargs: Any
    ) -> None:
        super().__init__(options, **kwargs)
        dim, class_count = options.graph_dim or 0, options.num_objects + 1
        self._class_vectors = np.pad(priors["class_vectors"], [(1, 0), (0, 0)])
        self._edge_type_count = type_count = len(priors["edge_kinds"])
        edge_types, receivers, senders = priors["edges"].T.astype(np.int64)
        self._edge_indices = np.stack([(receivers + 1) * type_count + edge_types, senders + 1], 1)
        self._edge_weights = priors["edge_weights"]

        def build_glorot_dense(
            name: str, input_dim: int, output_dim: int = dim, use_bias: bool = False
        ) -> layers.Dense:
            return self.build_dense(name, input_dim, output_dim, "glorot_uniform", use_bias)

        self.fuse_features = build_glorot_dense("fuse_features", pooled_dim, use_bias=True)
        self.fuse_logits = self.build_dense("fuse_logits", class_count, dim, use_bias=False)
        self.fuse_cross_features = (
            self.build_dense("fuse_fed", cross_dim, dim, use_bias=False) if cross_dim else None
        )
        self.gates = build_glorot_dense("gates", 2 * dim, 2 * dim, use_bias=True)
        self.candidate = build_glorot_dense("candidate", 2 * dim, use_bias=True)
        input_dims = {"region_edges": len(REGION_EDGE_TYPES) * dim} if options.spatial_path else {}
        if options.semantic_path:
            input_dims |= {"to_classes": dim, "classes": options.vector_dim, "to_regions": dim}
            input_dims |= {"class_edges": type_count * dim} if type_count else {}
        self.graph_layers = [
            {name: build_glorot_dense(f"{name}{depth}", size) for name, size in input_dims.items()}
            for depth in range(1, options.graph_layers + 1)
            if input_dims
        ]
        self.add_readout(dim)

    def update_memory(
        self, memory: Tensor, features: Tensor, logits: Tensor, cross_features: Tensor | None = None
    ) -> Tensor:
        """Applies one GRU step. `features` is `fuse_features` of the regions' pooled features."""
        feedback = self.fuse_logits(logits)
        if self.fuse_cross_features and cross_features is not None:
            feedback += self.fuse_cross_features(cross_features)
        inputs = ops.relu(features + feedback)
        gates = ops.sigmoid(self.gates(ops.concatenate([inputs, memory], 1)))
        reset, update = ops.split(gates, 2, 1)
        candidate = ops.relu(self.candidate(ops.concatenate([inputs, reset * memory], 1)))
        return update * memory + (1 - update) * candidate

    def propagate_messages(
        self, memory: Tensor, logits: Tensor, edges: Tensor, packing: Packing
    ) -> Tensor:
        """Returns `(num_regions, graph_dim)` features. `logits` assign regions to classes."""
        states = packing.unpack(memory)
        assignment = ops.cast(packing.unpack(ops.softmax(logits)), states.dtype)
        edges = ops.cast(edges, states.dtype)
        for projections in self.graph_layers:
            messages = []
            if self.options.spatial_path:
                messages.append(self._compute_spatial_messages(projections, states, edges))
            if self.options.semantic_path:
                messages.append(self._compute_semantic_messages(projections, states, assignment))
            states += ops.relu(sum(messages))
        return packing.pack(states)

    def _compute_spatial_messages(
        self, projections: _Projections, states: Tensor, edges: Tensor
    ) -> Tensor:
        batch_size, box_count, dim = ops.shape(states)
        type_count = len(REGION_EDGE_TYPES)
        adjacency = ops.reshape(edges, (batch_size, box_count * type_count, box_count))
        messages = ops.reshape(
            ops.matmul(adjacency, states), (batch_size, box_count, type_count * dim)
        )
        return projections["region_edges"](messages)

    def _compute_semantic_messages(
        self, projections: _Projections, states: Tensor, assignment: Tensor
    ) -> Tensor:
        # A class to which many regions are assigned receives their mean, not their sum.
        weights = assignment / ops.maximum(ops.sum(assignment, axis=1, keepdims=True), 1)
        messages = tf.matmul(weights, projections["to_classes"](states), transpose_a=True)
        class_vectors = ops.convert_to_tensor(self._class_vectors)
        class_states = ops.relu(messages + projections["classes"](class_vectors))
        if self._edge_type_count:
            class_states = projections["class_edges"](self._aggregate_class_states(class_states))
        return ops.relu(projections["to_regions"](ops.matmul(assignment, class_states)))

    def _aggregate_class_states(self, class_states: Tensor) -> Tensor:
        """Sums `(batch_size, num_classes, dim)` states over the incoming edges of each type.

        Returns `(batch_size, num_classes, num_edge_types * dim)`.
        """
        _, class_count, dim = class_states.shape
        type_count = self._edge_type_count
        adjacency = tf.SparseTensor(
            self._edge_indices, self._edge_weights, (class_count * type_count, class_count)
        )
        class_major = ops.transpose(ops.cast(class_states, "float32"), (1, 0, 2))
        sums = tf.sparse.sparse_dense_matmul(adjacency, ops.reshape(class_major, (class_count, -1)))
        sums = ops.transpose(ops.reshape(sums, (class_count, type_count, -1, dim)), (2, 0, 1, 3))
        return ops.cast(ops.reshape(sums, (-1, class_count, type_count * dim)), class_states.dtype)
