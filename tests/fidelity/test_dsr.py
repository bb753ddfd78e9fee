import dataclasses
import json
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

from data.boxes import list_ordered_pairs
from data.formats import dsr as dsr_format
from data.formats.detection_files import read_detections, read_image_order
from dsr import layers
from dsr.batches import get_annotated_pairs
from dsr.config import Options
from dsr.losses import compute_ranking_loss
from dsr.model import LayerWidths, build_appearance, build_head
from dsr.priors import compute_predicate_prior, compute_relationship_scores
from dsr.scoring import Candidates, compute_baseline_scores
from tests.fidelity import golden
from tests.fidelity.golden import assert_close
from visrel.knowledge.priors import count_triplets
from visrel.layers.resizing import compute_resize_scale
from visrel.layers.roi_pool import RoiMaxPool, WindowMaxima
from visrel.metrics.ranking import select_top_relations
from visrel.recall import files
from visrel.recall.command import score_file
from visrel.recall.matching import VRD, Recall
from visrel.recall.triplets import NO_TRIPLETS, Triplets
from visrel.training.loop import WeightedSum


def test_roi_pool_matches_released_code():
    arrays = golden.load_golden("dsr/roi_pool.npz")
    max_box_cells = int((arrays["boxes"][:, 2:] - arrays["boxes"][:, :2]).max()) // 16
    pooled = RoiMaxPool(16)(WindowMaxima(max_box_cells)(arrays["fmap"]), arrays["boxes"][None])
    np.testing.assert_array_equal(pooled[0], arrays["pooled"])


def test_pair_geometry_matches_released_code():
    arrays = golden.load_golden("dsr/geometry.npz")
    pair_boxes = tf.constant(arrays["boxes"][arrays["pairs"]], tf.float32)
    image_size = tf.constant(np.tile(arrays["image_size"][::-1], (len(pair_boxes), 1)), tf.float32)
    assert_close(layers.compute_expanded_unions(pair_boxes, image_size), arrays["union_boxes"])
    np.testing.assert_array_equal(
        layers.compute_dual_masks(pair_boxes, image_size), arrays["masks"]
    )
    assert_close(layers.compute_relative_location(pair_boxes, image_size), arrays["relative"])
    assert_close(compute_resize_scale(arrays["sizes"], 600, 1000), arrays["scales"])


@pytest.mark.parametrize("name", golden.list_golden_names("dsr/head_*.npz"))
def test_scores_loss_and_gradients_match_released_code(name):
    arrays = golden.load_golden(name)
    loc_type, use_so, use_obj = map(int, re.findall(r"\d", name))
    vectors = arrays.get("embedding", np.zeros((len(arrays["prior"]), 1), np.float32))
    args = Options.of(
        loc_type=loc_type, use_so=use_so, use_obj=use_obj, vector_dim=vectors.shape[1]
    )
    args = dataclasses.replace(args, num_predicates=arrays["targets"].shape[1])
    widths = LayerWidths(*(len(arrays.get(f"{layer}_bias", [0])) for layer in LayerWidths._fields))
    maxima = WindowMaxima(args.long_side // 16)(arrays["fmap"])
    appearance = build_appearance(args, widths, keras.Input(maxima.shape[1:]))
    head = build_head(args, widths, widths.fc6)
    for weight in (*appearance.weights, *head.weights):
        weight.assign(arrays[weight.path.replace("/", "_")].reshape(weight.shape))

    # The inputs include one padding pair and one padding box, as training batches do.
    pairs, labels = arrays["pairs"], arrays["labels"]
    inputs = {
        "boxes": np.pad(arrays["boxes"], [(0, 1), (0, 0)]).astype(np.float32)[None],
        "vectors": np.pad(vectors[labels], [(0, 1), (0, 0)])[None],
        "pairs": np.pad(pairs, [(0, 1), (0, 0)], constant_values=-1)[None],
        "size": arrays["image_size"][None, ::-1].astype(np.float32),
    }
    regions = layers.ScaledRegions(600, 1000)(inputs["boxes"], inputs["pairs"], inputs["size"])
    for key, boxes in zip(("box_features", "union_features"), regions, strict=True):
        inputs[key] = appearance({"maxima": maxima, "boxes": boxes})["features"]
    targets = np.stack([arrays["targets"], 0.5 * arrays["prior"][*labels[pairs].T]], axis=1)
    targets = np.pad(targets, [(0, 1), (0, 0), (0, 0)])[None]
    weights = np.pad(np.full(len(pairs), 1 / len(pairs)), (0, 1))[None]
    with tf.GradientTape() as tape:
        scores = head({key: tf.constant(inputs[key]) for key in head.input})["scores"]
        loss = WeightedSum(compute_ranking_loss, "ranking")(targets, scores, weights)
    score_gradient, *weight_gradients = tape.gradient(loss, [scores, *head.trainable_weights])

    assert_close(scores[0, :-1], arrays["rel_score"])
    assert_close(loss, arrays["loss"])
    assert_close(score_gradient[0, :-1], arrays["grad_rel_score"])
    gradient_keys = {f"grad_{weight.path.replace('/', '_')}" for weight in head.trainable_weights}
    assert gradient_keys | {"grad_rel_score"} == {key for key in arrays if key.startswith("grad_")}
    for weight, gradient in zip(head.trainable_weights, weight_gradients, strict=True):
        expected = arrays[f"grad_{weight.path.replace('/', '_')}"]
        assert_close(np.reshape(gradient, expected.shape), expected, weight.path)


@pytest.mark.parametrize("task", ["predicate", "relationship", "noconf"])
def test_triplet_ranking_matches_released_code(task):
    arrays = golden.load_golden("dsr/scoring.npz")
    pairs, labels, scores = arrays["pairs"], arrays["labels"], arrays["rel_score"]
    if task != "predicate":
        confidences = arrays["confidences"] ** (task == "relationship")
        prior = arrays["prior"][*labels[pairs].T]
        scores = compute_relationship_scores(tf.constant(scores), prior, pairs, confidences).numpy()
    relations, values = select_top_relations(pairs, scores)
    predictions = Triplets.from_relations(arrays["boxes"], labels, relations)
    assert_close(values, arrays[f"{task}_scores"])
    np.testing.assert_array_equal(predictions.labels, arrays[f"{task}_labels"])
    np.testing.assert_array_equal(predictions.boxes.reshape(-1, 8), arrays[f"{task}_boxes"])


def test_matching_counts_images_without_predictions_as_missed():
    arrays = golden.load_golden("dsr/matching.npz")
    ground_truth = Triplets(arrays["gt_labels"], arrays["gt_boxes"].reshape(-1, 2, 4))
    order = np.argsort(-arrays["scores"])
    predictions = Triplets(arrays["labels"], arrays["boxes"].reshape(-1, 2, 4)).take(order)
    total_recall = Recall(VRD)
    for image_index, expected in enumerate(arrays["hits"].T):
        case = (
            ground_truth.take(arrays["gt_image"] == image_index),
            predictions.take(arrays["image"][order] == image_index),
        )
        image_recall = Recall(VRD)
        image_recall.update_state(*case)
        total_recall.update_state(*case)
        metrics = image_recall.compute_metrics()
        hits = [round(metrics.get(f"R@{k}", 0) * image_recall.triplet_count) for k in (50, 100)]
        assert hits == list(expected)
    assert total_recall.compute_metrics()["R@100"] == pytest.approx(
        arrays["hits"][1].sum() / len(ground_truth.labels)
    )


@pytest.mark.parametrize("task", ["predicate", "relationship"])
def test_baseline_hit_counts_match_released_evaluator(datasets, task):
    expected = json.loads(golden.get_golden_path("dsr/vrd_recall.json").read_text())
    directory = datasets / "vrd-dsr"
    vocabulary, train_scenes, *_ = dsr_format.read(directory / "train.pkl")
    table = compute_predicate_prior(count_triplets(train_scenes, vocabulary), expected["alpha"])
    if task == "predicate":
        candidates = {
            scene.name: Candidates(scene.boxes, scene.labels, None, get_annotated_pairs(scene)[0])
            for scene in dsr_format.read(directory / "test.pkl").scenes
        }
    order = read_image_order(directory / "test.pkl")
    if task == "relationship":
        detections = read_detections(
            directory / "proposal.pkl", [*filter(None, order)], vocabulary.objects
        )
        candidates = {
            image: Candidates(
                boxes, vocabulary.objects.get_ids(names), scores, list_ordered_pairs(len(boxes))
            )
            for image, (boxes, names, scores) in detections.items()
        }
    ground_truth = files.read_matlab_ground_truth(directory / "gt.mat")
    zero_shot_masks = files.read_matlab_zero_shot(directory / "zeroShot.mat", ground_truth)
    for k in (70, 1):
        recall = Recall(VRD)
        for image, image_ground_truth, is_zero_shot in zip(
            order, ground_truth, zero_shot_masks, strict=True
        ):
            predictions = NO_TRIPLETS
            if image_candidates := candidates.get(image):
                baseline_scores = compute_baseline_scores(table, task, image_candidates)
                predictions = image_candidates.rank_triplets(baseline_scores, k)
            recall.update_state(image_ground_truth, predictions, is_zero_shot)
        for name, expected_metric in expected[f"{task}_k{k}"].items():
            triplet_count = (
                recall.zero_shot_count if name.startswith("zs_") else recall.triplet_count
            )
            hits = recall.compute_metrics()[name.replace("zs_", "z")] * triplet_count
            assert round(hits) == expected_metric["hits"], (k, name)


@pytest.mark.parametrize(
    ("task", "file_prefix", "expected"),
    [
        ("predicate", "predicate", [48.73, 48.73]),
        ("relationship", "relationship", [14.11, 14.96]),
        ("phrase", "relationship", [16.46, 17.33]),
    ],
)
def test_predictions_of_lu_et_al_reproduce_published_recall(datasets, task, file_prefix, expected):
    predictions = datasets / f"vrd-lu2016/{file_prefix}_det_result.mat"
    report = score_file(truth=datasets / "vrd-dsr/gt.mat", predictions=predictions, task=task)
    assert [round(100 * report.metrics[f"{task}/R@{k}"], 2) for k in (50, 100)] == expected
