"""Evaluates the heatmaps of every query in a split, with a mean-mask baseline."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from data.common.files import write_json
from data.errors import InputError
from data.scene import Scene
from data.sequence import Arrays, stack_with_padding
from data.store import Store
from data.vocabulary import Vocabulary
from referring_relationships.batches import get_query_inputs, mask_query_entities
from referring_relationships.config import MetricOptions, Options
from referring_relationships.error_causes import QueryErrorAnalysis
from referring_relationships.features import create_backbone_feature_loader
from referring_relationships.inference import HeatmapModel
from referring_relationships.metrics import compute_all_metrics
from referring_relationships.model import ROLES, compute_query_loss
from referring_relationships.priors import get_baseline_heatmaps, read_masked_classes
from referring_relationships.queries import Queries, get_scene_queries
from visrel.metrics.evaluator import Breakdown, Evaluator, MetricResults
from visrel.metrics.report import LabelScores
from visrel.model_definition import Run

_IMAGES_PER_BATCH = 16
_MAIN_VARIANT = ""
_DISCOVERY_MASK_RATES = {"no_subject": (1, 0), "no_object": (0, 1), "no_entities": (1, 1)}
_DEFAULT_OPTIONS = MetricOptions()


class QueryMetrics:
    """Accumulates per-query metrics, grouped by each name in the query."""

    def __init__(self, vocabulary: Vocabulary, thresholds: Sequence[float]) -> None:
        classes, predicates = vocabulary
        self._names = {"subject": classes, "object": classes, "predicate": predicates}
        self._thresholds = thresholds
        self._sums: dict[str, Arrays] = {
            field: defaultdict(np.zeros(len(names)).copy) for field, names in self._names.items()
        }

    @property
    def query_count(self) -> int:
        return int(self._sums["predicate"]["queries"].sum())

    def update_state(self, queries: Queries, heatmaps: np.ndarray, losses: np.ndarray) -> None:
        """`heatmaps` has shape `(num_queries, 2, num_cells)`, and `losses` `(num_queries,)`."""
        columns = {"queries": np.ones(len(heatmaps)), "loss": losses}
        for index, role in enumerate(ROLES):
            masks = queries.masks[:, index]
            metrics = compute_all_metrics(masks, heatmaps[:, index], self._thresholds)
            columns |= {f"{role}_{name}": column for name, column in metrics.items()}
        for field, ids in get_query_inputs(queries.triplets).items():
            for name, column in columns.items():
                np.add.at(self._sums[field][name], ids, column)

    def compute_metrics(self) -> dict[str, float]:
        return {
            name: float(sums.sum() / self.query_count)
            for name, sums in list(self._sums["predicate"].items())
            if name != "queries"
        }

    def compute_breakdown(self) -> dict[str, dict[str, dict[str, float]]]:
        """Returns the mean metrics and the query count, by query field and then by name."""
        return {
            field: {
                self._names[field][label]: {key: sums[label] / count for key, sums in table.items()}
                | {"queries": int(count)}
                for label, count in enumerate(table["queries"])
                if count
            }
            for field, table in self._sums.items()
        }

    def compute_label_means(self, fields: Sequence[str]) -> dict[str, tuple[int, dict[str, float]]]:
        """Returns the count and the mean metrics of each name that occurs in the query `fields`.

        For a role, only that role's heatmaps count, and the metric names lose their prefix.
        """
        counts = np.sum([self._sums[field]["queries"] for field in fields], axis=0)
        totals: Arrays = defaultdict(np.zeros(len(counts)).copy)
        for field in fields:
            prefix = f"{field}_" if field in ROLES else ""
            for name, sums in self._sums[field].items():
                if name != "queries" and name.startswith(prefix):
                    totals[name.removeprefix(prefix)] += sums
        return {
            self._names[fields[0]][label]: (
                int(count),
                {name: float(sums[label] / count) for name, sums in totals.items()},
            )
            for label, count in enumerate(counts)
            if count
        }


def _align_class_masks(run: Run[Options], store: Store) -> np.ndarray | None:
    """Returns the baseline's masks for the split's classes. An unknown class gets their mean."""
    if (masks := run.priors.get("class_masks")) is None:
        return None
    labels = run.vocabulary.objects.find_ids(store.vocabulary.objects)
    return np.concatenate([masks, masks.mean(axis=0, keepdims=True)])[labels]


class HeatmapEvaluator(Evaluator[Arrays]):
    """Validation has no variants in which entities are masked."""

    def __init__(
        self,
        run: Run[Options],
        store: Store,
        options: MetricOptions = _DEFAULT_OPTIONS,
        *,
        is_validation: bool,
    ) -> None:
        mask_rates = options.subject_droprate, options.object_droprate
        requires_discovery = options.discovery or options.always_drop_file or any(mask_rates)
        if requires_discovery and not run.options.discovery:
            raise InputError("Entities can be masked only for a run trained with --discovery.")
        self._run = run
        self._store = store
        self._vocabulary = store.vocabulary
        self._options = options
        self._mask_rates = {_MAIN_VARIANT: mask_rates}
        if run.options.discovery and not is_validation:
            self._mask_rates |= _DISCOVERY_MASK_RATES
        self._masked_classes = run.priors.get("always_hidden", np.empty(0))
        if path := options.always_drop_file:
            self._masked_classes = read_masked_classes(path, run.vocabulary.objects)
        self._class_masks = _align_class_masks(run, store)
        self._model = run.get_or_create_resource(HeatmapModel)
        self._load_features = create_backbone_feature_loader(run, store)

    def is_evaluated(self, scene: Scene) -> bool:
        # The random masking of the other models depends on which images share a batch.
        return len(scene.relations) > 0 or not self._run.options.open_vocabulary

    def reset_state(self) -> None:
        thresholds = self._options.heatmap_threshold or self._run.options.heatmap_threshold
        self._variants = {
            name: QueryMetrics(self._vocabulary, thresholds) for name in self._mask_rates
        }
        self._baseline = QueryMetrics(self._vocabulary, thresholds)
        self._rng = np.random.default_rng(self._options.seed)
        self._pending_batch: list[tuple[int, Arrays, Queries]] = []
        self._error_analysis = QueryErrorAnalysis(
            self._vocabulary,
            self._run.options.heatmap_size,
            min(thresholds, key=lambda threshold: abs(threshold - 0.5)),
        )

    def load_inputs(self, index: int) -> Arrays:
        return self._load_features(index)

    def update_state(self, index: int, scene: Scene, inputs: Arrays) -> None:
        if len(self._pending_batch) == _IMAGES_PER_BATCH:
            self._evaluate_pending_batch()
        queries = get_scene_queries(scene, self._run.options.heatmap_size)
        self._pending_batch.append((index, inputs, queries))

    def compute_metrics(self) -> MetricResults:
        self._evaluate_pending_batch()
        main = self._variants[_MAIN_VARIANT]
        if self._options.breakdown:
            write_json(self._options.breakdown, main.compute_breakdown())
        metrics = main.compute_metrics() | {
            f"{variant}/{name}": value
            for variant, accumulator in self._variants.items()
            for name, value in accumulator.compute_metrics().items()
            if variant != _MAIN_VARIANT and re.search(r"iou_\d", name)
        }
        size, rates = self._run.options.heatmap_size, self._mask_rates[_MAIN_VARIANT]
        protocol = f"Means over {main.query_count:,} queries on a {size}x{size} grid."
        if any(rates) or len(self._masked_classes):
            protocol += (
                f" Entities are masked at the rates {rates}, and {len(self._masked_classes)} "
                "classes always."
            )
        protocol += " Baseline: each class's mean mask." if self._baseline.query_count else ""
        return MetricResults(protocol, metrics, self._baseline.compute_metrics())

    def compute_breakdown(self) -> Breakdown:
        def compute_label_scores(fields: Sequence[str]) -> dict[str, LabelScores]:
            means = self._variants[_MAIN_VARIANT].compute_label_means(fields)
            baseline = self._baseline.compute_label_means(fields)
            return {
                name: LabelScores(count, metrics, baseline[name][1] if baseline else {})
                for name, (count, metrics) in means.items()
            }

        return Breakdown(compute_label_scores(ROLES), compute_label_scores(["predicate"]))

    def get_error_analyses(self) -> list[QueryErrorAnalysis]:
        return [self._error_analysis]

    def _evaluate_pending_batch(self) -> None:
        indices, image_features, image_queries = zip(*self._pending_batch, strict=True)
        self._pending_batch = []
        features = stack_with_padding(image_features)
        queries = Queries(*map(np.concatenate, zip(*image_queries, strict=True)))
        for variant, rates in self._mask_rates.items():
            ids = stack_with_padding(
                [self._mask_entities(triplets, rates) for triplets, _ in image_queries]
            )
            outputs = self._model.call_head(features | ids)
            heatmaps = np.stack([outputs[role] for role in ROLES], axis=2)[ids["predicate"] >= 0]
            self._accumulate(self._variants[variant], queries, heatmaps)
            if self.needs_error_analyses and variant == _MAIN_VARIANT:
                self._analyze_errors(indices, image_queries, heatmaps)
        if self.needs_baseline and self._class_masks is not None:
            heatmaps = get_baseline_heatmaps(self._class_masks, queries.triplets)
            self._accumulate(self._baseline, queries, heatmaps)

    def _analyze_errors(
        self, indices: Sequence[int], image_queries: Sequence[Queries], heatmaps: np.ndarray
    ) -> None:
        """`heatmaps` contains the queries of all the scenes at `indices`, concatenated."""
        offsets = np.cumsum([len(queries.triplets) for queries in image_queries])
        for index, queries, image_heatmaps in zip(
            indices, image_queries, np.split(heatmaps, offsets[:-1]), strict=True
        ):
            self._error_analysis.update_state(index, self._store[index], queries, image_heatmaps)

    def _mask_entities(self, triplets: np.ndarray, rates: tuple[float, float]) -> Arrays:
        unknown_id = self._run.options.num_objects
        return get_query_inputs(
            mask_query_entities(triplets, unknown_id, rates, self._masked_classes, self._rng)
        )

    def _accumulate(self, metrics: QueryMetrics, queries: Queries, heatmaps: np.ndarray) -> None:
        losses = np.sum(compute_query_loss(self._run.options, queries.masks, heatmaps), axis=1)
        metrics.update_state(queries, heatmaps, losses)
