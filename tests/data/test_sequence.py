import keras
import numpy as np
import pytest
import tensorflow as tf

from data.sequence import BatchSequence, Example, create_batch_sampler


def load_example(row_count, _):
    rows = np.ones((row_count, 1), np.float32)
    return Example({}, {"x": rows, "id": np.arange(row_count)}, {"y": rows}, {"y": rows[:, 0]})


def test_padding_has_negative_ids_and_zero_weight():
    inputs, _, weights = BatchSequence(lambda _: [[1, 3, 0]], load_example, replica_count=2)[0]
    assert inputs["id"].tolist() == [[0, -1, -1, -1], [0, 1, 2, -1], [-1] * 4, [-1] * 4]
    np.testing.assert_array_equal(weights["y"], (inputs["id"] >= 0) / 4)


def test_row_axis_stays_dynamic_when_first_two_batches_have_equal_length():
    inputs = {"x": keras.Input((None, 1), name="x"), "id": keras.Input((None,), name="id")}
    model = keras.Model(inputs, {"y": inputs["x"] + inputs["id"][..., None]})
    model.compile(loss={"y": keras.losses.MeanAbsoluteError(reduction="sum")})
    loss = model.evaluate(BatchSequence(lambda _: [[3], [3], [5]], load_example), verbose=0)
    assert loss == pytest.approx((1 + 1 + 2) / 3)


@pytest.mark.parametrize("initial_epoch", [0, 1])
def test_row_axis_stays_dynamic_with_one_step_per_epoch(initial_epoch):
    def sample_batches(rng):
        return [[rng.integers(1, 9)]]

    inputs = {"x": keras.Input((None, 1), name="x"), "id": keras.Input((None,), name="id")}
    model = keras.Model(inputs, {"y": keras.layers.Dense(1)(inputs["x"] + inputs["id"][..., None])})
    model.compile(loss={"y": "mae"})
    batches = BatchSequence(sample_batches, load_example, epochs=range(initial_epoch, 9))
    history = model.fit(
        batches, epochs=9, initial_epoch=initial_epoch, steps_per_epoch=1, verbose=0
    )
    assert len(history.history["loss"]) == 9 - initial_epoch


def test_resumed_sequence_matches_uninterrupted_sequence():
    sample_batches = create_batch_sampler(range(1, 8), 3)
    uninterrupted, resumed = (
        BatchSequence(sample_batches, load_example, epochs=range(3)),
        BatchSequence(sample_batches, load_example, epochs=range(1, 3)),
    )
    np.testing.assert_equal(
        [resumed[index] for index in range(6)], [uninterrupted[index] for index in range(3, 9)]
    )


def test_dataset_has_the_batches_of_the_sequence_and_no_autotuning():
    def load_example(row_count, _):
        rows = {"rows": np.full((row_count, 2), row_count, np.float32)}
        return Example({}, rows, rows, {"rows": np.ones(row_count, np.float32)})

    batches = BatchSequence(lambda _: [[3], [3], [5, 1]], load_example)
    dataset = batches.to_dataset()
    assert dataset.options().autotune.enabled is False
    assert len(dataset) == 3
    np.testing.assert_equal(list(dataset.as_numpy_iterator()), [batches[i] for i in range(3)])


def test_device_pipelines_of_a_strategy_have_no_autotuning(monkeypatch):
    def load_example(*_):
        rows = {"rows": np.ones(1, np.float32)}
        return Example({}, rows, rows, rows)

    def record_setting(dataset):
        settings.append(dataset.options().autotune.enabled)
        return create_iterator(dataset)

    settings, create_iterator = [], tf.data.Dataset.__iter__
    dataset = BatchSequence(lambda _: [[0], [1]], load_example).to_dataset()
    monkeypatch.setattr(tf.data.Dataset, "__iter__", record_setting)
    iter(
        tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).experimental_distribute_dataset(dataset)
    )
    assert settings == [False, False]
