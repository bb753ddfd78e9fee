"""The files that writing a checkpoint leaves."""

import resource

import keras
import numpy as np
import pytest

from data.errors import InputError
from visrel import checkpoint


def save_values(path, values):
    checkpoint.save_checkpoint(path, {"values": keras.Variable(np.float32(values))}, None)


def test_checkpoint_has_default_permissions_and_removes_a_killed_write(tmp_path):
    (tmp_path / ".checkpoint.partial").mkdir()
    (tmp_path / ".checkpoint.partial" / ".tmp1").touch()
    (tmp_path / "other").touch()
    save_values(tmp_path / "weights", [1])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other", "weights"]
    assert (tmp_path / "weights").stat().st_mode == (tmp_path / "other").stat().st_mode


def test_failed_write_keeps_the_earlier_checkpoint(tmp_path):
    path = tmp_path / "weights"
    save_values(path, [1])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(InputError, match=r"No checkpoint can be written .* File too large"):
            save_values(path, np.ones(1 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path]
    with checkpoint.open_checkpoint(path) as file:
        assert file.get_tensor("values") == [1]
