import numpy as np
import pytest
import tensorflow as tf

from data.scene import Scene
from reasoning.votes import classify_spatial_relations, compute_lifts, compute_votes

LAMP, TABLE, RUG = range(3)
TOP_BOX, MIDDLE_BOX, BOTTOM_BOX = [0, 0, 10, 10], [0, 8, 10, 18], [0, 30, 10, 40]


def test_spatial_relation_encodes_direction_and_overlap():
    voters = tf.constant(
        [[9, 8, 19, 18], [10, 8, 20, 18], TOP_BOX, [0, -9, 9, 0], [0, 9, 10, 19], BOTTOM_BOX]
    )
    relations = classify_spatial_relations(tf.constant([MIDDLE_BOX]), voters)
    assert relations.numpy().tolist() == [0, 1, 2, 3, 4, 5]


def test_votes_favor_the_classes_counted_above_and_below_the_voter():
    scenes = [
        Scene.from_lists("", (10, 40), [TOP_BOX, MIDDLE_BOX, BOTTOM_BOX], [LAMP, TABLE, RUG]),
        Scene.from_lists("", (10, 40), [], []),
    ]
    logits = np.zeros((1, 3, 4), np.float32)
    logits[0, 1, 1 + TABLE] = 9
    boxes = np.array([[TOP_BOX, MIDDLE_BOX, BOTTOM_BOX]], np.float32)
    lifts = compute_lifts(scenes * 20, 3)
    votes = compute_votes(lifts, boxes, tf.ones((1, 3), bool), logits)[0].numpy()
    assert votes[[0, 2], 1:].argmax(axis=1).tolist() == [LAMP, RUG]


@pytest.mark.parametrize("box_count", [1, 2, 5])
def test_votes_match_per_pair_reference(box_count):
    rng = np.random.default_rng(box_count)
    boxes = np.sort(rng.uniform(0, 99, (box_count, 2, 2)), axis=1).reshape(-1, 4).astype("f")
    lifts, logits = rng.uniform(0.2, 3, (6, 3, 3)).astype("f"), rng.normal(size=(box_count, 4))
    expected = np.zeros((box_count, 4))
    for receiver, voter in np.argwhere(~np.eye(box_count, dtype=bool)):
        probabilities = np.exp(logits[voter, 1:]) / np.exp(logits[voter, 1:]).sum()
        relation = classify_spatial_relations(boxes[receiver], boxes[voter])
        expected[receiver, 1:] += np.log(lifts[relation] @ probabilities) / (box_count - 1) ** 0.5
    valid_mask = tf.ones((1, box_count), bool)
    actual = compute_votes(lifts, boxes[None], valid_mask, logits[None].astype("f"))
    np.testing.assert_allclose(actual[0], expected, atol=1e-5)
