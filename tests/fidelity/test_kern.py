import keras
import numpy as np
import pytest
import tensorflow as tf

from data.scene import Scene
from data.vocabulary import Vocabulary
from kern import inference, model
from kern.config import Options
from kern.knowledge import compute_predicate_prior, count_knowledge
from kern.layers import ObjectGraph, RelationGraph
from kern.scoring import KS, ModeRecalls
from kern.union_features import PairGeometry
from tests.fidelity import golden
from tests.fidelity.golden import assert_close
from visrel.layers.core import compute_cross_entropy
from visrel.layers.roi_align import RoiAlign
from visrel.metrics.ranking import select_top_relations
from visrel.model_definition import Run
from visrel.recall.triplets import Triplets


def pad_rows(rows, image_indices, fill_value=0):
    """Groups `rows` by image into `(batch_size, max_rows + 1, ...)`, and returns a valid mask."""
    counts = np.bincount(image_indices)
    valid_mask = np.arange(counts.max() + 1) < counts[:, None]
    padded = np.full((*valid_mask.shape, *rows.shape[1:]), fill_value, rows.dtype)
    padded[valid_mask] = rows[np.argsort(image_indices, kind="stable")]
    return padded, valid_mask


def get_golden_key(weight):
    key = weight.path.replace("/", "_").replace("moving_", "")
    return key.replace("object_graph", "obj").replace("relation_graph", "rel").removeprefix("g_")


def assign_weights(weights, arrays):
    for weight in weights:
        weight.assign(arrays[get_golden_key(weight)].reshape(weight.shape))


def assert_gradients(tape, loss, weights, arrays, **inputs):
    sources = {get_golden_key(weight): weight for weight in weights} | inputs
    assert {f"grad_{key}" for key in sources} == {key for key in arrays if key.startswith("grad_")}
    assert_close(loss, arrays["loss"])
    for key, gradient in tape.gradient(loss, sources).items():
        expected = arrays[f"grad_{key}"]
        assert_close(tf.reshape(tf.convert_to_tensor(gradient), expected.shape), expected, key)


def build_graph(graph_type, arrays, untied_reset):
    dims = len(arrays["update_u_bias"]), len(arrays["output_bias"])
    return graph_type(*dims, int(arrays["steps"]), untied_reset, name="g")


@pytest.mark.parametrize("logits_key", ["logits", "logits_uniform", "logits_untied"])
def test_object_graph_matches_released_code(logits_key):
    arrays = golden.load_golden("kern/object_ggnn.npz")
    cooccurrence = arrays["cooccurrence"]
    if "uniform" in logits_key:
        cooccurrence = np.full_like(cooccurrence, 1 / len(cooccurrence))
    features = tf.constant(arrays["features"])
    rows, valid_mask = pad_rows(np.arange(len(features)), arrays["image"])
    graph = build_graph(ObjectGraph, arrays, "untied" in logits_key)
    graph(tf.gather(features, rows), valid_mask, cooccurrence)
    assign_weights(graph.weights, arrays)
    with tf.GradientTape() as tape:
        tape.watch(features)
        logits = graph(tf.gather(features, rows), valid_mask, cooccurrence)[valid_mask]
        loss = tf.reduce_mean(compute_cross_entropy(arrays["labels"][rows[valid_mask]], logits))
    assert_close(logits, arrays[logits_key][rows[valid_mask]])
    if logits_key == "logits":
        assert_gradients(tape, loss, graph.weights, arrays, features=features)


@pytest.mark.parametrize("logits_key", ["logits", "logits_uniform", "logits_untied"])
def test_relation_graph_matches_released_code(logits_key):
    arrays = golden.load_golden("kern/relation_ggnn.npz")
    prior = arrays["prior"]
    prior = np.full_like(prior, 1 / prior.shape[-1]) if "uniform" in logits_key else prior
    inputs = {name: tf.constant(arrays[name]) for name in ("features", "union_features")}
    graph = build_graph(RelationGraph, arrays, "untied" in logits_key)

    def compute_logits():
        union_features = tf.pad(inputs["union_features"], [(0, 1), (0, 0)])
        pairs = np.pad(arrays["pairs"], [(0, 1), (0, 0)], constant_values=-1)
        batch = inputs["features"], union_features, pairs, prior[*arrays["labels"][pairs].T]
        return graph(*(tensor[None] for tensor in batch))[0, :-1]

    compute_logits()
    assign_weights(graph.weights, arrays)
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        logits = compute_logits()
        loss = tf.reduce_mean(compute_cross_entropy(arrays["predicates"], logits))
    assert_close(logits, arrays[logits_key])
    if logits_key == "logits":
        assert_gradients(tape, loss, graph.weights, arrays, **inputs)


def test_union_feature_maps_match_released_code():
    arrays = golden.load_golden("kern/union.npz")
    image_indices, feature_maps = arrays["image"], arrays["fmap"]
    boxes, box_mask = pad_rows(arrays["boxes"], image_indices)
    pair_image_indices = image_indices[arrays["pairs"][:, 0]]
    order = np.argsort(pair_image_indices, kind="stable")
    local_box_indices = np.tril(image_indices[:, None] == image_indices, -1).sum(
        axis=1, dtype=np.int32
    )
    pairs, valid_mask = pad_rows(local_box_indices[arrays["pairs"]], pair_image_indices, -1)
    aligned = arrays["aligned"][np.argsort(image_indices, kind="stable")]
    assert_close(RoiAlign(16)(feature_maps, boxes, box_mask), aligned)
    union_boxes, masks = PairGeometry()(boxes, pairs)
    assert_close(union_boxes[valid_mask], arrays["union_boxes"][order])
    assert_close(masks, arrays["masks"][order])

    batch = {"features": feature_maps, "boxes": boxes, "pairs": pairs}
    inputs = {
        name: keras.Input(array.shape[1:], dtype=array.dtype.name, name=name)
        for name, array in batch.items()
    }
    union_maps = model.compute_union_feature_maps(
        Options.of(), inputs, inputs["pairs"][:, :, 0] >= 0
    )
    network = keras.Model(inputs, union_maps)
    assign_weights(network.weights, arrays)
    assert_close(network(batch), arrays["union_map"][order])
    with tf.GradientTape() as tape:
        training_outputs = network(batch, training=True)
        loss = tf.reduce_mean(training_outputs**2)
    assert_close(training_outputs, arrays["union_map_train"][order])
    assert_gradients(tape, loss, network.trainable_weights, arrays)


def assert_sorted_as_released(graph, arrays):
    relations, _ = select_top_relations(
        graph.pairs, graph.triplet_scores, k=1, top=len(graph.pairs)
    )
    np.testing.assert_array_equal(graph.labels + 1, arrays["labels"])
    assert_close(graph.scores, arrays["scores"])
    np.testing.assert_array_equal(relations[:, ::2], arrays["sorted_pairs"])
    rows = (relations[:, None, ::2] == graph.pairs).all(axis=2).argmax(axis=1)
    assert_close(graph.probabilities[rows], arrays["sorted_probs"][:, 1:])


def test_sgcls_model_matches_released_code(monkeypatch):
    arrays = golden.load_golden("kern/model.npz")
    class_count, _, predicate_count = arrays["prior"].shape
    graph_flags = {
        f"ggnn_{graph}_{suffix}": value
        for graph in ("obj", "rel")
        for suffix, value in {
            "time_step_num": int(arrays["steps"]),
            "hidden_dim": len(arrays[f"{graph}_update_u_bias"]),
            "output_dim": len(arrays[f"{graph}_output_bias"]),
        }.items()
    }
    args = Options.of(
        mode="sgcls", num_objects=class_count - 1, num_predicates=predicate_count - 1, **graph_flags
    )
    # The golden fc6 and fc7 have different dimensions, which --pooling-dim cannot express.
    dense = keras.layers.Dense
    monkeypatch.setattr(
        "visrel.detector.model.VGGDense",
        lambda _source, _units, name, dtype: keras.Sequential(
            [keras.layers.Flatten(), dense(len(arrays[f"{name}_bias"]), name="d")], name=name
        ),
    )
    priors = {"cooccurrence": arrays["cooccurrence"], "relation_counts": arrays["prior"]}
    head = model.build_head(args, priors, arrays["fmap"])
    for weight in head.weights:
        if "values" not in weight.path:
            weight.assign(arrays[get_golden_key(weight).replace("_d_", "_")].reshape(weight.shape))
    labels = np.full(len(arrays["boxes"]), inference.UNLABELED, np.int32)
    image_size = np.full(2, args.image_size, np.float32)
    graph = inference.predict_graphs_from_boxes(
        Run(args, None, priors, head),
        tf.constant(arrays["fmap"][0]),
        image_size,
        arrays["boxes"],
        labels[None],
    ).select_label_set(0)
    assert_sorted_as_released(inference.GraphScores(*map(np.asarray, graph)), arrays)


def test_sgdet_postprocessing_matches_released_code():
    arrays = golden.load_golden("kern/postprocess.npz")
    class_boxes = tf.constant(arrays["class_boxes"])
    labels, scores = map(np.asarray, inference.select_best_classes(arrays["logits"], class_boxes))
    pairs = inference.list_candidate_pairs(class_boxes[:, 0], require_overlap=True).numpy()
    np.testing.assert_array_equal(pairs, arrays["pairs"])
    graph = inference.GraphScores(None, labels, scores, pairs, arrays["probs"][:, 1:])
    assert_sorted_as_released(graph, arrays)


def test_box_suppressed_in_every_class_has_zero_score():
    identical_boxes = tf.ones((3, 3, 1)) * [0.0, 0, 9, 9]
    logits = np.log([[0.1, 0.8, 0.1], [0.1, 0.1, 0.8], [0.4, 0.3, 0.3]], dtype=np.float32)
    labels, scores = inference.select_best_classes(logits, identical_boxes)
    assert labels[:2].numpy().tolist() == [0, 1]
    assert_close(scores, [0.8, 0.8, 0])


def iterate_scenes(arrays):
    for image_index in range(arrays["gt_boxes_image"].max() + 1):
        rows = arrays["gt_boxes_image"] == image_index
        relations = arrays["gt_relations"][arrays["gt_relations_image"] == image_index]
        labels, relations = arrays["gt_labels"][rows] - 1, relations[:, [0, 2, 1]] - [0, 1, 0]
        yield Scene.from_lists("", (1024, 1024), arrays["gt_boxes"][rows], labels, relations)


def test_routing_tables_match_released_code():
    arrays = golden.load_golden("kern/knowledge.npz")
    vocabulary = Vocabulary.from_names(
        *(map(str, range(count - 1)) for count in arrays["prior"].shape[1:])
    )
    priors = count_knowledge(iterate_scenes(arrays), vocabulary, require_overlap=True)
    assert_close(priors["cooccurrence"], arrays["cooccurrence_corrected"])
    assert_close(compute_predicate_prior(priors).to_dense(), arrays["prior"])


@pytest.mark.parametrize("mode", ["predcls", "sgcls", "sgdet"])
def test_recall_matches_released_evaluator(mode):
    arrays = golden.load_golden(f"kern/eval_{mode}.npz")
    total_recalls, image_recalls = ModeRecalls(), []
    for image_index, scene in enumerate(iterate_scenes(arrays)):
        boxes, labels, scores = (
            arrays[key][arrays["boxes_image"] == image_index]
            for key in ("boxes", "labels", "scores")
        )
        if mode != "sgdet":
            boxes = scene.boxes
        if mode == "predcls":
            labels, scores = scene.labels + 1, np.ones_like(scores)
        pairs, probabilities = (
            arrays[key][arrays["pairs_image"] == image_index] for key in ("pairs", "probs")
        )
        image_recalls.append(ModeRecalls())
        for recalls in (total_recalls, image_recalls[-1]):
            graph = inference.GraphScores(boxes, labels - 1, scores, pairs, probabilities[:, 1:])
            recalls.update_state(mode, Triplets.from_scene(scene), None, graph)

    def tabulate_metric(recalls, metric_name):
        metrics = recalls.compute_metrics()
        return [[metrics[f"{name}/{metric_name}@{k}"] for k in KS] for name in recalls.recalls]

    assert_close(tabulate_metric(total_recalls, "R"), arrays["recall"])
    assert_close(
        np.stack([tabulate_metric(recalls, "R") for recalls in image_recalls], 2),
        arrays["image_recall"],
    )
    expected = arrays["predicate_recall"]
    for recall, rows in zip(total_recalls.recalls.values(), expected, strict=True):
        absent = np.full(len(KS), np.nan)
        by_predicate = recall.compute_predicate_recalls()
        actual = [by_predicate.get(index, absent) for index in range(rows.shape[1])]
        assert_close(np.transpose(actual), rows)
    # The released mean counts an absent predicate as 0.
    present_fraction = np.isfinite(expected[0, 0]).mean()
    assert_close(
        np.multiply(tabulate_metric(total_recalls, "mR"), present_fraction), arrays["mean_recall"]
    )
