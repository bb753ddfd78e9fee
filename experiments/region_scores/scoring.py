"""Compares the fused prediction with the scores that it starts from."""

import dataclasses
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import softmax

from data.errors import InputError
from data.scene import Scene
from data.sequence import Arrays, stack_with_padding
from data.store import Store
from experiments.region_scores.batches import create_head_inputs, create_simulated_classifier
from experiments.region_scores.config import EvaluateOptions, Options
from reasoning.batches import create_head_input_loader
from reasoning.inference import RegionClassifier, compute_probabilities
from reasoning.paper import PAPER
from reasoning.scoring import RegionEvaluator
from visrel.cache import FeatureCache
from visrel.metrics.evaluator import MetricResults
from visrel.model_definition import Run
from visrel.run_folder import load_run

_BATCH_SIZE = 32

type _ScoreLoader = Callable[[int], np.ndarray]
"""Maps an image index to `(num_boxes, num_classes)` probabilities."""


def create_simulated_score_loader(run: Run[Options], store: Store) -> _ScoreLoader:
    """The noise depends only on the image's name, so it is equal for all runs and seeds."""
    classifier = create_simulated_classifier(run)

    def load_scores(index: int) -> np.ndarray:
        scene = store[index]
        rng = np.random.default_rng(zlib.crc32(scene.name.encode()))
        return classifier.sample_scores(scene.labels, rng)

    return load_scores


def create_real_score_loader(path: Path, store: Store, cache: FeatureCache | None) -> _ScoreLoader:
    """Classifies the pixels of `store` with the `reasoning` run at `path`."""
    run = dataclasses.replace(load_run(PAPER, path), cache=cache)
    if run.vocabulary.objects != store.vocabulary.objects:
        raise InputError(f"--classifier {path} has other classes than --model-checkpoint.")
    load_inputs = create_head_input_loader(run, store)
    call_head = run.get_or_create_resource(RegionClassifier).call_head

    def load_scores(index: int) -> np.ndarray:
        logits = call_head(stack_with_padding([load_inputs(index)]))["fused"][0]
        return softmax(logits[:, 1:], axis=1)

    return load_scores


class GainEvaluator(RegionEvaluator):
    """Adds `class_ap_gain`: the fused prediction's `class_ap` minus the base classifier's."""

    def __init__(
        self,
        run: Run[Any],
        store: Store,
        options: EvaluateOptions | None = None,
        *,
        is_validation: bool,
    ) -> None:
        if options and options.classifier:
            self._score_source = "a classifier of the pixels"
            load_scores = create_real_score_loader(options.classifier, store, run.cache)
        else:
            self._score_source = "a simulated classifier"
            load_scores = create_simulated_score_loader(run, store)
        super().__init__(
            run,
            store,
            is_validation=False,  # The gain requires the base prediction's metrics.
            load_head_inputs=lambda index: create_head_inputs(
                run.options, store[index], load_scores(index)
            ),
        )

    def reset_state(self) -> None:
        super().reset_state()
        self._pending: list[tuple[int, Scene, Arrays]] = []

    def update_state(self, index: int, scene: Scene, inputs: Arrays) -> None:
        # The model is so small that a call per image would mostly be overhead.
        if len(self._pending) == _BATCH_SIZE:
            self._evaluate_pending_scenes()
        self._pending.append((index, scene, inputs))

    def _evaluate_pending_scenes(self) -> None:
        batch = stack_with_padding([inputs for *_, inputs in self._pending])
        probabilities = compute_probabilities(self._classifier.call_head(batch)).numpy()
        for (index, scene, _), rows in zip(self._pending, probabilities, strict=True):
            self._add_probabilities(index, scene, rows[: len(scene.boxes)])
        self._pending.clear()

    def compute_metrics(self) -> MetricResults:
        self._evaluate_pending_scenes()
        metrics = super().compute_metrics().metrics
        metrics["class_ap_gain"] = metrics["class_ap"] - metrics["base/class_ap"]
        protocol = (
            f"{self._scores.region_count:,} ground-truth boxes, with base scores from "
            f"{self._score_source}."
        )
        return MetricResults(protocol, metrics, {})
