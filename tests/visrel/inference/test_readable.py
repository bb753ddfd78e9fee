import numpy as np
import pytest
import tensorflow as tf

from data.boxes import list_ordered_pairs
from data.detections import Detections
from data.vocabulary import LabelMap
from visrel.inference import readable, selection
from visrel.metrics.ranking import select_top_relations

PREDICATES = LabelMap(["on", "ride", "has", "wear", "next to", "above"])


def select_edges(scores_by_edge, object_count=4, labels=None):
    """Returns the edges above the default threshold. Every box has the score 0.9."""
    pairs = list_ordered_pairs(object_count)
    labels = tf.constant(labels or list(range(object_count)))
    objects = readable.Objects(None, labels, tf.fill([object_count], 0.9))
    table = np.full((object_count, object_count, len(PREDICATES)), 1e-6, np.float32)
    for (subject, predicate, object_index), score in scores_by_edge.items():
        table[subject, object_index, PREDICATES.get_id(predicate)] = score
    relations, _ = readable.select_relations(
        objects, pairs, tf.constant(table[*pairs.T]), PREDICATES, readable.MIN_EDGE_SCORE
    )
    return [
        (subject, PREDICATES[predicate], other) for subject, predicate, other in relations.numpy()
    ]


@pytest.mark.parametrize(("ride_score", "expected"), [(0.25, "ride"), (0.01, "on")])
def test_specific_predicate_replaces_vague_one_if_it_is_likely(ride_score, expected):
    assert select_edges({(0, "on", 1): 0.6, (0, "ride", 1): ride_score}) == [(0, expected, 1)]


def test_two_objects_have_one_edge():
    scores = {(0, "wear", 1): 0.7, (1, "on", 0): 0.6, (0, "next to", 1): 0.75}
    assert select_edges(scores) == [(0, "wear", 1)]


def test_garment_has_one_wearer():
    assert select_edges({(0, "wear", 2): 0.6, (1, "wear", 2): 0.7}) == [(1, "wear", 2)]


def test_person_wears_one_garment_of_each_name():
    scores = {(0, "wear", 1): 0.6, (0, "wear", 2): 0.7, (0, "wear", 3): 0.5}
    assert select_edges(scores, labels=[0, 1, 1, 2]) == [(0, "wear", 2), (0, "wear", 3)]


def test_at_most_three_edges_have_the_same_names():
    scores = {(index, "on", 0): 0.1 + index / 10 for index in range(1, 6)}
    subjects = [edge[0] for edge in select_edges(scores, 6, labels=[0, 2, 1, 1, 1, 1])]
    assert subjects == [5, 4, 3, 1]


def test_positional_edges_only_complete_a_sparse_graph():
    positions = {(0, "above", 1): 0.7, (0, "above", 2): 0.6, (2, "next to", 3): 0.5}
    assert set(select_edges(positions)) == {(0, "above", 1), (2, "next to", 3)}
    contacts = {(4, "on", 5): 0.5, (6, "on", 5): 0.5, (7, "on", 5): 0.5}
    assert set(select_edges(positions | contacts, 8)) == contacts.keys()


def test_duplicate_and_uncertain_boxes_are_dropped():
    rows = [
        ([0, 0, 100, 100], "desk", 0.9),
        ([2, 2, 100, 98], "table", 0.8),
        ([10, 10, 50, 90], "desk", 0.7),
        ([10, 10, 50, 90], "lamp", 0.6),
        ([200, 0, 300, 100], "desk", 0.5),
        ([400, 0, 500, 100], "cup", 0.01),
    ]
    selected = selection.select_distinct_objects(Detections.from_rows(rows))
    assert selected.scores.tolist() == pytest.approx([0.9, 0.6, 0.5])


def test_dropping_isolated_objects_renumbers_relations():
    keep_mask, relations = readable.drop_isolated_objects(
        tf.constant([0.9, 0.15, 0.12, 0.8]), tf.constant([[2, 5, 0]])
    )
    assert keep_mask.numpy().tolist() == [True, False, True, True]
    assert relations.numpy().tolist() == [[1, 5, 0]]


@pytest.mark.parametrize(("k", "top"), [(1, 100), (2, 7), (9, 30)])
def test_ranked_selection_orders_ties_as_evaluation_does(k, top):
    pairs = list_ordered_pairs(5)
    scores = np.random.default_rng(0).integers(0, 4, (len(pairs), 6)).astype(np.float32)
    actual = selection.select_ranked_relations(pairs, scores, k, top, -np.inf)
    for values, expected in zip(actual, select_top_relations(pairs, scores, k, top), strict=True):
        np.testing.assert_array_equal(values, expected)
