import json

import numpy as np
import pytest
from PIL import Image

from data.common import visualization
from data.errors import InputError
from data.summary import summary
from tests.data import synthetic_files
from tests.data.synthetic_files import build_default_scene, prepare_store


def test_summary_reports_counts_and_sizes_and_draws_samples(tmp_path, capsys):
    empty_scene = synthetic_files.SyntheticScene("2.jpg", [], [], [], (24, 48))
    flags = synthetic_files.write_coco(
        tmp_path, [build_default_scene()._replace(labels=[2, 1, 2]), empty_scene]
    )
    prepare_store(tmp_path, **flags)
    prepare_store(tmp_path, "val", **synthetic_files.write_coco(tmp_path, [empty_scene]))
    statistics = summary(data_dir=tmp_path / "set", output_dir=tmp_path / "out")

    train = statistics["train"]
    assert list(train["classes"].items()) == [("person", 2), ("horse", 1), ("café", 0)]
    assert (train["images"], train["relationships"], train["images_without_boxes"]) == (2, 1, 1)
    assert train["box_width"] == {"min": 10, "median": 18, "max": 30}
    assert statistics["val"]["box_width"] is None
    assert "most frequent: person 2, horse 1\n" in capsys.readouterr().out
    assert json.loads((tmp_path / "out/summary.json").read_bytes()) == statistics
    # The third box is drawn although it belongs to no relationship.
    pixels = np.asarray(Image.open(tmp_path / "out/train-0.png"))
    assert (pixels == visualization.PALETTE[2]).all(axis=-1).any()


def test_summary_accepts_single_split_and_rejects_unprepared_directory(shapes, tmp_path):
    assert list(summary(data_dir=shapes / "val")) == ["val"]
    with pytest.raises(InputError, match="not a prepared split"):
        summary(data_dir=tmp_path)


def test_summary_replaces_only_its_own_summary_file(shapes, tmp_path):
    for _ in range(2):
        summary(data_dir=shapes / "val", output_dir=tmp_path, samples=0)
    (tmp_path / "summary.json").write_text('{"accuracy": 0.9}')
    with pytest.raises(InputError, match="not an earlier output"):
        summary(data_dir=shapes / "val", output_dir=tmp_path)
