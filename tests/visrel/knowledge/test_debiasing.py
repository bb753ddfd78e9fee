import importlib

import numpy as np
import pytest
import tensorflow as tf

from data.detections import Detections
from data.errors import InputError
from data.store import Store
from tests.models import get_command
from tests.test_released_formats import VERSION_1
from visrel.knowledge.debiasing import Debiaser


def test_rare_predicate_wins_once_its_frequency_ratio_outweighs_its_score_ratio():
    counts, probabilities = np.array([100, 1, 0]), np.array([[0.8, 0.1, 0.1]], np.float32)
    # The weights are 1, 100 ** strength, and 1 for the predicate without counts.
    weak, strong = (Debiaser(counts, s).adjust_probabilities(probabilities) for s in (0.25, 0.5))
    np.testing.assert_allclose(weak, [[0.8, 0.1 * 100**0.25, 0.1]], rtol=1e-5)
    np.testing.assert_allclose(strong, [[0.64, 0.8, 0.08]], rtol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_pairs_keep_their_highest_score_in_both_domains(seed):
    rng = np.random.default_rng(seed)
    probabilities = rng.random((rng.integers(9), 6), np.float32)
    debiaser = Debiaser(rng.integers(0, 1000, 6), 2 * rng.random())
    adjusted = debiaser.adjust_probabilities(probabilities)
    np.testing.assert_allclose(adjusted.max(axis=1), probabilities.max(axis=1), rtol=1e-5)
    log_scores = debiaser.adjust_log_scores(tf.math.log(probabilities))
    np.testing.assert_allclose(np.exp(log_scores), adjusted, rtol=1e-4)


@pytest.mark.parametrize("package", ["dsr", "kern"])
def test_debias_applies_to_evaluate_and_to_the_predictor(package, monkeypatch):
    run_directory, store = VERSION_1 / package, Store(VERSION_1 / "split")
    counts = np.full(len(store.vocabulary.predicates), 1000)
    counts[1] = 1
    initialize = Debiaser.__init__
    monkeypatch.setattr(
        Debiaser, "__init__", lambda self, _, strength: initialize(self, counts, strength)
    )
    load_predictor = importlib.import_module(package).load_predictor
    objects = Detections.from_scene(store[0], store.vocabulary.objects)
    graph = load_predictor(run_directory, debias=2)(store.read_image(0), objects)
    assert {edge.predicate for edge in graph.relationships} == {store.vocabulary.predicates[1]}

    report = get_command(package, "evaluate")(
        model_checkpoint=run_directory, data_dir=store.directory, debias=2, cache=False
    )
    assert "Logit adjustment: 2." in report.protocol
    recalled_names = [
        name for name, scores in report.per_predicate.items() if scores.metrics["predcls/R@50"]
    ]
    assert recalled_names == [store.vocabulary.predicates[1]]
    with pytest.raises(InputError, match="debias"):
        load_predictor(run_directory, debias=-1)
