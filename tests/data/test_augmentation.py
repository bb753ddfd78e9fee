import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data.augmentation import HorizontalFlip, get_flipped_label_ids
from data.scene import Scene
from data.vocabulary import LabelMap, Vocabulary
from experiments.speed.scenes import generate_scene


def create_scene(predicate_id, is_subject_left):
    boxes = [[0, 0, 10, 10], [30, 0, 40, 10]][:: 1 if is_subject_left else -1]
    return Scene.from_lists("a", (50, 20), boxes, [0, 0], [(0, predicate_id, 1)])


@pytest.mark.parametrize("name", ["à gauche de", "の左", "westOf", "before"])
def test_predicate_with_a_direction_prevents_the_flip_in_any_language(name):
    scenes = [create_scene(0, is_subject_left=index > 0) for index in range(10)]
    scenes += [create_scene(1, is_subject_left=index % 2) for index in range(10)]
    flip = HorizontalFlip(Vocabulary.from_names(["cup"], [name, "près de"]), train_scenes=scenes)
    assert [flip(scene) is None for scene in scenes] == [True] * 10 + [False] * 10


def test_named_opposites_are_swapped_although_they_have_a_direction():
    scenes = [create_scene(0, is_subject_left=True), create_scene(1, is_subject_left=False)]
    flip = HorizontalFlip(Vocabulary.from_names(["cup"], ["leftOf", "rightOf"]), True, scenes)
    assert [flip(scene).relations[0, 1] for scene in scenes] == [1, 0]


def test_left_and_right_are_matched_as_whole_words_in_any_case_style():
    names = LabelMap(["frontLeftWheel", "frontRightWheel", "LEFT_ARM", "right_arm", "upright"])
    assert get_flipped_label_ids(names).tolist() == [1, 0, 3, 2, 4]


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(seed=st.integers(0, 2**32 - 1), box_count=st.integers(4, 20))
def test_flipping_twice_is_the_identity(seed, box_count):
    scene = generate_scene(np.random.default_rng(seed), "a", box_count)
    names = [f"{side} {index}" for index in range(100) for side in ("left", "right")]
    flip = HorizontalFlip(Vocabulary.from_names(names, names), train_scenes=[scene])
    assert (flip(scene).labels != scene.labels).all()
    restored = flip(flip(scene))
    np.testing.assert_allclose(restored.boxes, scene.boxes, atol=1e-3)
    np.testing.assert_array_equal(restored.labels, scene.labels)
    np.testing.assert_array_equal(restored.relations, scene.relations)
