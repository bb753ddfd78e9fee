import json

import numpy as np
import pytest
import tensorflow as tf

from reasoning.config import Options
from reasoning.knowledge import create_edgeless_priors
from reasoning.layers import Reasoner
from reasoning.local_module import LocalModule
from reasoning.losses import build_losses, compute_region_weights
from reasoning.metrics import RegionScores
from reasoning.regions import Regions
from tests.fidelity import golden
from tests.fidelity.golden import assert_close
from visrel.training.loop import WeightedSum
from visrel.training.optimizers import build_optimizer

FLAG_BY_RELEASED_SETTING = {
    "BETA": "beta",
    "C": "memory_dim",
    "CONV": "gate_kernel",
    "CROP_SIZE": "crop_size",
    "CT_CONV": "context_kernel",
    "CT_FCONV": "context_first_kernel",
    "CT_L": "context_layers",
    "FC_C": "fc_dim",
    "FC_L": "fc_layers",
    "INIT_H": "init_height",
    "INIT_W": "init_width",
    "IN_CONV": "input_kernel",
    "IN_L": "input_layers",
    "WEIGHT": "memory_weight",
    "WEIGHT_DECAY": "weight_decay",
    "WEIGHT_FINAL": "fused_weight",
}


def create_options(arrays):
    config = json.loads(str(arrays["config"]))
    flags = {name: config[key] for key, name in FLAG_BY_RELEASED_SETTING.items()}
    class_count = arrays["base_logits"].shape[1] - 1
    return Options.of(
        form="local",
        rounds=config["ITER"] - 1,
        num_objects=class_count,
        **flags,
        lr=1,
        lr_schedule="constant",
    )


def create_padded_batch(arrays):
    """Returns the boxes with one padding row, their `valid_mask`, and the feature map size."""
    boxes = np.pad(arrays["boxes"], [(0, 1), (0, 0)])[None]
    valid_mask = np.arange(boxes.shape[1])[None] < len(arrays["boxes"])
    return tf.constant(boxes), tf.constant(valid_mask), tf.constant([arrays["features"].shape[:2]])


def create_regions(arrays, crop_size):
    boxes, valid_mask, grid = create_padded_batch(arrays)
    return Regions(boxes / 16, valid_mask, grid, crop_size, fractional=False)


def assign_golden_weights(layer, arrays):
    """Assigns the `w.*` arrays to `layer`, and returns those weights by their golden names."""
    weights = {
        weight.path.partition("local/")[2].replace("/", "."): weight for weight in layer.weights
    }
    weights = {name: weight for name, weight in weights.items() if f"w.{name}" in arrays}
    assert len(weights) == sum(key.startswith("w.") for key in arrays)
    for name, weight in weights.items():
        weight.assign(arrays[f"w.{name}"].reshape(weight.shape))
    return weights


def test_crop_and_paste_match_golden_outputs_and_gradients():
    arrays = golden.load_golden("reasoning/geometry.npz")
    regions = create_regions(arrays, arrays["crops"].shape[1])
    features, patches = tf.constant(arrays["features"]), tf.constant(arrays["patches"])
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([features, patches])
        crops = regions.crop_features(features[None])
        pasted = regions.paste_mean(patches)[0] * arrays["count"][..., None]
        crop_loss, paste_loss = tf.nn.l2_loss(crops), tf.nn.l2_loss(pasted)
    assert_close(crops, arrays["crops"])
    assert_close(pasted, arrays["pasted"].sum(axis=0))
    assert_close(tape.gradient(crop_loss, features), arrays["grad.features"])
    assert_close(tf.convert_to_tensor(tape.gradient(paste_loss, patches)), arrays["grad.patches"])
    for row, expected in enumerate(arrays["pasted"]):
        single_region = create_regions(arrays | {"boxes": arrays["boxes"][[row]]}, patches.shape[1])
        assert_close(single_region.paste_mean(patches[row][None])[0], expected)
        ones = tf.ones_like(patches[:1])
        assert_close(single_region.paste_mean(ones)[0, ..., 0], arrays["coverage"][row])


def test_memory_update_matches_golden_output_and_gradients():
    arrays = golden.load_golden("reasoning/write.npz")
    options = create_options(arrays)
    module = LocalModule(options, arrays["features"].shape[-1], 0, name="local")
    memory = tf.constant(arrays["memory"])
    sources = assign_golden_weights(module, arrays) | {"memory": memory}
    regions = create_regions(arrays, options.crop_size)
    with tf.GradientTape() as tape:
        tape.watch(memory)
        features = module.fuse_features(
            regions.crop_features(tf.constant(arrays["features"][None]))
        )
        updated_memory = module.update_memory(
            memory[None], regions, features, arrays["base_logits"]
        )[0]
        loss = tf.nn.l2_loss(updated_memory)
    assert_close(updated_memory, arrays["new_memory"])
    for name, gradient in tape.gradient(loss, sources).items():
        assert_close(gradient, arrays[f"grad.{name}"], name)


@pytest.mark.parametrize("name", golden.list_golden_names("reasoning/rollout*.npz"))
def test_rollout_and_training_step_match_golden_outputs_and_gradients(name):
    arrays = golden.load_golden(name)
    options = create_options(arrays)
    features, base_logits = tf.constant(arrays["features"]), tf.constant(arrays["base_logits"])
    reasoner = Reasoner(options, 1, features.shape[-1], create_edgeless_priors(options))
    weights = assign_golden_weights(reasoner, arrays)
    regions = create_regions(arrays, options.crop_size)
    labels = np.pad(arrays["labels"], (0, 1), constant_values=-1)[None]
    sample_weights = (labels >= 0) / len(arrays["labels"])
    with tf.GradientTape() as tape:
        tape.watch([features, base_logits])
        crops = regions.crop_features(features[None])
        logits, attention, fused = reasoner(
            base_logits, base_logits[:, :1], *create_padded_batch(arrays), crops=crops
        )
        outputs = {"logits": logits, "fused": fused}
        loss_terms = {
            name: WeightedSum(function, name)(
                labels, regions.packing.unpack(outputs[name]), sample_weights
            )
            for name, function in build_losses(options).items()
        }
        loss = sum(loss_terms.values())
    assert_close(np.transpose(logits, (1, 0, 2)), arrays["logits"])
    assert_close(np.transpose(attention), arrays["attention"])
    assert_close(fused, arrays["fused_logits"])
    assert_close(loss_terms["fused"], options.fused_weight * arrays["loss_fused"])
    assert_close(loss, arrays["loss_data"])

    *gradients, base_gradient, feature_gradient = tape.gradient(
        loss, [*weights.values(), base_logits, features]
    )
    assert feature_gradient is None
    assert_close(base_gradient, arrays["grad.base_logits"])
    # With lr=1, the first momentum is the negated gradient, including the weight decay term.
    optimizer = build_optimizer(options, 1)
    optimizer.apply(gradients, list(weights.values()))
    for name, momentum in zip(weights, optimizer.momentums, strict=True):
        expected = arrays[f"grad.{name}"]
        assert_close(-momentum.numpy().reshape(expected.shape), expected, name)


def test_region_weights_match_golden_values():
    arrays = golden.load_golden("reasoning/reweight.npz")
    label_probabilities = np.take_along_axis(arrays["prob"], arrays["labels"][:, None], 1).T
    for beta, expected in zip(arrays["betas"], arrays["region_weights"], strict=True):
        actual = compute_region_weights(
            label_probabilities, np.ones_like(label_probabilities), beta
        )
        assert_close(actual[0], expected)


def test_region_metrics_match_released_evaluator():
    arrays = golden.load_golden("reasoning/evaluator.npz")
    probabilities, labels = arrays["scores"][:, None, 1:], arrays["labels"] - 1
    scores = RegionScores(*probabilities.shape[1:])
    for rows in np.array_split(np.arange(len(labels)), 3):
        scores.update_state(probabilities[rows], labels[rows])
    [details], [means] = scores.compute_detailed_metrics(), scores.compute_metrics()
    for metric in ("ap", "ac", "score"):
        assert_close(details[f"per_class_{metric}"], arrays[f"each_{metric}"][np.unique(labels)])
        for name in (f"class_{metric}", f"instance_{metric}"):
            assert_close(means[name], arrays[name], name)
