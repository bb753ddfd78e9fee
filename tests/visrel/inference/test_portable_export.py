import numpy as np
import tensorflow as tf

from tests.test_released_formats import VERSION_1
from visrel.detector.export import export
from visrel.layers import fast_ops


def test_export_has_no_winograd_convolution_on_a_host_that_uses_it(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(fast_ops, "_is_winograd_suitable", lambda _: True)
    monkeypatch.setitem(fast_ops._MIN_WINOGRAD_CHANNELS, tf.float32, 1)
    monkeypatch.setattr(fast_ops, "convolve_winograd", lambda *inputs: calls.append(inputs))
    export(model_checkpoint=VERSION_1 / "detector", export_dir=tmp_path)
    assert (tmp_path / "saved_model.pb").exists()
    assert not calls

    fast_ops.convolve_same(tf.ones((1, 4, 4, 2)), np.ones((3, 3, 2, 2), np.float32))
    assert len(calls) == 1
