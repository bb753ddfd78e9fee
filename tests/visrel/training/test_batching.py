"""Properties of every model: an image's results depend neither on its batch nor on padding."""

import functools
import importlib
import io
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from data.sequence import stack_with_padding
from data.store import Store, write_store
from tests.visrel.training.minimal_models import MINIMAL_FLAGS
from visrel.inference.tracing import trace_function
from visrel.model_definition import Run

SEEDED_SETTINGS = settings(
    derandomize=True, database=None, deadline=None, max_examples=20, phases=[Phase.generate]
)
SEEDS = st.integers(0, 2**16)


class TracedModel:
    """Computes the outputs and the row losses of a model with random weights."""

    def __init__(self, package, store):
        definition = importlib.import_module(f"{package}.paper").PAPER
        object_count, predicate_count = map(len, store.vocabulary)
        options = definition.options.of(
            **MINIMAL_FLAGS[package], num_objects=object_count, num_predicates=predicate_count
        )
        priors = definition.count_priors(options, store)
        keras.utils.set_random_seed(0)
        run = Run(options, store.vocabulary, priors, definition.build_model(options, priors))
        rng = np.random.default_rng(0)
        # The initial biases are 0, which would hide a missing mask.
        for weight in run.model.trainable_weights:
            weight.assign_add(rng.normal(0, 0.05, weight.shape))
        self._task = definition.build_training_task(run, store)
        self._items = [item for batch in self._task.sample_batches(rng) for item in batch]
        input_specs = {
            name: tf.TensorSpec(tensor.shape, tensor.dtype)
            for name, tensor in self._task.model.input.items()
        }
        target_specs = {
            name: tf.TensorSpec((None, None, *target.shape[1:]), target.dtype)
            for name, target in self.load_example(0).targets.items()
        }
        self._calls = {
            training: trace_function(
                functools.partial(self._compute_tensors, training), input_specs, target_specs
            )
            for training in (False, True)
        }

    def _compute_tensors(self, training, inputs, targets):
        outputs = self._task.model(inputs, training=training)
        losses = {
            f"{name} loss": compute_loss(tf.cast(targets[name], tf.float32), outputs[name])
            for name, compute_loss in self._task.losses.items()
        }
        return outputs | losses

    def load_example(self, seed):
        rng = np.random.default_rng(seed)
        return self._task.load_example(self._items[rng.integers(len(self._items))], rng)

    def compute_results(self, examples, training, extra_images=0, extra_rows=0):
        """Returns one dictionary per example. Padding rows are included."""
        batch_size = len(examples) + extra_images
        fixed_inputs, row_inputs, targets, spatial_inputs = (
            [getattr(example, field) for example in examples]
            for field in ("fixed_inputs", "row_inputs", "targets", "spatial_inputs")
        )
        inputs = (
            stack_with_padding(fixed_inputs, batch_size)
            | append_padding_rows(stack_with_padding(row_inputs, batch_size), extra_rows)
            | stack_with_padding(spatial_inputs, batch_size, ragged_axis_count=2)
        )
        # The detector has one target per image, and not one per row.
        has_row_targets = "noise" not in inputs
        results = self._calls[training](
            {name: inputs[name] for name in self._task.model.input},
            append_padding_rows(
                stack_with_padding(targets, batch_size), extra_rows * has_row_targets
            ),
        )
        assert all(np.isfinite(values).all() for values in results.values())
        return [
            {name: values[index] for name, values in results.items()}
            for index in range(len(examples))
        ]


def append_padding_rows(arrays, row_count):
    return {
        name: np.pad(
            array,
            [(0, row_count * (axis == 1)) for axis in range(array.ndim)],
            constant_values=-(array.dtype.kind == "i"),
        )
        for name, array in arrays.items()
    }


def assert_same_valid_rows(actual, expected):
    for name, values in expected.items():
        np.testing.assert_allclose(
            actual[name][: len(values)], values, rtol=1e-4, atol=1e-5, err_msg=name
        )


@pytest.fixture(scope="module")
def mixed_size_split(shapes, tmp_path_factory):
    """The training scenes, stretched to random widths and heights."""
    store, rng, entries = Store(shapes / "train"), np.random.default_rng(0), []
    for index, scene in enumerate(store):
        width, height = rng.integers(120, 240, 2).tolist()
        scale = np.float32([width / scene.width, height / scene.height] * 2)
        store.read_image(index).resize((width, height)).save(file := io.BytesIO(), "PNG")
        scene = replace(scene, width=width, height=height, boxes=scene.boxes * scale)
        entries.append((scene, file.getvalue()))
    directory = tmp_path_factory.mktemp("mixed_sizes") / "train"
    write_store(directory, store.vocabulary, entries)
    return Store(directory)


@pytest.fixture(scope="module", params=MINIMAL_FLAGS)
def model(request, mixed_size_split):
    return TracedModel(request.param, mixed_size_split)


@SEEDED_SETTINGS
@given(seeds=st.lists(SEEDS, min_size=2, max_size=4))
def test_batched_results_equal_single_results(model, seeds):
    examples = list(map(model.load_example, seeds))
    # In training mode, KERN's batch normalization takes its statistics from all images.
    batched_results = model.compute_results(examples, training=False)
    for example, results in zip(examples, batched_results, strict=True):
        assert_same_valid_rows(results, *model.compute_results([example], training=False))


@SEEDED_SETTINGS
@given(seed=SEEDS, extra_images=st.integers(0, 3), extra_rows=st.integers(0, 9))
def test_padding_does_not_change_results(model, seed, extra_images, extra_rows):
    examples = [model.load_example(seed)]
    [results] = model.compute_results(
        examples, training=True, extra_images=extra_images, extra_rows=extra_rows
    )
    assert_same_valid_rows(results, *model.compute_results(examples, training=True))
