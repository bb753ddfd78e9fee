"""Released datasets are converted in --cache-dir, so they may be read-only."""

import shutil

import pytest

from data.errors import InputError
from referring_relationships.evaluate import evaluate
from tests.fidelity.golden import get_golden_path


def test_released_dataset_is_not_written_to(tmp_path):
    dataset = tmp_path / "dataset"
    dataset.mkdir()
    for name in ("images.hdf5", "dataset.hdf5"):
        shutil.copy(get_golden_path(f"referring_relationships/tiny/{name}"), dataset)
    checkpoint = get_golden_path("referring_relationships/checkpoint_ssas/model.h5")
    flags = {"model_checkpoint": checkpoint, "data_dir": dataset, "cache_dir": tmp_path / "cache"}
    for _ in range(2):
        assert evaluate(**flags, breakdown=tmp_path / "breakdown.json").images == 4
    assert len(list(dataset.iterdir())) == 2
    with pytest.raises(InputError, match="is not an earlier output"):
        evaluate(**flags, breakdown=dataset / "images.hdf5")
