import numpy as np

from visrel.recall.matching import UNMATCHED, VRD, Recall
from visrel.recall.triplets import Triplets


def test_recall_keeps_the_rank_and_match_of_each_ground_truth_triplet():
    boxes = np.array([[0, 0, 9, 9], [20, 20, 39, 39]], np.float32)
    labels = np.array([0, 1])
    ground_truth = Triplets.from_relations(boxes, labels, np.array([[0, 0, 1], [1, 2, 0]]))
    predictions = Triplets.from_relations(boxes + 1, labels, np.array([[0, 1, 1], [1, 2, 0]]))
    recall = Recall(VRD, (1, 2))
    recall.update_state(ground_truth, predictions)
    [matches] = recall.matches
    assert matches.ranks.tolist() == [UNMATCHED, 1]
    np.testing.assert_array_equal(matches.matched_boxes, [boxes[::-1] + 1])
    assert recall.compute_metrics() == {"R@1": 0, "R@2": 0.5, "mR@1": 0, "mR@2": 0.5}
