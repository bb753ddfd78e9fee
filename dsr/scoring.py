"""Evaluates predicate, phrase and relationship detection, with a count-based baseline."""

import dataclasses
from typing import NamedTuple

import numpy as np
from PIL import Image

from data.boxes import list_ordered_pairs
from data.detections import Detections
from data.scene import Scene
from data.sequence import Arrays, stack_with_padding
from data.store import Store
from dsr.batches import create_appearance_loader, get_annotated_pairs, get_scene_inputs
from dsr.config import MetricOptions, Options
from dsr.inference import PairScorer, join_outputs
from dsr.priors import (
    compute_predicate_prior,
    compute_relationship_scores,
    create_debiaser,
    get_triplet_counts,
)
from visrel.detector.box_sources import SplitDetector
from visrel.inference.tracing import NO_PIXELS
from visrel.knowledge.class_vectors import ClassEmbedder
from visrel.knowledge.pair_table import PairTable
from visrel.knowledge.priors import align_triplet_table, compute_zero_shot_mask, get_seen_triplets
from visrel.metrics.evaluator import Breakdown, Evaluator, MetricResults
from visrel.metrics.ranking import select_top_relations
from visrel.model_definition import Run
from visrel.recall.breakdown import compute_recall_breakdown
from visrel.recall.error_causes import ScoredPairs, TripletErrorAnalysis
from visrel.recall.matching import VRD, Average, Recall, merge_recall_metrics
from visrel.recall.triplets import Triplets

_MAX_CACHED_PAIRS = 2000
_DEFAULT_OPTIONS = MetricOptions()


class Candidates(NamedTuple):
    """`(n, 4)` boxes with `(n,)` labels and confidences, and the `(m, 2)` pairs to rank."""

    boxes: np.ndarray
    labels: np.ndarray
    confidences: np.ndarray
    pairs: np.ndarray

    def rank_triplets(self, scores: np.ndarray, k: int | None) -> Triplets:
        """Ranks `(m, num_predicates)` scores, with at most `k` predicates per pair."""
        relations, _ = select_top_relations(self.pairs, scores, k)
        return Triplets.from_relations(self.boxes, self.labels, relations)


def compute_baseline_scores(table: PairTable, task: str, candidates: Candidates) -> np.ndarray:
    """Scores each pair from only its two classes and its boxes' confidences."""
    _, labels, confidences, pairs = candidates
    prior = table[*labels[pairs].T]
    if task == "predicate":
        return prior
    return compute_relationship_scores(np.zeros_like(prior), prior, pairs, confidences).numpy()


class TaskRecalls:
    """The recall of one system in every task."""

    def __init__(self, k: int | None = None, average: Average = "pooled") -> None:
        self._k = k
        self.protocol = dataclasses.replace(VRD, average=average)
        self.recalls: dict[str, Recall] = {}

    def get_predicate_limit(self, task: str) -> int | None:
        """Returns the maximum number of predicates per pair, or None for all."""
        return 1 if task == "predcls" else self._k

    def update_state(
        self,
        task: str,
        ground_truth: Triplets,
        is_zero_shot: np.ndarray,
        candidates: Candidates,
        scores: np.ndarray,
    ) -> None:
        predictions = {task: candidates.rank_triplets(scores, self.get_predicate_limit(task))}
        if task == "predicate" and self._k != 1:
            predictions["predicate_k1"] = candidates.rank_triplets(scores, 1)
        if task == "relationship":
            predictions["phrase"] = predictions[task]
        for name, triplets in predictions.items():
            if name not in self.recalls:
                protocol = dataclasses.replace(self.protocol, phrase=name == "phrase")
                self.recalls[name] = Recall(protocol)
            self.recalls[name].update_state(ground_truth, triplets, is_zero_shot)

    def compute_metrics(self) -> dict[str, float]:
        return merge_recall_metrics(self.recalls)


class _Inputs(NamedTuple):
    image: Image.Image | None
    cached_features: Arrays | None
    detections: Detections | None


class RankingEvaluator(Evaluator[_Inputs]):
    """Validation ranks all pairs only if training used unannotated ones."""

    def __init__(
        self,
        run: Run[Options],
        store: Store,
        options: MetricOptions = _DEFAULT_OPTIONS,
        *,
        is_validation: bool,
    ) -> None:
        self._run = run
        self._store = store
        self._options = options
        self._obj_prior = run.options.obj_prior if options.obj_prior is None else options.obj_prior
        self._is_validation = is_validation
        self._scorer = run.get_or_create_resource(PairScorer)
        self._debiaser = create_debiaser(run.priors, options.debias)
        self._detector = None if is_validation else SplitDetector.from_options(options, run, store)
        # The split's ids differ from the model's if the run has an open vocabulary.
        classes, predicates = vocabulary = store.vocabulary
        self._model_labels, self._class_vectors = ClassEmbedder(run).embed_names(classes)
        self._predicate_ids = run.vocabulary.predicates.get_ids(predicates)
        self._seen_triplets = get_seen_triplets(run, vocabulary, is_validation)
        counts = align_triplet_table(get_triplet_counts(run.priors), run.vocabulary, vocabulary)
        self._baseline_table = compute_predicate_prior(counts, smoothing=1)
        self._load_cached_features = None
        if is_validation and run.cache and run.options.pixels and not run.options.trains_backbone:
            pair_count = _MAX_CACHED_PAIRS if run.options.unannotated_pairs else 0
            self._load_cached_features = create_appearance_loader(run, store, pair_count)

    def is_evaluated(self, scene: Scene) -> bool:
        return len(scene.relations) > 0

    def reset_state(self) -> None:
        self._model_recalls = TaskRecalls(self._options.k, self._options.average)
        self._baseline_recalls = TaskRecalls(self._options.k, self._options.average)
        self._error_analyses: dict[str, TripletErrorAnalysis] = {}

    def load_inputs(self, index: int) -> _Inputs:
        if self._load_cached_features:
            return _Inputs(None, self._load_cached_features(index), None)
        image = self._store.read_image(index) if self._run.options.pixels else None
        detections = self._detector.load_detections(index) if self._detector else None
        return _Inputs(image, None, detections)

    def update_state(self, index: int, scene: Scene, inputs: _Inputs) -> None:
        tasks = self._list_candidates(scene, inputs.detections)
        if inputs.cached_features:
            task_scores = self._score_cached_features(scene, inputs.cached_features, tasks)
        else:
            task_scores = self._score_image(scene, inputs.image, tasks)
        ground_truth = Triplets.from_scene(scene)
        is_zero_shot = compute_zero_shot_mask(self._seen_triplets, ground_truth.labels)
        for (task, candidates), scores in zip(tasks.items(), task_scores, strict=True):
            if task == "predicate":
                scores = scores[:, :-1]  # The pairs are given, so their relatedness is not used.
            else:
                _, labels, confidences, pairs = candidates
                scores = self._scorer.compute_ranking_scores(
                    scores, self._model_labels[labels], pairs, confidences
                )
            scores = self._debiaser.adjust_log_scores(scores)[:, self._predicate_ids]
            arguments = task, ground_truth, is_zero_shot, candidates
            self._model_recalls.update_state(*arguments, scores)
            if self.needs_error_analyses:
                graph = ScoredPairs(candidates.boxes, candidates.labels, candidates.pairs, scores)
                self._analyze_errors(task, index, graph)
            if self.needs_baseline:
                baseline_scores = compute_baseline_scores(self._baseline_table, task, candidates)
                self._baseline_recalls.update_state(*arguments, baseline_scores)

    def compute_metrics(self) -> MetricResults:
        k = self._options.k or len(self._store.vocabulary.predicates)
        protocol = (
            f"k={k} (1 in predicate_k1 and predcls), "
            f"{self._model_recalls.recalls['predicate'].describe_protocol()}. "
            "Baseline: the add-one count table."
        )
        protocol = self._debiaser.extend_protocol(protocol)
        protocol = self._detector.extend_protocol(protocol) if self._detector else protocol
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

    def _analyze_errors(self, task: str, index: int, graph: ScoredPairs) -> None:
        recalls = self._model_recalls
        if task not in self._error_analyses:
            self._error_analyses[task] = TripletErrorAnalysis(
                task, self._store.vocabulary, recalls.protocol, recalls.get_predicate_limit(task)
            )
        self._error_analyses[task].update_state(index, recalls.recalls[task].matches[-1], graph)

    def _list_candidates(
        self, scene: Scene, detections: Detections | None
    ) -> dict[str, Candidates]:
        ground_truth = scene.boxes, scene.labels, np.ones(len(scene.boxes), np.float32)
        tasks = {"predicate": Candidates(*ground_truth, get_annotated_pairs(scene)[0])}
        if not self._is_validation or self._run.options.unannotated_pairs:
            tasks["predcls"] = Candidates(*ground_truth, list_ordered_pairs(len(scene.boxes)))
        if self._detector and detections:
            boxes, names, scores = self._detector.select_usable(detections, scene)
            tasks["relationship"] = Candidates(
                boxes,
                self._store.vocabulary.objects.get_ids(names),
                scores if self._obj_prior else np.ones_like(scores),
                list_ordered_pairs(len(boxes)),
            )
        return tasks

    def _score_image(
        self, scene: Scene, image: Image.Image | None, tasks: dict[str, Candidates]
    ) -> list[np.ndarray]:
        """Scores the pairs of all tasks in one call, so that the backbone runs once."""
        boxes, labels, _, pairs = zip(*tasks.values(), strict=True)
        offsets = np.cumsum([0, *map(len, boxes[:-1])], dtype=np.int32)
        scores = self._scorer.compute_raw_scores(
            np.asarray(image) if self._run.options.pixels else NO_PIXELS,
            scene.size,
            np.concatenate(boxes),
            self._class_vectors[np.concatenate(labels)],
            np.concatenate(list(map(np.add, pairs, offsets, strict=True))),
        )
        return np.split(scores, np.cumsum(list(map(len, pairs)))[:-1])

    def _score_cached_features(
        self, scene: Scene, features: Arrays, tasks: dict[str, Candidates]
    ) -> list[np.ndarray]:
        """Pairs that are not in the cache get the score -inf."""
        fixed_inputs, row_inputs = get_scene_inputs(self._run, scene)
        row_inputs["candidate_pairs"] = features["pairs"]
        batch = stack_with_padding([fixed_inputs | row_inputs | features])
        scores = join_outputs(self._scorer.call_head(batch)).numpy()[0]
        box_count = len(scene.boxes)
        table = np.full((box_count, box_count, scores.shape[1]), -np.inf, np.float32)
        table[*features["pairs"].T] = scores
        return [table[*candidates.pairs.T] for candidates in tasks.values()]
