import numpy as np
import pytest
import tensorflow as tf

from tests.fidelity.golden import assert_close
from visrel.layers.fast_ops import apply_linear, convolve_same
from visrel.layers.winograd import convolve_winograd


def assert_same_values_and_gradients(optimized_function, reference_function, *shapes):
    rng = np.random.default_rng(0)
    inputs = [tf.constant(rng.normal(size=shape), tf.float32) for shape in shapes]
    results = []
    for function in (optimized_function, reference_function):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            output = function(*inputs)
            loss = tf.nn.l2_loss(output)
        results.append([output, *map(tf.convert_to_tensor, tape.gradient(loss, inputs))])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


def convolve_reference(feature_maps, kernel):
    return tf.nn.conv2d(feature_maps, kernel, 1, "SAME")


@pytest.mark.parametrize("input_shape", [(1, 1, 1), (3, 7, 7), (2, 4, 13)])
def test_winograd_matches_reference_convolution(input_shape):
    assert_same_values_and_gradients(
        convolve_winograd, convolve_reference, (*input_shape, 256), (3, 3, 256, 5)
    )


def test_bfloat16_winograd_error_is_comparable_to_reference_convolution():
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=shape).astype("f") for shape in ((2, 7, 9, 256), (3, 3, 256, 8))]
    bfloat16_inputs = [tf.cast(array, tf.bfloat16) for array in inputs]
    optimized_error, reference_error = (
        tf.norm(tf.cast(convolve(*bfloat16_inputs), tf.float32) - convolve_reference(*inputs))
        for convolve in (convolve_same, convolve_reference)
    )
    assert optimized_error < 3 * reference_error
    error = tf.cast(convolve_winograd(*bfloat16_inputs), tf.float32) - convolve_reference(*inputs)
    assert tf.norm(error) < 0.015 * tf.norm(convolve_reference(*inputs))


def test_pointwise_convolution_matches_reference_values_and_gradients():
    assert_same_values_and_gradients(convolve_same, convolve_reference, (2, 3, 5, 6), (1, 1, 6, 4))


def test_apply_linear_with_large_kernel_matches_matmul():
    assert_same_values_and_gradients(apply_linear, tf.matmul, (2, 3, 2048), (2048, 2048))
