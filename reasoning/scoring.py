"""Evaluates the classification of ground-truth boxes, with a class-frequency baseline."""

from collections.abc import Callable

import numpy as np

from data.errors import InputError
from data.scene import Scene
from data.sequence import Arrays, stack_with_padding
from data.store import Store
from reasoning.batches import PER_IMAGE_INPUTS, create_head_input_loader
from reasoning.config import MetricOptions, Options
from reasoning.error_causes import RegionErrorAnalysis
from reasoning.inference import RegionClassifier, compute_probabilities
from reasoning.metrics import RegionScores
from visrel.metrics.evaluator import Breakdown, Evaluator, MetricResults
from visrel.metrics.report import LabelScores
from visrel.model_definition import Run

_PER_ITERATION_METRICS = ("class_ap", "class_ac", "instance_ap", "instance_ac")
_DEFAULT_OPTIONS = MetricOptions()


class RegionEvaluator(Evaluator[Arrays]):
    """Validation evaluates only the fused prediction, and not those of the iterations.

    Args:
        load_head_inputs: maps an image index to the head's inputs, instead of the run's backbone.
    """

    def __init__(
        self,
        run: Run[Options],
        store: Store,
        options: MetricOptions = _DEFAULT_OPTIONS,
        *,
        is_validation: bool,
        load_head_inputs: Callable[[int], Arrays] | None = None,
    ) -> None:
        self._missing_fraction = options.missing
        self._class_names = store.vocabulary.objects
        self._classifier = run.get_or_create_resource(RegionClassifier)
        self._load_head_inputs = load_head_inputs or create_head_input_loader(run, store)
        counts = np.append(run.priors["class_counts"], 0)
        labels = run.vocabulary.objects.find_ids(store.vocabulary.objects)
        self._frequencies = counts[labels] / counts.sum()
        has_iterations = run.options.module_names and not is_validation
        self._prediction_names = run.options.prediction_names if has_iterations else []

    def is_evaluated(self, scene: Scene) -> bool:
        return len(scene.boxes) > 0

    def reset_state(self) -> None:
        # The named predictions are followed by the fused prediction and the baseline.
        self._scores = RegionScores(len(self._prediction_names) + 2, len(self._frequencies))
        self._error_analysis = RegionErrorAnalysis(self._class_names)

    def load_inputs(self, index: int) -> Arrays:
        return self._load_head_inputs(index)

    def update_state(self, index: int, scene: Scene, inputs: Arrays) -> None:
        keep_mask = np.random.default_rng(index).random(len(scene.boxes)) >= self._missing_fraction
        if not keep_mask.any():
            return
        inputs = {
            key: value if key in PER_IMAGE_INPUTS else value[keep_mask]
            for key, value in inputs.items()
        }
        outputs = self._classifier.call_head(stack_with_padding([inputs]))
        probabilities = compute_probabilities(outputs).numpy()[0]
        self._add_probabilities(index, scene.keep_boxes(keep_mask), probabilities)

    def _add_probabilities(self, index: int, scene: Scene, probabilities: np.ndarray) -> None:
        """`probabilities` is `(num_boxes, num_predictions + 1, num_classes)`."""
        probabilities = probabilities[:, -len(self._prediction_names) - 1 :]
        baseline = np.broadcast_to(self._frequencies, probabilities[:, :1].shape)
        self._scores.update_state(
            np.concatenate([probabilities, baseline], axis=1, dtype=np.float32),
            scene.labels,
        )
        if self.needs_error_analyses:
            self._error_analysis.update_state(
                index, scene.boxes, scene.labels, probabilities[:, -1]
            )

    def compute_metrics(self) -> MetricResults:
        fraction = self._missing_fraction
        if not self._scores.region_count:
            raise InputError(f"There is no box to score after --missing {fraction}.")
        *iteration_metrics, metrics, baseline = self._scores.compute_metrics()
        for name, values in zip(self._prediction_names, iteration_metrics, strict=True):
            metrics |= {f"{name}/{metric}": values[metric] for metric in _PER_ITERATION_METRICS}
        clause = f", left after dropping {fraction:.0%}" if fraction else ""
        protocol = (
            f"{self._scores.region_count:,} ground-truth boxes{clause}; the fused prediction "
            "unless another is named. Baseline: each class's frequency."
        )
        return MetricResults(protocol, metrics, baseline)

    def compute_breakdown(self) -> Breakdown:
        fused, baseline = map(self._scores.compute_class_metrics, (-2, -1))
        per_class = {
            self._class_names[label]: LabelScores(count, metrics, baseline[label][1])
            for label, (count, metrics) in fused.items()
        }
        return Breakdown(per_class, {})

    def get_error_analyses(self) -> list[RegionErrorAnalysis]:
        return [self._error_analysis]
