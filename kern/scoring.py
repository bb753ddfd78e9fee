"""Evaluates PredCls, SGCls and SGGen, with the frequency baseline."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data.detections import Detections
from data.errors import InputError
from data.scene import Scene
from data.store import Store
from kern.config import MetricOptions, Mode, Options
from kern.inference import UNLABELED, GraphScorer, GraphScores, adapt_detections
from kern.knowledge import compute_predicate_prior, create_debiaser
from kern.stage_selection import StageSelector
from visrel.detector.box_sources import NO_DETECTIONS_NOTICE, SplitDetector
from visrel.detector.inference import describe_detector
from visrel.detector.preprocessing import create_feature_map_loader
from visrel.knowledge.pair_table import PairTable
from visrel.knowledge.priors import align_triplet_table, compute_zero_shot_mask, get_seen_triplets
from visrel.metrics.evaluator import Breakdown, Evaluator, MetricResults
from visrel.metrics.ranking import select_top_relations
from visrel.model_definition import Run
from visrel.recall.breakdown import compute_recall_breakdown
from visrel.recall.error_causes import ScoredPairs, TripletErrorAnalysis
from visrel.recall.matching import VISUAL_GENOME, Recall, merge_recall_metrics
from visrel.recall.triplets import Triplets

KS = (20, 50, 100)
_DEFAULT_OPTIONS = MetricOptions()


class ModeRecalls:
    """The recall of one system in each mode, with and without the graph constraint."""

    def __init__(self) -> None:
        self.recalls: dict[str, Recall] = defaultdict(lambda: Recall(VISUAL_GENOME, KS))

    def update_state(
        self, mode: str, ground_truth: Triplets, is_zero_shot: np.ndarray | None, graph: GraphScores
    ) -> None:
        scores = graph.triplet_scores
        for name, k in ((mode, 1), (f"{mode}_unconstrained", None)):
            relations, _ = select_top_relations(graph.pairs, scores, k)
            predictions = Triplets.from_relations(graph.boxes, graph.labels, relations)
            self.recalls[name].update_state(ground_truth, predictions, is_zero_shot)

    def compute_predicate_recalls(self, mode: str) -> dict[int, float]:
        """Returns R@50 by predicate id."""
        recalls = self.recalls[mode].compute_predicate_recalls()
        return {predicate: values[KS.index(50)] for predicate, values in recalls.items()}

    def compute_metrics(self) -> dict[str, float]:
        return merge_recall_metrics(self.recalls)


def _select_modes(options: Options, metric_options: MetricOptions, has_boxes: bool) -> list[Mode]:
    """Returns the modes of `--mode`, or else all that the run supports."""
    is_supported: dict[Mode, bool] = {
        "predcls": True,
        "sgcls": options.can_classify_boxes,
        "sgdet": bool(options.detector) or has_boxes,
    }
    if "sgcls" in metric_options.mode and not is_supported["sgcls"]:
        raise InputError("--mode sgcls needs a run with an object graph or a detector.")
    if "sgdet" in metric_options.mode and not is_supported["sgdet"]:
        raise InputError("This run has no detector, so --mode sgdet needs --detections.")
    requested_modes = metric_options.mode or is_supported
    return [mode for mode in is_supported if is_supported[mode] and mode in requested_modes]


def _select_validation_modes(options: Options) -> list[Mode]:
    return ["sgdet"] if options.mode == "sgdet" else sorted({"predcls", options.mode})


def _group_modes[T](modes: list[Mode], values: Iterable[T]) -> list[tuple[T, list[Mode]]]:
    """Groups the modes whose value is the same object, so that they share its computation."""
    groups: dict[int, tuple[T, list[Mode]]] = {}
    for mode, value in zip(modes, values, strict=True):
        groups.setdefault(id(value), (value, []))[1].append(mode)
    return list(groups.values())


class _Inputs(NamedTuple):
    """`features` has the feature map for each mode, and is empty if the model reads no pixels."""

    features: dict[Mode, np.ndarray]
    detections: Detections | None


class SceneGraphEvaluator(Evaluator[_Inputs]):
    """Validation covers only the modes that the current stage trains."""

    def __init__(
        self,
        run: Run[Options],
        store: Store,
        options: MetricOptions = _DEFAULT_OPTIONS,
        *,
        is_validation: bool,
    ) -> None:
        options.validate_run_options(run.options)
        self._run = run
        self._store = store
        self._chart_path = options.chart
        self._debiaser = create_debiaser(run.priors, options.debias)
        needs_boxes = not is_validation and "sgdet" in (options.mode or ["sgdet"])
        self._detector = SplitDetector.from_options(options, run, store) if needs_boxes else None
        self._modes = (
            _select_validation_modes(run.options)
            if is_validation
            else _select_modes(run.options, options, self._detector is not None)
        )
        self._stages = run.get_or_create_resource(StageSelector)
        self._scorers = {
            mode: self._stages.get_stage(mode).get_or_create_resource(GraphScorer)
            for mode in self._modes
        }
        backbone_stages = map(self._stages.get_backbone_stage, self._modes)
        self._feature_loaders = [
            (create_feature_map_loader(stage, store), modes)
            for stage, modes in _group_modes(self._modes, backbone_stages)
            if run.options.pixels
        ]
        # The split's ids differ from the model's if the run has an open vocabulary.
        self._predicate_ids = run.vocabulary.predicates.get_ids(store.vocabulary.predicates)
        self._seen_triplets = get_seen_triplets(run, store.vocabulary, is_validation)
        prior = compute_predicate_prior(run.priors)
        frequencies = PairTable(prior.index[1:, 1:], prior.rows[:, 1:])
        self._frequencies = align_triplet_table(frequencies, run.vocabulary, store.vocabulary)

    def is_evaluated(self, scene: Scene) -> bool:
        return len(scene.relations) > 0

    def reset_state(self) -> None:
        self._model_recalls, self._baseline_recalls = ModeRecalls(), ModeRecalls()
        self._has_detections = False
        self._error_analyses = {
            mode: TripletErrorAnalysis(mode, self._store.vocabulary, VISUAL_GENOME, k=1)
            for mode in self._modes
            if self.needs_error_analyses
        }

    def load_inputs(self, index: int) -> _Inputs:
        features: dict[Mode, np.ndarray] = {}
        for load_features, modes in self._feature_loaders:
            features |= dict.fromkeys(modes, load_features(index)["features"])
        return _Inputs(features, self._detector.load_detections(index) if self._detector else None)

    def update_state(self, index: int, scene: Scene, inputs: _Inputs) -> None:
        ground_truth = Triplets.from_scene(scene)
        is_zero_shot = compute_zero_shot_mask(self._seen_triplets, ground_truth.labels)
        for mode, graph in self._predict_graphs(scene, inputs):
            probabilities = self._debiaser.adjust_probabilities(graph.probabilities)
            graph = graph._replace(probabilities=probabilities[:, self._predicate_ids])
            self._model_recalls.update_state(mode, ground_truth, is_zero_shot, graph)
            if analysis := self._error_analyses.get(mode):
                pairs = ScoredPairs(graph.boxes, graph.labels, graph.pairs, graph.triplet_scores)
                analysis.update_state(index, self._model_recalls.recalls[mode].matches[-1], pairs)
            # Outside PredCls, the baseline changes with the model's boxes and labels.
            if self.needs_baseline or mode != "predcls":
                prior = self._frequencies[*graph.labels[graph.pairs].T]
                baseline = graph._replace(probabilities=prior)
                self._baseline_recalls.update_state(mode, ground_truth, is_zero_shot, baseline)

    def compute_metrics(self) -> MetricResults:
        if self._chart_path:
            self._draw_chart(self._chart_path)
        recall = self._model_recalls.recalls[self._modes[0]]
        protocol = (
            f"One predicate per pair unless unconstrained; {recall.describe_protocol()}. "
            "Baseline: the frequency table, on the same boxes and names."
        )
        protocol = self._debiaser.extend_protocol(protocol)
        if self._run.options.require_overlap and "sgdet" in self._modes:
            protocol += " In sgdet, only pairs of overlapping boxes are ranked."
        if self._run.options.earlier_stages:
            stage_names = (f"{mode} by {self._stages.get_stage_name(mode)}" for mode in self._modes)
            protocol += f" Stages: {', '.join(stage_names)}."
        if self._detector:
            protocol = self._detector.extend_protocol(protocol)
        elif "sgdet" in self._modes:
            notice = "" if self._has_detections else NO_DETECTIONS_NOTICE
            protocol = f"{notice}{protocol} Detections: {describe_detector()}."
        return MetricResults(
            protocol,
            self._model_recalls.compute_metrics(),
            self._baseline_recalls.compute_metrics(),
        )

    def compute_breakdown(self) -> Breakdown:
        return compute_recall_breakdown(
            self._store.vocabulary, self._model_recalls.recalls, self._baseline_recalls.recalls
        )

    def get_error_analyses(self) -> list[TripletErrorAnalysis]:
        return list(reversed(self._error_analyses.values()))

    def _predict_graphs(self, scene: Scene, inputs: _Inputs) -> Iterator[tuple[Mode, GraphScores]]:
        label_sets = {"predcls": scene.labels, "sgcls": np.full_like(scene.labels, UNLABELED)}
        box_modes = [mode for mode in self._modes if mode in label_sets]
        for scorer, modes in _group_modes(box_modes, map(self._scorers.__getitem__, box_modes)):
            graphs = scorer.predict_from_boxes(
                inputs.features.get(modes[0]),
                scene.size,
                scene.boxes,
                *(label_sets[mode] for mode in modes),
                classes=self._store.vocabulary.objects,
            )
            yield from zip(modes, graphs, strict=True)
        if "sgdet" in self._modes:
            graph = self._predict_detected_graph(scene, inputs)
            self._has_detections |= len(graph.boxes) > 0
            yield "sgdet", graph

    def _predict_detected_graph(self, scene: Scene, inputs: _Inputs) -> GraphScores:
        scorer, features = self._scorers["sgdet"], inputs.features.get("sgdet")
        if not (self._detector and inputs.detections):
            return scorer.predict_from_image(features, scene.size)
        options, classes = self._run.options, self._store.vocabulary.objects
        detections = adapt_detections(options, self._detector.detector, inputs.detections)
        detections = self._detector.select_usable(detections, scene, options.can_classify_boxes)
        return scorer.predict_from_detections(
            features, scene.size, detections, classes, options.require_overlap
        )

    def _draw_chart(self, path: Path) -> None:
        from kern.chart import draw_recalls  # Matplotlib is slow to import.

        mode = self._modes[0]
        systems = {
            "KERN": self._model_recalls.compute_predicate_recalls(mode),
            "frequency baseline": self._baseline_recalls.compute_predicate_recalls(mode),
        }
        draw_recalls(
            path, f"{mode}, {self._store.split}", systems, self._store.vocabulary.predicates
        )
