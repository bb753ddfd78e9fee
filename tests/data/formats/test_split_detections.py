"""Detection files, as `evaluate --detections` applies them to a prepared split."""

from types import SimpleNamespace

import pytest

from data.errors import InputError
from tests.data import synthetic_files
from tests.data.synthetic_files import build_default_scene, prepare_store, write_json_file
from visrel.detector.box_sources import SplitDetector
from visrel.inference.options import BoxOptions


def create_split_detector(directory, writer, content):
    store, _ = prepare_store(directory, **writer(directory, [build_default_scene()]))
    options = BoxOptions.of(detections=write_json_file(directory / "detections.json", content))
    return SplitDetector.from_options(options, SimpleNamespace(cache=None), store)


def test_coco_results_require_the_ids_of_a_coco_store(tmp_path):
    results = [{"image_id": 10, "category_id": 7, "bbox": [1, 2, 3, 4]}]
    detector = create_split_detector(tmp_path, synthetic_files.write_coco, results)
    assert detector.load_detections(0).names == ["person"]
    with pytest.raises(InputError, match="--detections-index"):
        create_split_detector(tmp_path, synthetic_files.write_vrd, results)


@pytest.mark.parametrize(
    ("box", "message"),
    [([0.1, 0.2, 0.7, 1.003], "look like fractions"), ([900, 80, 2000, 150], "centered outside")],
)
def test_detections_in_another_scale_are_rejected(box, message, tmp_path):
    content = {"1.jpg": [{"name": name, "box": box} for name in ("horse", "person")]}
    with pytest.raises(InputError, match=rf"detections\.json.*{message}"):
        create_split_detector(tmp_path, synthetic_files.write_coco, content)
