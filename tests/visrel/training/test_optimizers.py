import keras
import numpy as np
import pytest
import tensorflow as tf

from referring_relationships.config import Options
from visrel.detector.config import Options as DetectorOptions
from visrel.training import factored_gradients
from visrel.training.devices import Devices
from visrel.training.optimizers import build_optimizer


@pytest.mark.parametrize("optimizer_name", ["rms", "adam"])
def test_updates_match_formula_for_gradients_near_epsilon(optimizer_name):
    gradients = np.random.default_rng(0).normal(size=(5, 6)) * np.logspace(-9, 1, 6)
    weight = keras.Variable(np.zeros(6, np.float32))
    optimizer = build_optimizer(Options.of(opt=optimizer_name, lr=0.1), 5)
    expected, first_moment, second_moment = 0, 0, 0
    for step, gradient in enumerate(gradients, start=1):
        optimizer.apply([keras.ops.convert_to_tensor(gradient, "float32")], [weight])
        if optimizer_name == "rms":
            second_moment = 0.9 * second_moment + 0.1 * gradient**2
            expected -= 0.1 * gradient / (np.sqrt(second_moment) + 1e-8)
        else:
            first_moment = 0.9 * first_moment + 0.1 * gradient
            second_moment = 0.999 * second_moment + 0.001 * gradient**2
            denominator = np.sqrt(second_moment / (1 - 0.999**step)) + 1e-8
            expected -= 0.1 * first_moment / (1 - 0.9**step) / denominator
    np.testing.assert_allclose(weight.numpy(), expected, rtol=1e-3)


@pytest.mark.parametrize("optimizer_name", ["sgd", "adam"])
def test_weight_decay_is_added_to_gradient(optimizer_name):
    rng = np.random.default_rng(0)
    initial_values, *gradients = rng.normal(size=(6, 4)).astype(np.float32)
    actual, expected = keras.Variable(initial_values), keras.Variable(initial_values)
    optimizer_with_decay, optimizer_without_decay = (
        build_optimizer(Options.of(opt=optimizer_name, lr=0.1, weight_decay=decay), 5)
        for decay in (0.3, 0)
    )
    for gradient in map(keras.ops.convert_to_tensor, gradients):
        optimizer_with_decay.apply([gradient], [actual])
        optimizer_without_decay.apply([gradient + 0.3 * expected], [expected])
    np.testing.assert_allclose(actual.numpy(), expected.numpy(), atol=1e-6)


def test_decoupled_decay_matches_adamw():
    initial_values, *gradients = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
    actual, expected = keras.Variable(initial_values), keras.Variable(initial_values)
    optimizer = build_optimizer(Options.of(opt="adam", lr=0.1, decoupled_decay=0.3), 5)
    reference = keras.optimizers.AdamW(0.1, weight_decay=0.3, epsilon=1e-8)
    for gradient in map(keras.ops.convert_to_tensor, gradients):
        optimizer.apply([gradient], [actual])
        reference.apply([gradient], [expected])
    np.testing.assert_allclose(actual.numpy(), expected.numpy(), atol=1e-5)


@pytest.mark.parametrize(("scale", "expected"), [(1, [-1.5, -2]), (10, [-3, -4])])
def test_summed_gradient_is_clipped_after_one_all_reduce(scale, expected, monkeypatch):
    strategy = Devices(("CPU:0", "CPU:1")).strategy
    with strategy.scope():
        weights = [keras.Variable(0.0), keras.Variable(0.0)]
        optimizer = build_optimizer(DetectorOptions.of(lr=1, weight_decay=0), 5)
        optimizer.build(weights)
    replica_ids, all_reduce = [], tf.distribute.ReplicaContext.all_reduce

    def record_all_reduce(context, *arguments):
        replica_ids.append(context.replica_id_in_sync_group)
        return all_reduce(context, *arguments)

    def apply_gradients():
        replica_id = tf.distribute.get_replica_context().replica_id_in_sync_group
        gradients = scale * tf.constant([[2.5, 0], [-1, 2]])[replica_id]
        optimizer.apply(tf.unstack(gradients), weights)

    monkeypatch.setattr(tf.distribute.ReplicaContext, "all_reduce", record_all_reduce)
    tf.function(lambda: strategy.run(apply_gradients), autograph=False)()
    assert len(replica_ids) == strategy.num_replicas_in_sync
    np.testing.assert_allclose([weight.numpy() for weight in weights], expected, rtol=1e-6)


@pytest.mark.parametrize("optimizer_name", ["sgd", "adam"])
@pytest.mark.parametrize("loss_scale", [1e-3, 1e3], ids=["unclipped", "clipped"])
def test_factored_gradients_give_the_updates_of_dense_ones(optimizer_name, loss_scale, monkeypatch):
    inputs, *kernels = np.random.default_rng(0).normal(size=(3, 6, 6)).astype(np.float32)

    def train(min_kernel_elements):
        monkeypatch.setattr(factored_gradients, "_MIN_KERNEL_ELEMENTS", min_kernel_elements)
        weights = [*map(keras.Variable, kernels), keras.Variable(inputs[0])]
        options = DetectorOptions.of(opt=optimizer_name, lr=0.1, weight_decay=0.01)
        optimizer = build_optimizer(options, 5)
        optimizer.build(weights)

        @tf.function(autograph=False)
        def run_step():
            with tf.GradientTape() as tape:
                outputs = tf.matmul(tf.tanh(tf.matmul(inputs, weights[0])), weights[1]) + weights[2]
                loss = loss_scale * tf.reduce_mean(outputs**2)
            optimizer.apply(tape.gradient(loss, weights), weights)

        for _ in range(3):
            run_step()
        operations = run_step.get_concrete_function().graph.get_operations()
        dense_count = sum(operation.type == "L2Loss" for operation in operations)
        return np.vstack([weight.numpy() for weight in weights]), dense_count

    (actual, dense_count), (expected, expected_dense_count) = train(36), train(37)
    assert (dense_count, expected_dense_count) == (1, 3)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
