"""The experiment that trains the reasoning modules on per-box class scores."""

import json

import numpy as np
import pytest

from data.errors import InputError
from data.store import Store
from experiments.region_scores.batches import count_priors, select_training_scenes
from experiments.region_scores.config import Options
from experiments.region_scores.evaluate import evaluate
from experiments.region_scores.model import build_model
from experiments.region_scores.simulation import SimulatedClassifier
from experiments.region_scores.train import train
from tests.reasoning.test_reasoning import generate_boxes, randomize_weights
from tests.test_released_formats import VERSION_1

SMALL_FLAGS = {"recipe": "cpu", "class_vectors": "random", "vector_dim": 8, "rounds": 1}


def test_simulated_scores_are_the_exact_posterior():
    rng = np.random.default_rng(0)
    class_counts = np.array([700, 200, 100])
    classifier = SimulatedClassifier(np.array([[1, 0], [2, 1], [0, 3]]), class_counts, 1.5)
    labels = rng.choice(3, 100_000, p=class_counts / class_counts.sum())
    scores = classifier.sample_scores(labels, rng)
    for label in range(3):
        for mask in (scores[:, label] < 0.2, scores[:, label] >= 0.2):
            frequency = (labels[mask] == label).mean()
            assert frequency == pytest.approx(scores[mask, label].mean(), abs=0.015)
    is_correct = scores.argmax(axis=1) == labels
    assert is_correct.mean() == pytest.approx(scores.max(axis=1).mean(), abs=0.005)
    assert 0.72 < is_correct.mean() < 0.9


@pytest.mark.parametrize("isolate", [False, True])
def test_only_isolated_region_ignores_other_regions(isolate):
    rng = np.random.default_rng(0)
    model = build_model(Options.of(**SMALL_FLAGS, num_objects=4, isolate=isolate))
    randomize_weights(model, rng)
    scores = rng.dirichlet(np.ones(4), 3).astype(np.float32)
    outputs = model(
        {
            "grid": np.array([[6, 8]] * 2, np.int32),
            "boxes": np.stack([generate_boxes(rng, 3)] * 2),
            "real": np.array([[1, 1, 1], [1, -1, -1]], np.int32),
            "scores": np.stack([scores] * 2),
        }
    )
    with_context, without_context = outputs["fused"].numpy()[:, 0]
    assert np.allclose(with_context, without_context, atol=1e-4) == isolate
    base_logits = outputs["logits"].numpy()[0, :, 0, 1:]
    np.testing.assert_array_equal(base_logits.argsort(axis=None), scores.argsort(axis=None))


def test_priors_are_counted_from_the_training_subset(shapes):
    store = Store(shapes / "train")
    options = Options.of(**SMALL_FLAGS, train_images=5)
    subset = select_training_scenes(options, store)
    assert len(subset) == 5
    box_count = sum(len(scene.boxes) for scene in subset)
    assert count_priors(options, store)["class_counts"].sum() == box_count
    with pytest.raises(InputError, match="--train-images 22 exceeds the 21"):
        select_training_scenes(Options.of(**SMALL_FLAGS, train_images=22), store)


def test_baseline_form_is_rejected():
    with pytest.raises(InputError, match="--form baseline has no weights"):
        Options.of(form="baseline")


def test_base_scores_are_fixed_or_come_from_the_classifier(tmp_path):
    split, classifier = VERSION_1 / "split", VERSION_1 / "reasoning"
    flags = SMALL_FLAGS | {"form": "global", "semantic_path": False, "steps": 2, "signal": 1}
    (record,) = train(**flags, train_data_dir=split, val_data_dir=split, save_dir=tmp_path)
    metrics = evaluate(model_checkpoint=tmp_path, data_dir=split).metrics
    assert metrics == pytest.approx(record["val"])
    assert metrics["class_ap_gain"] == metrics["class_ap"] - metrics["base/class_ap"]

    metrics = evaluate(model_checkpoint=tmp_path, data_dir=split, classifier=classifier).metrics
    expected = json.loads((classifier / "scores.json").read_text())["metrics"]
    for name in ("class_ac", "instance_ac"):
        assert metrics[f"base/{name}"] == pytest.approx(expected[name])
