import keras
import numpy as np
import pytest
import tensorflow as tf

from data.boxes import compute_iou
from data.errors import InputError
from data.scene import Scene
from data.store import Store, write_store
from data.vocabulary import LabelMap, Vocabulary
from experiments.reference.reasoning import ReferenceLocalModule, crop_reference_regions
from reasoning import Options, knowledge
from reasoning.global_module import GlobalModule, compute_region_edges
from reasoning.layers import Reasoner
from reasoning.losses import build_losses, compute_iteration_loss
from reasoning.metrics import RegionScores
from reasoning.model import build_head
from reasoning.regions import Regions
from visrel.layers.core import Packing
from visrel.metrics.average_precision import compute_average_precision

SMALL_FLAGS = {"num_objects": 4, "memory_dim": 5, "fc_dim": 6, "vector_dim": 3, "init_height": 3}


def generate_boxes(rng, box_count, image_size=(130, 90)):
    corners = np.sort(rng.uniform(0, image_size, (box_count, 2, 2)), axis=1)
    return corners.reshape(box_count, 4).astype(np.float32)


def generate_priors(rng):
    graph = {
        edge_type: {(a, b): rng.random() for a, b in rng.integers(0, 4, (5, 2))}
        for edge_type in "xy"
    }
    lifts = rng.uniform(0.2, 3, (6, 4, 4)).astype(np.float32)
    class_vectors = rng.normal(size=(4, 3)).astype(np.float32)
    return knowledge.convert_to_priors([graph], class_vectors) | {"lifts": lifts}


def randomize_weights(layer, rng):
    for weight in layer.weights:
        weight.assign(rng.normal(0, 1 / np.sqrt(np.prod(weight.shape[:-1])), weight.shape))


def apply_relu(values):
    return np.maximum(values, 0)


def compute_reference_region_edges(boxes):
    box_count = len(boxes)
    edges = np.zeros((5, box_count, box_count))
    for i, j in np.argwhere(~np.eye(box_count, dtype=bool)):
        dx, dy = (boxes[j, :2] + boxes[j, 2:] - boxes[i, :2] - boxes[i, 2:]) / 2
        direction = int(dx > 0) if abs(dx) >= abs(dy) else 2 + int(dy > 0)
        edges[direction, i, j] = np.exp(-np.hypot(dx, dy) / 50)
        edges[4, i, j] = compute_iou(boxes[i], boxes[j])
    return edges / np.maximum(edges.sum(axis=2, keepdims=True), 1)


def apply_reference_graph_layer(kernels, states, assignment, edges, priors):
    """Computes G = relu(G_sp + relu(A_cr G_sem W_cr)), one edge at a time."""
    (box_count, dim), class_count = states.shape, assignment.shape[1]
    spatial_messages = np.zeros_like(states)
    region_kernels = kernels["region_edges"].reshape(5, dim, -1)
    for edge_type, i, j in np.ndindex(5, box_count, box_count):
        spatial_messages[i] += edges[edge_type, i, j] * states[j] @ region_kernels[edge_type]
    class_states = np.zeros((class_count, dim))
    class_states[1:] = priors["class_vectors"] @ kernels["classes"]
    for label, region in np.ndindex(class_count, box_count):
        weight = assignment[region, label] / max(assignment[:, label].sum(), 1)
        class_states[label] += weight * states[region] @ kernels["to_classes"]
    class_messages = np.zeros_like(class_states)
    class_kernels = kernels["class_edges"].reshape(2, dim, -1)
    for edge, weight in zip(priors["edges"], priors["edge_weights"], strict=True):
        edge_type, receiver, sender = edge
        sender_state = apply_relu(class_states[sender + 1])
        class_messages[receiver + 1] += weight * sender_state @ class_kernels[edge_type]
    semantic_messages = np.zeros_like(states)
    for region, label in np.ndindex(box_count, class_count):
        weight = assignment[region, label]
        semantic_messages[region] += weight * class_messages[label] @ kernels["to_regions"]
    return apply_relu(spatial_messages + apply_relu(semantic_messages))


@pytest.mark.parametrize("seed", range(3))
def test_global_module_matches_per_edge_reference(seed):
    rng = np.random.default_rng(seed)
    priors, boxes = generate_priors(rng), generate_boxes(rng, 9)
    module = GlobalModule(Options.of(**SMALL_FLAGS), 5, 0, priors)
    randomize_weights(module, rng)
    memory, features, logits = rng.normal(size=(3, 9, 5)).astype(np.float32)

    inputs = apply_relu(features + logits @ module.fuse_logits.kernel.numpy())
    gate_kernel, gate_bias = module.gates.get_weights()
    candidate_kernel, candidate_bias = module.candidate.get_weights()
    gates = 1 / (1 + np.exp(-np.hstack([inputs, memory]) @ gate_kernel - gate_bias))
    reset, update = np.split(gates, 2, 1)
    candidate = apply_relu(np.hstack([inputs, reset * memory]) @ candidate_kernel + candidate_bias)
    expected = update * memory + (1 - update) * candidate
    updated_memory = module.update_memory(memory, features, logits)
    np.testing.assert_allclose(updated_memory, expected, atol=1e-5)

    assignment = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    for projections in module.graph_layers:
        kernels = {name: layer.kernel.numpy() for name, layer in projections.items()}
        expected = expected + apply_reference_graph_layer(
            kernels, expected, assignment, compute_reference_region_edges(boxes), priors
        )
    valid_mask = tf.ones((1, 9), bool)
    edges = compute_region_edges(boxes[None], valid_mask, 50)
    actual = module.propagate_messages(updated_memory, logits, edges, Packing(valid_mask))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "flags",
    [
        {"form": "local"},
        {"form": "global", "semantic_path": False, "graph_memory": False, "residual": True},
        {"form": "full", "votes": 1},
        {"form": "full", "cross_feed": False, "spatial_path": False, "attention": False},
    ],
)
def test_head_is_permutation_equivariant_and_ignores_padding(flags):
    rng = np.random.default_rng(0)
    options = Options.of(**SMALL_FLAGS, **flags, rounds=2, crop_size=3)
    head = build_head(options, 7, 2, generate_priors(rng))
    randomize_weights(head, rng)
    row_inputs = {
        "boxes": generate_boxes(rng, 5),
        "pooled": rng.random((5, 7), np.float32),
        "crops": rng.random((5, 3, 3, 2), np.float32),
    }

    def call_head(batch):
        return head({name: batch[name] for name in head.input})

    unpadded_outputs = call_head(
        {name: rows[None] for name, rows in row_inputs.items()}
        | {"real": np.ones((1, 5), "i"), "grid": np.array([[6, 9]])}
    )
    # The rows are permuted and padded with nonzero values. The second image has a larger grid.
    order = np.array([3, 0, 4, 1, 2])
    batch = {
        name: np.stack([np.concatenate([rows[order], rows[:2] + 1])] * 2)
        for name, rows in row_inputs.items()
    }
    validity = np.array([[1] * 5 + [-1] * 2, [1] * 7], np.int32)
    padded_outputs = call_head(batch | {"real": validity, "grid": np.array([[6, 9], [8, 12]])})
    assert unpadded_outputs["logits"].shape[2] == len(options.prediction_names)
    for name, expected in unpadded_outputs.items():
        actual = padded_outputs[name][0, :5]
        np.testing.assert_allclose(actual, expected.numpy()[0, order], atol=2e-4)


def test_local_module_loss_matches_reference_implementation():
    rng = np.random.default_rng(0)
    options = Options.of(**SMALL_FLAGS, form="local")
    feature_map, base_logits = rng.random((6, 9, 2), np.float32), rng.random((5, 5), np.float32)
    boxes, labels = generate_boxes(rng, 5), rng.integers(1, 5, 5)
    reference = ReferenceLocalModule(options)
    reasoner = Reasoner(options, 1, 2, knowledge.create_edgeless_priors(options))
    reference(feature_map, boxes, base_logits, labels)
    randomize_weights(reasoner, rng)
    reasoner_weights = {weight.path.partition("local/")[2]: weight for weight in reasoner.weights}
    for weight in reference.weights:
        weight.assign(reasoner_weights[weight.path.partition("/")[2]])
    geometry = boxes[None], np.ones((1, 5), bool), np.array([[6, 9]], np.int32)
    crops = crop_reference_regions(feature_map[None], boxes)
    logits, _, fused = reasoner(base_logits, base_logits, *geometry, crops=crops)
    outputs = {"logits": logits[None], "fused": fused[None]}
    actual = sum(
        np.mean(compute_loss(labels[None], outputs[name]))
        for name, compute_loss in build_losses(options).items()
    )
    expected = float(reference(feature_map, boxes, base_logits, labels))
    assert actual == pytest.approx(expected, rel=1e-4)


def test_only_fractional_paste_writes_a_box_between_cell_centers():
    boxes = tf.constant([[[1.2, 0.1, 1.8, 0.4]]])
    valid_mask, grid, patches = tf.constant([[True]]), tf.constant([[2, 4]]), tf.ones((1, 2, 2, 1))
    pasted = [
        Regions(boxes, valid_mask, grid, 2, fractional).paste_mean(patches)[0, ..., 0]
        for fractional in (False, True)
    ]
    np.testing.assert_allclose(pasted, [np.zeros((2, 4)), [[0, 1, 1, 0], [0, 0, 0, 0]]], atol=1e-6)


def test_full_form_loss_sums_all_iterations_of_both_modules():
    # The probability of the ground-truth class, out of two, for each region and prediction.
    probabilities = np.array([[0.9, 0.2, 0.5, 0.5, 0.5], [0.2, 0.9, 0.1, 0.25, 0.8]], np.float32)
    logits = np.log(np.stack([1 - probabilities, probabilities], axis=2))[None]
    loss = keras.ops.mean(compute_iteration_loss(Options.of(rounds=2), np.ones((1, 2)), logits))
    weights = np.maximum(1 - probabilities[:, [0, 0, 1, 2]], 0.5)
    base_loss = -np.log(probabilities[:, 0]).mean()
    expected = base_loss - (weights / weights.sum(0) * np.log(probabilities[:, 1:])).sum()
    assert float(loss) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_streamed_class_ap_matches_in_memory_sort(seed, monkeypatch):
    monkeypatch.setattr("reasoning.metrics._VALUES_PER_BLOCK", 1)
    rng = np.random.default_rng(seed)
    probabilities, labels = rng.random((700, 2, 4), np.float32), rng.integers(0, 3, 700)
    scores = RegionScores(2, 4)
    scores.update_state(probabilities, labels)
    for index, metrics in enumerate(scores.compute_detailed_metrics()):
        ranked_hits = [
            labels[np.argsort(-probabilities[:, index, label])] == label for label in range(3)
        ]
        assert metrics["per_class_ap"] == pytest.approx(
            [compute_average_precision(hits, hits.sum()) for hits in ranked_hits]
        )


def test_ade20k_graph_has_four_edge_types_and_their_inverses(tmp_path):
    vocabulary = Vocabulary.from_names(
        ["car", "wheel", "wheels", "vehicle", "left arm", "right arm"], ["part of"]
    )
    scene = Scene.from_lists("a", (9, 9), [[0, 0, 8, 8], [0, 0, 2, 2]], [0, 1], [[1, 0, 0]])
    write_store(tmp_path, vocabulary, [(scene, b"")], [("car", "vehicle")])
    graph = knowledge.build_ade20k_graph(Store(tmp_path))
    assert [list(edges) for edges in graph.values()] == [
        [(1, 0)],
        [(0, 3)],
        [(2, 1)],
        [(4, 5)],
        [(0, 1)],
        [(3, 0)],
        [(1, 2)],
        [(5, 4)],
    ]


def test_edge_list_normalizes_weights_and_rejects_invalid_rows(tmp_path):
    path, classes = tmp_path / "edges.csv", LabelMap(["cat", "dog", "sofa"], "class")
    path.write_bytes(b"\xef\xbb\xbfCat, on ,sofa,3\r\n\r\ncat,on,dog,\r\n")
    graph = knowledge.read_edge_list(path, classes)
    priors = knowledge.convert_to_priors([graph], np.zeros((3, 1)))
    assert priors["edges"].tolist() == [[0, 0, 1], [0, 0, 2]]
    assert priors["edge_weights"].tolist() == [0.25, 0.75]
    for text, expected_message in {
        "cat,on,sofaa": "line 1: Unknown class",
        "cat;on;dog": "is not class,type",
    }.items():
        path.write_text(text)
        with pytest.raises(InputError, match=expected_message):
            knowledge.read_edge_list(path, classes)
