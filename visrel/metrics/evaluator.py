"""The interface between a model's metrics and the evaluation loop."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from data.scene import Scene
from visrel.metrics.error_analysis import ErrorAnalysis
from visrel.metrics.report import LabelScores


class MetricResults(NamedTuple):
    """Metric values by name for the model and its baseline, and a description of the protocol."""

    protocol: str
    metrics: dict[str, float]
    baseline: dict[str, float]


class Breakdown(NamedTuple):
    """The `Report` fields of the same names."""

    per_class: dict[str, LabelScores]
    per_predicate: dict[str, LabelScores]


class Evaluator[InputsT](ABC):
    """Accumulates one model's metrics over one split.

    Attributes:
        needs_baseline: False allows a later pass to omit the baseline metrics that cannot change.
        needs_error_analyses: True makes the next pass accumulate `get_error_analyses`.
    """

    needs_baseline = True
    needs_error_analyses = False

    def is_evaluated(self, scene: Scene) -> bool:
        """Returns False for a scene that cannot affect any metric, so its image is not read."""
        return True

    @abstractmethod
    def reset_state(self) -> None:
        """Prepares for a pass over the split."""

    @abstractmethod
    def load_inputs(self, index: int) -> InputsT:
        """Reads the pixels or features of the scene at `index`. Runs on prefetching threads."""

    @abstractmethod
    def update_state(self, index: int, scene: Scene, inputs: InputsT) -> None:
        """Runs the model on one scene, and accumulates the result."""

    @abstractmethod
    def compute_metrics(self) -> MetricResults:
        """Returns the metrics of the scenes since `reset_state`."""

    def compute_breakdown(self) -> Breakdown:
        """Returns the metrics of each label, after `compute_metrics`. Validation omits it."""
        return Breakdown({}, {})

    def get_error_analyses(self) -> Sequence[ErrorAnalysis]:
        """Returns the misses of each task, starting with the task that has the fewest inputs."""
        return []
