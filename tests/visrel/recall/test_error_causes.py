"""Hand-worked cases for the causes of missed triplets, and for per-label recall."""

import numpy as np
import pytest

from data.boxes import list_ordered_pairs
from data.scene import Scene
from data.vocabulary import Vocabulary
from visrel.metrics.error_analysis import MAX_MISSES_PER_CAUSE, Cause
from visrel.metrics.ranking import select_top_relations
from visrel.recall.breakdown import compute_recall_breakdown
from visrel.recall.error_causes import ScoredPairs, TripletErrorAnalysis
from visrel.recall.matching import VISUAL_GENOME, VRD, Recall
from visrel.recall.triplets import NO_TRIPLETS, Triplets

VOCABULARY = Vocabulary.from_names(["person", "horse", "cow"], ["ride", "feed"])
BOXES = np.array([[20 * index, 0, 20 * index + 10, 10] for index in range(12)], np.float32)


def create_ground_truth(relations, labels=(0, 1)):
    scene = Scene.from_lists("a", (300, 20), BOXES[: len(labels)], labels, relations)
    return Triplets.from_scene(scene)


def create_graph(labels=(0, 1), boxes=BOXES, pair_scores=(0.9, 0.1), distractor_count=0):
    """`pair_scores` belong to the pair (0, 1), which `distractor_count` other pairs outrank."""
    pairs = list_ordered_pairs(len(labels))
    scores = np.zeros((len(pairs), 2))
    scores[:1] = pair_scores
    scores[1 : 1 + distractor_count, 0] = 1
    return ScoredPairs(boxes[: len(labels)], np.array(labels, int), pairs, scores)


def analyze_image(graph, relations=((0, 0, 1),), protocol=VRD, k=1, image_count=1):
    top_relations, _ = select_top_relations(graph.pairs, graph.scores, k)
    predictions = Triplets.from_relations(graph.boxes, graph.labels, top_relations)
    recall = Recall(protocol)
    recall.update_state(create_ground_truth(relations), predictions)
    analysis = TripletErrorAnalysis("sgdet", VOCABULARY, protocol, k)
    for index in range(image_count):
        analysis.update_state(index, recall.matches[0], graph)
    return analysis


MANY_LABELS = (0, 1, *[2] * 10)


@pytest.mark.parametrize(
    ("graph", "cause", "detail", "confusions"),
    [
        (create_graph(()), Cause.BOX_NOT_FOUND, "no detections", {}),
        (create_graph(boxes=BOXES[::2]), Cause.BOX_NOT_FOUND, "best object IoU 0.00", {}),
        (create_graph((0, 2)), Cause.WRONG_CLASS, "", {("horse", "cow"): 1}),
        (
            create_graph(pair_scores=(0.1, 0.9)),
            Cause.WRONG_PREDICATE,
            "ground-truth predicate ranks 2 of 2",
            {("ride", "feed"): 1},
        ),
        (create_graph(MANY_LABELS, distractor_count=50), Cause.RANKED_TOO_LOW, "rank 51", {}),
        (
            create_graph(MANY_LABELS, distractor_count=100),
            Cause.RANKED_TOO_LOW,
            "not in the top 100",
            {},
        ),
        (
            create_graph()._replace(pairs=np.empty((0, 2), int), scores=np.empty((0, 2))),
            Cause.RANKED_TOO_LOW,
            "the pair is not scored",
            {},
        ),
    ],
)
def test_missed_triplet_has_expected_cause(graph, cause, detail, confusions):
    analysis = analyze_image(graph)
    assert analysis.cause_counts == {cause: 1}
    assert [miss.detail for miss in analysis.misses[cause]] == [detail]
    assert analysis.confusions[cause] == confusions


def test_recalled_triplet_is_not_a_miss():
    at_rank_50 = analyze_image(create_graph(MANY_LABELS, distractor_count=49))
    second_predicate = analyze_image(create_graph(pair_scores=(0.1, 0.9)), k=None)
    for analysis in (at_rank_50, second_predicate):
        assert (analysis.total_count, analysis.cause_counts, analysis.worst_images) == (1, {}, [])


@pytest.mark.parametrize(
    ("protocol", "expected"), [(VRD, {Cause.DUPLICATE: 1}), (VISUAL_GENOME, {})]
)
def test_duplicate_triplet_is_missed_only_with_exclusive_matching(protocol, expected):
    assert analyze_image(create_graph(), [(0, 0, 1)] * 2, protocol).cause_counts == expected


def test_stored_misses_and_images_are_bounded():
    analysis = analyze_image(create_graph(()), [(0, 0, 1)] * 60, image_count=20)
    assert analysis.cause_counts == {Cause.BOX_NOT_FOUND: 1200}
    assert len(analysis.misses[Cause.BOX_NOT_FOUND]) == MAX_MISSES_PER_CAUSE
    assert [len(image.outcomes) for image in analysis.worst_images] == [10] * 10


@pytest.mark.parametrize(("protocol", "person_recall"), [(VRD, 1 / 3), (VISUAL_GENOME, 1 / 4)])
def test_triplet_counts_once_for_each_distinct_class(protocol, person_recall):
    first_image = create_ground_truth([(0, 0, 1), (0, 1, 2)], labels=(0, 1, 0))
    recall = Recall(protocol, [50])
    recall.update_state(first_image, first_image.take(slice(1)))
    recall.update_state(create_ground_truth([(0, 0, 1)]), NO_TRIPLETS)
    actual = [
        {name: (entry.count, entry.metrics["sgdet/R@50"]) for name, entry in scores.items()}
        for scores in compute_recall_breakdown(VOCABULARY, {"sgdet": recall}, {})
    ]
    assert actual == [
        {"person": (3, person_recall), "horse": (2, 0.5)},
        {"ride": (2, 0.5), "feed": (1, 0)},
    ]
