"""The benchmark's timer, with a mock clock, and its summary."""

from types import SimpleNamespace

import tensorflow as tf

from experiments.benchmark import summarize_timings
from experiments.speed import timing


def test_timer_includes_queued_operations_and_excludes_warm_up(monkeypatch):
    device = SimpleNamespace(clock=0, queued_seconds=0)

    def synchronize_device():
        device.clock += device.queued_seconds
        device.queued_seconds = 0

    def create_operation(*durations):
        remaining_durations = iter(durations)

        def queue_operation():
            device.queued_seconds += next(remaining_durations)

        return queue_operation

    monkeypatch.setattr(tf.test.experimental, "sync_devices", synchronize_device)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: device.clock))
    operations = create_operation(90, 50, 20, 2), create_operation(90, 50, 20, 3)
    assert timing.time_interleaved_calls(*operations, repeat_count=1) == timing.Timing(2, 3)


def test_summary_has_medians_and_the_range_of_each_pass_ratio():
    timings = [timing.Timing(1, 8), timing.Timing(2, 6), timing.Timing(10, 20)]
    expected = {"seconds": 2, "baseline_seconds": 8, "ratio": 3, "min_ratio": 2, "max_ratio": 8}
    assert summarize_timings(timings) == expected
