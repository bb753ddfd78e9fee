"""The two gated graph neural networks. Nodes with identical states share one computation."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from visrel.layers.core import Packing, Tensor
from visrel.layers.fast_ops import apply_linear
from visrel.layers.pairs import gather_endpoints

type _Shape = tuple[int, ...]
type _Broadcast = Callable[[Tensor], Tensor]
"""Copies a value that several nodes share to each of those nodes."""

_register = keras.saving.register_keras_serializable(package="kern")


def create_pytorch_initializers(fan_in: int) -> dict[str, keras.Initializer]:
    """Returns PyTorch's default kernel and bias initializers, as keyword arguments for a layer."""
    limit = fan_in**-0.5
    names = "kernel_initializer", "bias_initializer"
    return {name: keras.initializers.RandomUniform(-limit, limit) for name in names}


class GatedGraph(keras.layers.Layer):
    """Updates node states `num_steps` times, and classifies the outputs of all nodes together.

    Args:
        untied_reset: whether the reset gate has its own recurrent kernel. The released code uses
            the update gate's recurrent kernel in both gates.
    """

    def __init__(
        self, hidden_dim: int, output_dim: int, num_steps: int, untied_reset: bool, **kwargs: Any
    ) -> None:
        # Routing tables stay in float32 at any precision, so that distinct priors stay distinct.
        super().__init__(**kwargs | {"autocast": False})
        self.hidden_dim = hidden_dim
        self.output_dim = output_dim
        self.num_steps = num_steps
        self.untied_reset = untied_reset

    def _build_dense(self, name: str, input_dim: int, units: int) -> keras.layers.Dense:
        layer = keras.layers.Dense(
            units, name=name, dtype=self.dtype_policy, **create_pytorch_initializers(input_dim)
        )
        layer.build((None, input_dim))
        return layer

    def _build_graph(self, feature_dim: int, node_count: int, class_count: int) -> None:
        dim = self.hidden_dim
        self.object_proj = self._build_dense("object_proj", feature_dim, dim)
        self.gates = [
            self._build_dense(f"{gate}_w", 2 * dim, dim)
            for gate in ("update", "reset", "candidate")
        ]
        self.update_u = self._build_dense("update_u", dim, dim)
        self.reset_u = self._build_dense("reset_u", dim, dim) if self.untied_reset else None
        self.candidate_u = self._build_dense("candidate_u", dim, dim)
        self.readout = self._build_dense("output", 2 * dim, self.output_dim)
        initializers = create_pytorch_initializers(node_count * self.output_dim)
        self.classifier_kernel = self.add_weight(
            (node_count, self.output_dim, class_count),
            initializers["kernel_initializer"],
            name="classifier_kernel",
        )
        self.classifier_bias = self.add_weight(
            (class_count,), initializers["bias_initializer"], name="classifier_bias"
        )

    def _update_states(
        self, states: Tensor, gate_inputs: Sequence[Tensor], broadcast: _Broadcast = lambda x: x
    ) -> Tensor:
        """Applies one GRU step. `gate_inputs` are the messages times each kernel of `gates`."""
        update_w, reset_w, candidate_w = self.gates
        recurrent = ops.add(apply_linear(states, self.update_u.kernel), self.update_u.bias)
        update = ops.sigmoid(gate_inputs[0] + broadcast(ops.add(recurrent, update_w.bias)))
        if self.reset_u:
            recurrent = ops.add(apply_linear(states, self.reset_u.kernel), self.reset_u.bias)
        reset = ops.sigmoid(gate_inputs[1] + broadcast(ops.add(recurrent, reset_w.bias)))
        states = broadcast(states)
        candidate = gate_inputs[2] + apply_linear(reset * states, self.candidate_u.kernel)
        candidate = ops.tanh(candidate + ops.add(candidate_w.bias, self.candidate_u.bias))
        return states + update * (candidate - states)

    def _compute_node_outputs(
        self, states: Tensor, initial_states: Tensor, broadcast: _Broadcast = lambda x: x
    ) -> Tensor:
        state_kernel, initial_kernel = ops.split(self.readout.kernel, 2)
        initial_term = ops.add(apply_linear(initial_states, initial_kernel), self.readout.bias)
        return ops.relu(apply_linear(states, state_kernel) + broadcast(initial_term))

    def _compute_logits(self, node_outputs: Tensor) -> Tensor:
        """Maps `(num_rows, num_nodes, output_dim)` to `(num_rows, num_classes)` float32 logits."""
        node_count, dim, class_count = self.classifier_kernel.shape
        kernel = ops.reshape(self.classifier_kernel, (node_count * dim, class_count))
        logits = ops.matmul(ops.reshape(node_outputs, (-1, node_count * dim)), kernel)
        return ops.cast(ops.add(logits, self.classifier_bias), "float32")


@_register
class ObjectGraph(GatedGraph):
    """Classifies boxes. A box has one node per class, which receives messages from other boxes.

    Call arguments:
        features: `(batch_size, num_boxes, feature_dim)`.
        is_valid: `(batch_size, num_boxes)` booleans; False marks padding.
        cooccurrence: `(num_classes, num_classes)`; class 0 is the background.

    Returns:
        `(batch_size, num_boxes, num_classes)` logits.
    """

    def build(
        self, features_shape: _Shape, is_valid_shape: _Shape, cooccurrence_shape: _Shape
    ) -> None:
        self._build_graph(features_shape[-1], *cooccurrence_shape)

    def call(self, features: Tensor, is_valid: Tensor, cooccurrence: Tensor) -> Tensor:
        packing = Packing(is_valid)
        adjacency = ops.cast(
            ops.stack([ops.transpose(cooccurrence), cooccurrence]), self.compute_dtype
        )
        # All nodes of a box have the same initial state, so the first step stores it only once.
        states = initial_states = self.object_proj(packing.pack(features))[:, None]
        for step in range(self.num_steps):
            batch_size = tf.shape(is_valid)[0]
            image_sums = tf.math.unsorted_segment_sum(states, packing.image_indices, batch_size)
            neighbor_sums = tf.gather(image_sums, packing.image_indices) - states
            if step:
                messages = ops.concatenate(
                    [ops.matmul(matrix[None], neighbor_sums) for matrix in ops.unstack(adjacency)],
                    axis=2,
                )
                gate_inputs = [apply_linear(messages, gate.kernel) for gate in self.gates]
            else:
                degrees = ops.transpose(ops.sum(adjacency, axis=2))[None]
                kernel_halves = [ops.split(gate.kernel, 2) for gate in self.gates]
                gate_inputs = [
                    ops.matmul(
                        degrees,
                        ops.concatenate([apply_linear(neighbor_sums, half) for half in halves], 1),
                    )
                    for halves in kernel_halves
                ]
            states = self._update_states(states, gate_inputs)
        node_outputs = self._compute_node_outputs(states, initial_states)
        return packing.unpack(self._compute_logits(node_outputs))

    def compute_output_spec(
        self, features: Tensor, is_valid: Tensor, cooccurrence: Tensor
    ) -> keras.KerasTensor:
        return keras.KerasTensor((*is_valid.shape, cooccurrence.shape[0]))


class _UniquePredicateNodes:
    """One predicate node per distinct value in each row of a `(num_pairs, num_predicates)` prior.

    Attributes:
        pair_indices: `(num_nodes,)`, the pair of each node.
        node_indices: `(num_pairs, num_predicates)`, the node that represents each predicate.
        prior: `(num_nodes, 1)`, the prior of each node.
        total_prior: `(num_nodes, 1)`, the sum of the priors of the predicates that it represents.
    """

    def __init__(self, prior: Tensor, dtype: str) -> None:
        first_equal_ids = tf.argmax(
            prior[:, :, None] == prior[:, None], axis=2, output_type=tf.int32
        )
        is_first = first_equal_ids == tf.range(prior.shape[1])
        flat_node_indices = tf.cumsum(tf.reshape(tf.cast(is_first, tf.int32), (-1,))) - 1
        prior_indices = tf.where(is_first)
        self.pair_indices = prior_indices[:, 0]
        self.node_indices = tf.gather(
            tf.reshape(flat_node_indices, tf.shape(prior)), first_equal_ids, batch_dims=1
        )
        totals = tf.math.unsorted_segment_sum(prior, self.node_indices, tf.size(self.pair_indices))
        self.prior = tf.cast(tf.gather_nd(prior, prior_indices), dtype)[:, None]
        self.total_prior = tf.cast(totals, dtype)[:, None]

    def broadcast_to_nodes(self, pair_values: Tensor) -> Tensor:
        return tf.gather(pair_values, self.pair_indices)


@_register
class PriorLookup(keras.layers.Layer):
    """Returns the `(batch_size, num_pairs, num_predicates)` prior of each pair's two classes.

    Call arguments:
        labels: `(batch_size, num_boxes)` class ids; 0 is the background.
        pairs: `(batch_size, num_pairs, 2)` box indices; -1 marks padding.
        index, rows: the arrays of a `PairTable`.
    """

    def call(self, labels: Tensor, pairs: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        pair_labels = tf.maximum(gather_endpoints(labels, pairs), 0)
        return tf.gather(rows, tf.cast(tf.gather_nd(index, pair_labels), tf.int32))


@_register
class RelationGraph(GatedGraph):
    """Scores the predicates of each pair.

    A pair has one node per predicate and two endpoint nodes, for its subject and its object. Each
    predicate node exchanges messages with the endpoint nodes, weighted by its prior.

    Call arguments:
        object_features: `(batch_size, num_boxes, feature_dim)`.
        union_features: `(batch_size, num_pairs, feature_dim)`.
        pairs: `(batch_size, num_pairs, 2)` box indices; -1 marks padding.
        prior: `(batch_size, num_pairs, num_predicates)`; predicate 0 is the background.

    Returns:
        `(batch_size, num_pairs, num_predicates)` logits.
    """

    def build(
        self, object_features_shape: _Shape, union_features_shape: _Shape, prior_shape: _Shape
    ) -> None:
        predicate_count = prior_shape[-1]
        self._build_graph(object_features_shape[-1], 2 + predicate_count, predicate_count)
        self.union_proj = self._build_dense("union_proj", union_features_shape[-1], self.hidden_dim)

    def call(
        self,
        object_features: Tensor,
        union_features: Tensor,
        pairs: Tensor,
        prior: Tensor,
    ) -> Tensor:
        packing = Packing(pairs[..., 0] >= 0)
        nodes = _UniquePredicateNodes(packing.pack(prior), self.compute_dtype)
        broadcast = nodes.broadcast_to_nodes
        box_states = self.object_proj(object_features)
        endpoint_states = initial_endpoints = packing.pack(gather_endpoints(box_states, pairs))
        # All predicate nodes of a pair have the same initial state, which is stored only once.
        states = initial_states = self.union_proj(packing.pack(union_features))
        # A message is the same vector concatenated twice, so each kernel's halves can be summed.
        kernels = [ops.add(*ops.split(gate.kernel, 2)) for gate in self.gates]
        for step in range(self.num_steps):
            weighted_states = nodes.total_prior * (states if step else broadcast(states))
            endpoint_messages = tf.math.unsorted_segment_sum(
                weighted_states, nodes.pair_indices, tf.shape(endpoint_states)[0]
            )
            endpoint_sums = ops.sum(endpoint_states, axis=1)
            gate_inputs = [
                nodes.prior * broadcast(apply_linear(endpoint_sums, kernel)) for kernel in kernels
            ]
            if step:
                states = self._update_states(states, gate_inputs)
            else:
                states = self._update_states(states, gate_inputs, broadcast)
            gate_inputs = [apply_linear(endpoint_messages, kernel)[:, None] for kernel in kernels]
            endpoint_states = self._update_states(endpoint_states, gate_inputs)
        unique_outputs = self._compute_node_outputs(states, initial_states, broadcast)
        predicate_outputs = tf.gather(unique_outputs, nodes.node_indices)
        endpoint_outputs = self._compute_node_outputs(endpoint_states, initial_endpoints)
        node_outputs = ops.concatenate([endpoint_outputs, predicate_outputs], axis=1)
        return packing.unpack(self._compute_logits(node_outputs))

    def compute_output_spec(
        self,
        object_features: Tensor,
        union_features: Tensor,
        pairs: Tensor,
        prior: Tensor,
    ) -> keras.KerasTensor:
        return keras.KerasTensor((*pairs.shape[:2], prior.shape[-1]))
