"""The validation score that selects the best epoch of both fine-tuning stages."""

import functools
from typing import Any

from data.store import Store
from dsr.config import MetricOptions, Options
from dsr.scoring import RankingEvaluator
from visrel.detector.box_sources import SplitDetector, get_own_detector
from visrel.model_definition import Run

METRIC = "relationship/R@50"


class RelationshipEvaluator(RankingEvaluator):
    """Computes the metrics of `evaluate --k 1`, which include `METRIC`, during training.

    Args:
        adapter_run: an adapter that is being trained, to use instead of the detector of `run`.
    """

    def __init__(
        self, run: Run[Options], store: Store, adapter_run: Run[Any] | None = None
    ) -> None:
        super().__init__(run, store, MetricOptions(k=1), is_validation=False)
        if adapter_run:
            detector = get_own_detector(adapter_run, store.vocabulary.objects)
            assert detector
            self._detector = SplitDetector(detector, store, adapter_run.cache)
        else:
            assert self._detector
            # The detector of `run` is frozen, so its output is the same in every epoch.
            self._detector.load_detections = functools.cache(self._detector.load_detections)
