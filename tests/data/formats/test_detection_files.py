import pickle
import struct

import numpy as np
import pytest
import scipy.io

from data.detections import Detections
from data.errors import InputError
from data.formats.detection_files import read_detections, read_image_order
from data.source_ids import SourceIds
from data.vocabulary import LabelMap
from tests.data import synthetic_files
from tests.data.synthetic_files import build_default_scene, write_json_file

CLASSES = LabelMap(synthetic_files.CLASSES, "class")
HORSE_DETECTION = {"name": "horse", "box": [1, 2, 4, 6], "score": 0.5}


def build_coco_result(category_id, image_id="007.jpg"):
    return {"image_id": image_id, "category_id": category_id, "bbox": [1, 2, 3, 4], "score": 0.5}


def assert_equals_horse_detection(detections):
    assert detections.boxes.tolist() == [[1, 2, 4, 6]]
    assert detections.names == ["horse"]
    assert detections.scores.tolist() == [0.5]


@pytest.mark.parametrize(
    "content",
    [
        [HORSE_DETECTION],
        [HORSE_DETECTION | {"image_id_note": "not COCO"}],
        [HORSE_DETECTION | {"label": 3, "confidence": 0.1}],
        {"objects": [HORSE_DETECTION]},
        {"elsewhere/007.PNG": [HORSE_DETECTION], "8.jpg": []},
        [build_coco_result("horse")],
    ],
)
def test_every_json_format_yields_the_same_detections(content, tmp_path):
    assert_equals_horse_detection(
        read_detections(write_json_file(tmp_path / "a.json", content), ["007.jpg"], CLASSES)[
            "007.jpg"
        ]
    )


def test_coco_ids_are_resolved_with_the_annotation_file(tmp_path):
    index_path = synthetic_files.write_coco(tmp_path, [build_default_scene("a.jpg")])["annotations"]
    path = write_json_file(tmp_path / "a.json", [build_coco_result(4, "10")])
    assert_equals_horse_detection(
        read_detections(path, ["a.jpg", "b.jpg"], CLASSES, index_path)["a.jpg"]
    )
    with pytest.raises(InputError, match="category_id 5 is not in the annotation file"):
        read_detections(
            write_json_file(path, [build_coco_result(5, 10)]), ["a.jpg"], CLASSES, index_path
        )


def test_coco_ids_are_resolved_with_the_ids_in_the_store(tmp_path):
    """The ids contradict both the order of the categories and the numbers in the file names."""
    flags = synthetic_files.write_coco(
        tmp_path, [build_default_scene("20.jpg"), build_default_scene("10.jpg")]
    )
    synthetic_files.edit_json_file(
        flags["annotations"],
        lambda content: content["categories"].append(content["categories"].pop(0)),
    )
    store, _ = synthetic_files.prepare_store(tmp_path, **flags)
    path = write_json_file(tmp_path / "a.json", [build_coco_result(4, 10)])
    detections = read_detections(
        path, ["20.jpg", "10.jpg"], store.vocabulary.objects, source_ids=store.read_source_ids()
    )
    assert list(detections) == ["20.jpg"]
    assert_equals_horse_detection(detections["20.jpg"])


def test_image_without_coco_results_does_not_match_another_image(tmp_path):
    source_ids = SourceIds({"1": "a.jpg", "2": "a.png", "3": "b.jpg"}, {"1": "horse"})
    path = write_json_file(tmp_path / "a.json", [build_coco_result(1, 2), build_coco_result(1, 3)])
    assert list(read_detections(path, ["a.jpg", "b.jpg"], CLASSES, None, source_ids)) == ["b.jpg"]


def test_dsr_proposals_use_the_image_order_of_the_test_pickle(tmp_path):
    synthetic_files.write_dsr(tmp_path, [build_default_scene("a.jpg")])
    columns = {"boxes": [[1, 2, 4, 6]], "cls": [[1]], "confs": [[0.5]]}
    proposals = {key: [np.empty(0), np.array(rows)] for key, rows in columns.items()}
    (tmp_path / "proposal.pkl").write_bytes(pickle.dumps(proposals))
    assert_equals_horse_detection(
        read_detections(tmp_path / "proposal.pkl", ["a.jpg"], CLASSES)["a.jpg"]
    )
    synthetic_files.write_dsr(
        tmp_path, [build_default_scene("a.jpg"), build_default_scene("b.jpg")]
    )
    with pytest.raises(InputError, match="does not match"):
        read_detections(tmp_path / "proposal.pkl", ["a.jpg"], CLASSES)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([HORSE_DETECTION], "the boxes of one image, but there are 2"),
        ({"other.jpg": []}, "has no entry for any of the images"),
        ({"7.jpg": [{"bbox": [1, 2, 3, 4]}]}, r"7\.jpg > 0 > box: Field required"),
        ({"7.jpg": [HORSE_DETECTION | {"score": 50}]}, "score: .* less than or equal to 1"),
        ({"7.jpg": [HORSE_DETECTION] * 1001}, "The limit is 1,000"),
        ([build_coco_result("horse", 7)], "image_id 7 is ambiguous.*--detections-index"),
        (
            [build_coco_result(label, "7.jpg") for label in range(3)],
            "category_id 0 is ambiguous.*--detections-index",
        ),
        (
            [{"box": [1, 2, 4, 6], "class": "horse", "conf": 0.3}],
            "Rename 'class' to 'name' and 'conf' to 'score'",
        ),
        ({"7.jpg": [{"box": [1, 2, 4, 6], "type": "horse"}]}, r"at 7\.jpg.*'type' to 'name'"),
        ({"7.jpg": [{"box": [1, 2, 4, 6], "category_id": 1}]}, "'category_id' to 'name'"),
        (
            [{"image_id": 7, "category_id": 1, "bbox": [1, 2, 3, 4], "probability": 0.3}],
            "Rename 'probability' to 'score'",
        ),
    ],
)
def test_invalid_detection_file_raises_input_error(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_detections(write_json_file(tmp_path / "a.json", content), ["7.jpg", "8.jpg"], CLASSES)


def test_invalid_matlab_image_list_raises_input_error(tmp_path):
    path = tmp_path / "imagePath.mat"
    scipy.io.savemat(path, {"imagePath": np.array(["a.jpg", ""], object)})
    with pytest.raises(InputError, match="one image name per cell"):
        read_image_order(path)
    # Empties the dimensions of the first string, which follow their type code 5 and length 8.
    prefix, _, suffix = path.read_bytes().rpartition(struct.pack("4i", 5, 8, 1, 5))
    path.write_bytes(prefix + struct.pack("4i", 5, 0, 1, 5) + suffix)
    with pytest.raises(InputError, match="cannot be read as a MATLAB file"):
        read_image_order(path)


def test_clipping_keeps_names_and_scores_aligned_with_boxes():
    rows = [([9, 9, 12, 12], "outside", 0.1), ([1, 2, 9, 9], "horse", 0.5)]
    assert_equals_horse_detection(Detections.from_rows(rows).clip_to_image(4, 6))
