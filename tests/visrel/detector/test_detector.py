import numpy as np
import pytest
import tensorflow as tf

from data.boxes import compute_iou
from data.scene import Scene
from experiments.speed.scenes import generate_scene
from visrel.detector import geometry
from visrel.detector.scoring import match_detections
from visrel.layers.roi_align import crop_and_resize
from visrel.metrics.average_precision import compute_average_precision


@pytest.mark.parametrize("seed", range(5))
def test_iou_box_deltas_and_nms_match_their_definitions(seed):
    rng = np.random.default_rng(seed)
    boxes, reference_boxes = np.split(generate_scene(rng, "", 24).boxes, 2)
    np.testing.assert_allclose(
        geometry.compute_pairwise_iou(boxes, reference_boxes),
        compute_iou(boxes[:, None], reference_boxes),
        atol=1e-6,
    )
    deltas = geometry.encode_box_deltas(boxes, reference_boxes)
    np.testing.assert_allclose(
        geometry.decode_box_deltas(reference_boxes, deltas, 2000.0), boxes, atol=0.01
    )

    scores = rng.random((12, 1), np.float32)
    nms_scores = geometry.apply_per_class_nms(tf.constant(boxes[:, None]), scores)
    keep_mask = nms_scores.numpy()[:, 0] > 0
    is_suppressed_by = (compute_iou(boxes[:, None], boxes) > 0.3) & (scores < scores.T) & keep_mask
    np.testing.assert_array_equal(keep_mask, ~is_suppressed_by.any(axis=1))


@pytest.mark.parametrize("seed", range(3))
def test_crop_and_resize_matches_tensorflow(seed):
    rng = np.random.default_rng(seed)
    feature_maps = rng.random((2, 6, 9, 3), np.float32)
    boxes = np.sort(rng.uniform(-1, 9, (7, 2, 2)), axis=1).reshape(7, 4).astype(np.float32)
    image_indices = rng.integers(0, 2, 7, np.int32)
    normalized_boxes = boxes[:, [1, 0, 3, 2]] / [5, 8, 5, 8]
    expected = tf.image.crop_and_resize(feature_maps, normalized_boxes, image_indices, (4, 4))
    np.testing.assert_allclose(
        crop_and_resize(tf.constant(feature_maps), boxes, image_indices, 4), expected, atol=1e-5
    )


def test_ground_truth_box_matches_only_the_first_detection_of_its_class():
    scene = Scene.from_lists("", (99, 99), [[0, 0, 9, 9], [50, 50, 59, 59]], [0, 1], [])
    boxes = np.array([[50, 50, 59, 59], [0, 0, 9, 9], [1, 0, 9, 9], [50, 50, 59, 58]])
    is_true_positive = match_detections(scene, boxes, np.array([0, 0, 0, 1]))
    assert is_true_positive.tolist() == [False, True, False, True]
    ground_truth_count = 4
    average_precision = compute_average_precision(is_true_positive, ground_truth_count)
    assert average_precision == pytest.approx((1 / 2 + 2 / 4) / 4)
