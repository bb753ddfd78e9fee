import keras
import numpy as np
import pytest
import scipy.ndimage

from experiments.reference.ssas import ReferenceHead
from referring_relationships import Options, build_model, metrics
from referring_relationships.batches import split_into_batches
from referring_relationships.model import QUERY_FIELDS, ROLES, build_head
from referring_relationships.regions import convert_heatmaps_to_boxes


@pytest.mark.parametrize(("kernel_size", "depth"), [(3, 1), (4, 3), (7, 2)])
def test_head_with_padded_queries_matches_reference(kernel_size, depth):
    args = Options.of(
        recipe="shapes",
        num_objects=3,
        num_predicates=3,
        conv_predicate_kernel=kernel_size,
        nb_conv_att_map=depth,
    )
    rng = np.random.default_rng(kernel_size)
    features = rng.uniform(0, 1, (2, 5, 5, 64)).astype(np.float32)
    triplets = rng.integers(0, 3, (2, 3, 3), np.int32)
    triplets[0, 1:] = -1
    image_indices, rows = np.nonzero(triplets[..., 0] >= 0)
    head, reference = build_head(args, (5, 5, 64)), ReferenceHead(args)
    reference(features[image_indices], triplets[image_indices, rows])
    for name in ("embedding", "subject_dense", "object_dense"):
        getattr(reference, name).set_weights(head.get_layer(name).get_weights())
    for index, kernel in enumerate(head.get_layer("shifts").kernels):
        kernel.assign(rng.normal(0.1, 0.3, kernel.shape))
        for predicate, direction in np.ndindex(3, 2):
            conv = (reference.shifts, reference.inverse_shifts)[direction][predicate][index]
            conv.kernel.assign(np.moveaxis(kernel.numpy()[predicate, direction], 0, -1))

    actual = head(
        {"features": features} | dict(zip(QUERY_FIELDS, triplets.transpose(2, 0, 1), strict=True))
    )
    for role, expected in zip(
        ROLES, reference(features[image_indices], triplets[image_indices, rows]), strict=True
    ):
        assert np.ptp(expected) > 0.01
        np.testing.assert_allclose(actual[role].numpy()[image_indices, rows], expected, atol=1e-5)


def test_functional_model_round_trips_through_keras_format(tmp_path):
    model = build_model(Options.of(recipe="shapes", input_dim=32))
    assert (list(model.input), list(model.output)) == (["image", *QUERY_FIELDS], list(ROLES))
    inputs = {field: np.array([[1, 2]], np.int32) for field in QUERY_FIELDS}
    inputs["image"] = np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3), np.uint8)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(inputs)["subject"], model(inputs)["subject"])


def test_batches_contain_each_query_exactly_once():
    counts = np.random.default_rng(0).integers(0, 12, 30)
    batches = [
        [(image, row) for image, rows in items for row in range(rows.start, rows.stop)]
        for items in split_into_batches(counts, 5)
    ]
    assert [query for batch in batches for query in batch] == [
        (image, row) for image, count in enumerate(counts) for row in range(count)
    ]
    assert {len(batch) for batch in batches[:-1]} == {5}


def test_sim_of_exact_match_is_1_and_iou_bbox_fills_gaps():
    masks = np.ones((1, 9), np.float32)
    assert metrics.compute_saliency_metrics(masks, masks)["sim"] == pytest.approx(1)
    corners = np.array([[1, 0, 0, 0, 0, 0, 0, 0, 1]], np.float32)
    scores = metrics.compute_threshold_metrics(masks, corners, 0.5)
    assert (scores["iou"], scores["iou_bbox"]) == (pytest.approx(2 / 9), pytest.approx(1))


def test_metrics_are_finite_and_iou_is_bounded_by_precision_and_recall():
    rng = np.random.default_rng(0)
    masks = (rng.random((200, 16)) < rng.random((200, 1)) - 0.2).astype(np.float32)
    heatmaps = (rng.random((200, 16)) * (rng.random((200, 1)) > 0.2)).astype(np.float32)
    scores = metrics.compute_all_metrics(masks, heatmaps, [0.5])
    assert all(np.isfinite(values).all() for values in scores.values())
    assert (
        scores["iou_0.5"] - 1e-6 <= np.minimum(scores["precision_0.5"], scores["recall_0.5"])
    ).all()


def test_boxes_enclose_connected_components():
    heatmaps = np.random.default_rng(0).random((20, 9, 9)).astype(np.float32)
    boxes, scores = convert_heatmaps_to_boxes(keras.ops.convert_to_tensor(heatmaps), 0.7)
    for heatmap, query_boxes, peaks in zip(heatmaps, boxes.numpy(), scores.numpy(), strict=True):
        labels, count = scipy.ndimage.label(heatmap > 0.7, np.ones((3, 3)))
        expected = sorted(
            (heatmap[labels == label].max(), x.start, y.start, x.stop, y.stop)
            for label, (y, x) in enumerate(scipy.ndimage.find_objects(labels), start=1)
        )[::-1]
        np.testing.assert_allclose(
            np.column_stack([peaks, 9 * query_boxes])[:count], expected, atol=1e-5
        )
        assert not peaks[count:].any()


def test_heatmap_below_threshold_has_fallback_box_unless_all_zero():
    heatmaps = np.zeros((2, 4, 4), np.float32)
    heatmaps[0, 1, 2] = 0.1
    boxes, scores = convert_heatmaps_to_boxes(keras.ops.convert_to_tensor(heatmaps), 0.5)
    assert boxes.numpy().tolist() == [[[0.5, 0.25, 0.75, 0.5]], [[0, 0, 0, 0]]]
    np.testing.assert_allclose(scores, [[0.1], [0]])


@pytest.mark.parametrize(("cnn", "variable_count"), [("resnet", 43), ("vgg", 26)])
def test_backbone_is_trainable_only_with_finetune_cnn(cnn, variable_count):
    for finetune in (False, True):
        backbone = build_model(Options.of(cnn=cnn, finetune_cnn=finetune)).get_layer("backbone")
        assert len(backbone.trainable_variables) == finetune * variable_count
