import json

import numpy as np
import pytest

from data.errors import InputError
from data.store import Store
from dsr.losses import compute_ranking_loss
from experiments.reference.dsr import (
    build_reference_dense,
    build_reference_vgg,
    compute_reference_ranking_loss,
)
from experiments.speed.scenes import generate_scene
from visrel.knowledge.class_vectors import load_class_vectors
from visrel.metrics.ranking import select_top_relations
from visrel.recall.command import score_file
from visrel.recall.matching import VISUAL_GENOME, VRD, Recall
from visrel.recall.triplets import Triplets


@pytest.mark.parametrize("seed", range(5))
def test_sorted_ranking_loss_matches_reference_implementation(seed):
    rng = np.random.default_rng(seed)
    margins, scores = rng.normal(size=(2, 6, 9)).astype(np.float32)
    annotated_mask = (rng.random((6, 9)) < 0.15).astype(np.float32)
    actual = compute_ranking_loss(np.stack([annotated_mask, margins], axis=1)[None], scores[None])
    expected = compute_reference_ranking_loss(annotated_mask, margins, scores)
    assert np.mean(actual) == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.parametrize("protocol", [VRD, VISUAL_GENOME])
@pytest.mark.parametrize("seed", range(5))
def test_recall_of_ground_truth_reaches_one_and_is_monotonic_in_k(protocol, seed):
    rng = np.random.default_rng(seed)
    ground_truth = Triplets.from_scene(generate_scene(rng, "", 12))
    recall = Recall(protocol, (1, 5, 100))
    recall.update_state(ground_truth, ground_truth.take(rng.permutation(len(ground_truth.labels))))
    metrics = recall.compute_metrics()
    assert 0 < metrics["R@1"] <= metrics["R@5"] <= metrics["R@100"] == pytest.approx(1)


@pytest.mark.parametrize("k", [1, 2, None])
def test_ranking_keeps_top_k_predicates_per_pair(k):
    scores = np.random.default_rng(0).random((9, 5))
    relations, selected_scores = select_top_relations(
        np.arange(18).reshape(9, 2), scores, k, top=12
    )
    top_k_scores = np.sort(scores, axis=1)[:, -(k or 5) :]
    np.testing.assert_array_equal(selected_scores, np.sort(top_k_scores.ravel())[::-1][:12])
    np.testing.assert_array_equal(scores[relations[:, 0] // 2, relations[:, 1]], selected_scores)


def test_score_file_counts_images_without_predictions_as_misses(shapes, tmp_path):
    store = Store(shapes / "test")
    scene, (classes, predicates) = store[0], store.vocabulary
    graph = {
        "image": scene.name,
        "objects": [
            {"name": classes[label], "box": box}
            for label, box in zip(scene.labels, scene.boxes.tolist(), strict=True)
        ],
        "relationships": [
            {
                "subject": subject_index,
                "predicate": predicates[predicate_id],
                "object": object_index,
                "score": 1,
            }
            for subject_index, predicate_id, object_index in scene.relations.tolist()
        ],
    }
    (tmp_path / "graphs.jsonl").write_text(json.dumps(graph))
    report = score_file(truth=shapes / "test", predictions=tmp_path / "graphs.jsonl", task="sgdet")
    assert report.metrics["sgdet/R@50"] == pytest.approx(1 / len(store))


def test_class_vectors_load_from_word_vector_text_file(tmp_path):
    path = tmp_path / "words.vec"
    path.write_text("4 2\nTraffic 9 9\ntraffic 1 0\nlight 0 1\nice_cream 2 2\n")
    vectors = load_class_vectors(str(path), ["traffic light", "Ice cream"], 3)
    assert vectors.tolist() == [[0.5, 0.5, 0], [2, 2, 0]]
    with pytest.raises(InputError, match="no vector for kite"):
        load_class_vectors(str(path), ["kite"], 3)


def test_reference_implementation_freezes_same_layers_as_released_code():
    dense = build_reference_dense(8, trainable=False)
    dense(np.zeros((1, 4)))
    assert not any(weight.trainable for weight in (*build_reference_vgg().weights, *dense.weights))
