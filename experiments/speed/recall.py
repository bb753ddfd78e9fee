"""Times all recall metrics on 1,000 images, against a matcher that loops over the predictions."""

import functools
from pathlib import Path

import numpy as np

from data.boxes import compute_iou, list_ordered_pairs
from dsr.scoring import Candidates, TaskRecalls
from experiments.speed.scenes import PREDICATE_COUNT, generate_scene
from experiments.speed.timing import Timing, time_call
from kern.inference import GraphScores
from kern.scoring import ModeRecalls
from visrel.recall.triplets import Triplets


def _count_reference_hits(ground_truth: Triplets, predictions: Triplets, k: int) -> int:
    matched_indices: set[int] = set()
    for labels, boxes in zip(predictions.labels[:k], predictions.boxes, strict=False):
        for index, expected_labels in enumerate(ground_truth.labels):
            is_candidate = index not in matched_indices and (labels == expected_labels).all()
            if is_candidate and compute_iou(boxes, ground_truth.boxes[index]).min() >= 0.5:
                matched_indices.add(index)
                break
    return len(matched_indices)


def time_recall_metrics(package: str, _: Path) -> Timing:
    """Starts from pair scores. The baseline computes only R@50 and R@100, from ranked triplets."""
    rng = np.random.default_rng(0)
    cases = []
    for scene in (generate_scene(rng, "") for _ in range(1000)):
        box_count = len(scene.boxes)
        pairs = list_ordered_pairs(box_count)
        candidates = Candidates(scene.boxes, scene.labels, np.ones(box_count), pairs)
        scores = rng.random((len(pairs), PREDICATE_COUNT), np.float32)
        is_zero_shot = rng.random(len(scene.relations)) < 0.15
        cases.append((Triplets.from_scene(scene), is_zero_shot, candidates, scores))

    def compute_metrics() -> object:
        tasks, modes = TaskRecalls(), ModeRecalls()
        for ground_truth, is_zero_shot, candidates, scores in cases:
            if package == "dsr":
                tasks.update_state("relationship", ground_truth, is_zero_shot, candidates, scores)
            else:
                graph = GraphScores(*candidates, scores)
                modes.update_state("sgcls", ground_truth, is_zero_shot, graph)
        return tasks.compute_metrics(), modes.compute_metrics()

    ranked_cases = [
        (ground_truth, candidates.rank_triplets(scores, None))
        for ground_truth, _, candidates, scores in cases
    ]
    reference_seconds = time_call(
        lambda: [_count_reference_hits(*case, k) for k in (50, 100) for case in ranked_cases]
    )
    return Timing(time_call(compute_metrics), reference_seconds)


TIMINGS = {
    f"{package}-recall": functools.partial(time_recall_metrics, package)
    for package in ("dsr", "kern")
}
