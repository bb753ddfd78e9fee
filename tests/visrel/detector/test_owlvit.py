"""Compares OWL-ViT with `transformers`, and checks the adapter's invariants.

`golden/pretrained/owlvit.npz` was recorded from `OwlViTForObjectDetection` of transformers 5.27.1,
on PyTorch 2.16.0 in float32. The `small_*` arrays come from a small configuration with the random
`weights/*`. The others come from the published weights and processor, for every ninth token.
"""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from data.boxes import compute_iou
from data.errors import InputError
from data.scene import Scene
from visrel.detector.owlvit import text
from visrel.detector.owlvit.adapter import build_adapter, compute_class_logits
from visrel.detector.owlvit.batches import assign_targets
from visrel.detector.owlvit.detector import create_class_list
from visrel.detector.owlvit.network import Architecture, ImageEncoder, TextEncoder
from visrel.detector.owlvit.scorer import MAX_DETECTIONS, TokenScorer
from visrel.detector.owlvit.tokens import TOKEN_COUNT, TOKEN_SPECS, get_token_encoder

GOLDEN = dict(np.load(Path(__file__).parents[2] / "golden/pretrained/owlvit.npz"))
SMALL = Architecture(2, 12, 3, 4, 3, 8, 2, 50, 6)


def convert_to_corners(boxes):
    centers, extents = np.split(boxes, 2, axis=-1)
    return np.concatenate([centers - extents / 2, centers + extents / 2], axis=-1)


def generate_tokens(rng):
    tokens = {
        name: (0.1 * rng.normal(size=spec.shape)).astype(spec.dtype.name)
        for name, spec in TOKEN_SPECS.items()
    }
    corners = np.sort(rng.random((TOKEN_COUNT, 2, 2), np.float32), axis=1)
    return tokens | {"boxes": corners.reshape(-1, 4)}


def test_small_configuration_matches_transformers():
    outputs = []
    for encoder_type, key in ((ImageEncoder, "small_pixels"), (TextEncoder, "small_ids")):
        encoder = encoder_type(SMALL)
        encoder.build(GOLDEN[key].shape)
        encoder.assign_pretrained(lambda name: GOLDEN[f"weights/{name}"])
        outputs.append(encoder(GOLDEN[key]))
    tokens, text_embeddings = outputs
    logits = compute_class_logits(tokens, text_embeddings)
    np.testing.assert_allclose(logits, GOLDEN["small_logits"], atol=1e-4)
    np.testing.assert_allclose(
        tokens["boxes"], convert_to_corners(GOLDEN["small_boxes"]), atol=1e-4
    )


def test_published_weights_match_transformers():
    pixels = np.random.RandomState(0).randint(0, 256, (6, 9, 3)).astype(np.uint8)
    image = Image.fromarray(pixels.repeat(50, axis=0).repeat(50, axis=1))
    tokens = get_token_encoder("float32").encode_image(image)
    logits = compute_class_logits(tokens, text.embed_texts(GOLDEN["names"].tolist()))
    np.testing.assert_allclose(logits[::9], GOLDEN["logits"], atol=1e-3)
    np.testing.assert_allclose(tokens["boxes"][::9], convert_to_corners(GOLDEN["boxes"]), atol=1e-3)


def test_tokenizer_matches_transformers_and_rejects_long_names():
    for name, ids in zip(GOLDEN["names"], GOLDEN["ids"], strict=True):
        assert text.load_tokenizer().encode(name).ids == np.trim_zeros(ids).tolist()
    with pytest.raises(InputError, match="too long"):
        text.embed_texts(["very " * 20])


@pytest.mark.parametrize("seed", range(2))
def test_adapter_starts_as_identity_and_scores_names_independently(seed):
    rng = np.random.default_rng(seed)
    tokens = {name: tf.constant(array) for name, array in generate_tokens(rng).items()}
    embeddings = tf.constant(rng.normal(size=(5, 512)), tf.float32)
    adapter = build_adapter(hidden_dim=8)
    scorer = TokenScorer(adapter)
    original = compute_class_logits(tokens, embeddings)
    np.testing.assert_allclose(scorer.compute_logits(tokens, embeddings), original, atol=1e-5)
    for weight in adapter.weights:
        weight.assign(keras.random.normal(weight.shape, stddev=0.1, seed=seed))
    logits = scorer.compute_logits(tokens, embeddings)
    assert np.abs(logits - original).max() > 0.1
    np.testing.assert_allclose(
        scorer.compute_logits(tokens, embeddings[3:]), logits[:, 3:], atol=1e-4
    )


@pytest.mark.parametrize("seed", range(3))
def test_detections_are_sorted_and_do_not_overlap_within_a_class(seed):
    rng = np.random.default_rng(seed)
    embeddings = rng.normal(size=(3, 512)).astype(np.float32)
    boxes, labels, scores = TokenScorer().detect_in_tokens(
        generate_tokens(rng), embeddings, (4000, 3000)
    )
    assert len(scores) == MAX_DETECTIONS and (np.diff(scores) <= 0).all()
    ious = np.triu(compute_iou(boxes[:, None], boxes) * (labels[:, None] == labels), 1)
    assert ious.max() < 0.41


def test_each_ground_truth_box_has_one_positive_token():
    tokens = generate_tokens(np.random.default_rng(0))
    tokens["boxes"][:] = [0, 0, 0.01, 0.01]
    tokens["boxes"][[5, 9]] = [[0.5, 0.5, 1, 1], [0.5, 0.5, 0.85, 1]]
    scene = Scene.from_lists("", (200, 100), [[100, 50, 200, 100], [0, 50, 40, 90]], [1, 0])
    targets = assign_targets(scene, tokens, np.zeros((2, 512), np.float32))
    assert np.argwhere(targets).tolist() == [[5, 1]]


def test_class_list_drops_blanks_and_repetitions_and_must_not_be_empty():
    assert create_class_list([" Fork  lift", "", "fork lift", "pallet"]) == ("Fork lift", "pallet")
    with pytest.raises(InputError, match="empty"):
        create_class_list([" "])
