"""Average precision and accuracy over a split's regions, per class and per instance."""

import tempfile
from collections.abc import Iterator

import numpy as np

from visrel.metrics.average_precision import (
    compute_average_precision,
    compute_average_precision_from_ranks,
)

_VALUES_PER_BLOCK = 1 << 22


class RegionScores:
    """Accumulates several predictions per region, with their probabilities in a temporary file.

    A class's AP needs the rank of each of its regions among all regions. A second pass over the
    file computes the ranks, so only a few numbers per region stay in memory.
    """

    def __init__(self, prediction_count: int, class_count: int) -> None:
        self._shape = prediction_count, class_count
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  It has this object's lifetime.
        self._summaries: list[tuple[np.ndarray, ...]] = []
        self._detailed_metrics: list[dict[str, np.ndarray]] = []
        self.region_count = 0

    def update_state(self, probabilities: np.ndarray, labels: np.ndarray) -> None:
        """Adds `(num_regions, num_predictions, num_classes)` and `(num_regions,)` arrays."""
        self._file.write(probabilities.astype(np.float32).tobytes())
        label_scores = probabilities[np.arange(len(labels)), :, labels]
        is_correct = probabilities.argmax(axis=2) == labels[:, None]
        self._summaries.append((labels, label_scores, is_correct, probabilities.max(axis=2)))
        self._detailed_metrics = []
        self.region_count += len(labels)

    def compute_detailed_metrics(self) -> list[dict[str, np.ndarray]]:
        """Returns each prediction's `instance_*` scalars and `per_class_*` arrays.

        The arrays contain only the classes that occur in the ground truth.
        """
        columns = zip(*self._summaries, strict=True)
        labels, label_scores, is_correct, max_scores = map(np.concatenate, columns)
        class_rows = {
            label: np.flatnonzero(labels == label) for label in np.unique(labels).tolist()
        }
        class_ranks = self._compute_ranks(labels, label_scores, class_rows)

        def compute_instance_ap(scores: np.ndarray, index: int) -> np.ndarray:
            order = np.argsort(-scores[:, index], kind="stable")
            return np.array(compute_average_precision(is_correct[order, index], len(labels)))

        def average_per_class(values: np.ndarray, index: int) -> np.ndarray:
            return np.array([values[rows, index].mean() for rows in class_rows.values()])

        return [
            {
                "per_class_ap": np.array(
                    [
                        compute_average_precision_from_ranks(ranks[index], ranks.shape[1])
                        for ranks in class_ranks
                    ]
                ),
                "per_class_ac": average_per_class(is_correct, index),
                "per_class_score": average_per_class(label_scores, index),
                "instance_ap": compute_instance_ap(label_scores, index),
                "instance_ap_predicted": compute_instance_ap(max_scores, index),
                "instance_ac": is_correct[:, index].mean(),
                "instance_score": label_scores[:, index].mean(),
            }
            for index in range(self._shape[0])
        ]

    def _compute_ranks(
        self, labels: np.ndarray, label_scores: np.ndarray, class_rows: dict[int, np.ndarray]
    ) -> list[np.ndarray]:
        """Returns each class's `(num_predictions, num_positives)` ranks, in ascending order.

        A positive ranks after every negative that has the same score.
        """
        positive_scores = {
            label: -np.sort(-label_scores[rows].T, axis=1) for label, rows in class_rows.items()
        }
        ranks = {
            label: np.zeros(scores.shape, int) + np.arange(scores.shape[1])
            for label, scores in positive_scores.items()
        }
        start = 0
        for block in self._iterate_blocks():
            row_count = len(block)
            block[np.arange(row_count), :, labels[start : start + row_count]] = -1
            start += row_count
            sorted_scores = np.sort(np.ascontiguousarray(block.transpose(2, 1, 0)))
            for label, scores in positive_scores.items():
                for index, negative_scores in enumerate(sorted_scores[label]):
                    ranks[label][index] += row_count - negative_scores.searchsorted(scores[index])
        return list(ranks.values())

    def _iterate_blocks(self) -> Iterator[np.ndarray]:
        row_size = int(np.prod(self._shape))
        self._file.seek(0)
        while buffer := self._file.read(4 * row_size * max(_VALUES_PER_BLOCK // row_size, 256)):
            yield np.frombuffer(buffer, np.float32).reshape(-1, *self._shape).copy()

    def compute_metrics(self) -> list[dict[str, float]]:
        """Returns each prediction's scalar metrics, such as `class_ap` and `instance_ac`."""
        return [
            {name.removeprefix("per_"): float(values.mean()) for name, values in metrics.items()}
            for metrics in self._get_detailed_metrics()
        ]

    def compute_class_metrics(
        self, prediction_index: int
    ) -> dict[int, tuple[int, dict[str, float]]]:
        """Returns, by class id, the region count and the values that `class_*` metrics average."""
        labels = np.concatenate([summary[0] for summary in self._summaries])
        columns = {
            name.removeprefix("per_"): values.tolist()
            for name, values in self._get_detailed_metrics()[prediction_index].items()
            if name.startswith("per_")
        }
        return {
            int(label): (int(count), {name: values[row] for name, values in columns.items()})
            for row, (label, count) in enumerate(
                zip(*np.unique(labels, return_counts=True), strict=True)
            )
        }

    def _get_detailed_metrics(self) -> list[dict[str, np.ndarray]]:
        """Caches `compute_detailed_metrics`, which reads the entire file."""
        self._detailed_metrics = self._detailed_metrics or self.compute_detailed_metrics()
        return self._detailed_metrics
