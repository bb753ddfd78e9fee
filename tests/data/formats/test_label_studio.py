"""Label Studio's JSON export: regions, relations, annotation selection, image paths and EXIF."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from data.errors import InputError
from data.prepare import prepare
from tests.data.synthetic_files import (
    get_stored_triplets,
    prepare_store,
    write_image,
    write_json_file,
)

# Exported by Label Studio 1.23.2 after pre-annotations were edited, without their embedded copies.
REAL_EXPORT = Path(__file__).with_name("label_studio_export.json")
SIZE = (200, 100)


def build_result(result_type="rectanglelabels", region_id="a", size=SIZE, **value):
    value = {"x": 10, "y": 20, "width": 30, "height": 40, "rectanglelabels": ["cat"]} | value
    dimensions = {"original_width": size[0], "original_height": size[1]}
    return {"id": region_id, "type": result_type, "value": value, **dimensions}


def build_task(*results, url="1.jpg"):
    return {"data": {"image": url}, "annotations": [{"result": results or [build_result()]}]}


def prepare_tasks(directory, *tasks, **flags):
    path = write_json_file(directory / "export.json", tasks)
    return prepare_store(directory, format="label-studio", annotations=path, **flags)


def list_named_triplets(store, index=0):
    triplets = get_stored_triplets(store, index)
    return sorted((subject[0], predicate, target[0]) for subject, predicate, target in triplets)


def test_export_of_real_server(tmp_path):
    store, counts = prepare_store(tmp_path, format="label-studio", annotations=REAL_EXPORT)
    assert [scene.name for scene in store] == [
        "photos/a kitchen é+#1.jpg",
        "photos/b rotated.jpg",
        "my_cat_1.jpg",
    ]
    assert list_named_triplets(store, 1) == [
        ("bicycle", "wear", "person"),
        ("person", "$x <i>y</i>", "wheelchair"),
        ("person", "ride", "wheelchair"),
        ("person", "wear", "bicycle"),
        ("sidewalk", "on", "person"),
    ]
    # The view was turned by 90 degrees, which does not move the predicted box.
    np.testing.assert_allclose(store[1].boxes[0], [343.7, 170.4, 425.9, 357.6])
    # The editor computed these percentages for the box that was rotated by 30 degrees.
    expected_box = np.multiply([51.65625, 41.395833, 64.039521, 59.03544], [6.4, 4.8] * 2)
    np.testing.assert_allclose(store[1].boxes[5], expected_box, atol=1e-3)
    assert counts["tasks dropped as cancelled"] == 1
    assert counts["relationships dropped without a label (see --default-predicate)"] == 1


def test_sample_annotation_with_every_shape(datasets, tmp_path):
    task = json.loads((datasets / "samples/label-studio/image_tools.json").read_bytes())
    store, counts = prepare_tasks(
        tmp_path, task | {"data": {"image": "1.jpg"}}, default_predicate="near"
    )
    assert list_named_triplets(store) == [
        ("Moonwalker", "near", "Moonwalker"),
        ("Moonwalker", "near", "Planet"),
    ]
    assert (store[0].size, counts["boxes"]) == ((2242, 2802), 6)
    assert counts["regions dropped as masks, key points or other shapes"] == 4


@pytest.mark.parametrize(
    ("result_type", "value", "expected"),
    [
        ("rectangle", {}, [20, 20, 80, 60]),
        ("rectangle", {"x": 50, "rotation": 90}, [60, 20, 100, 80]),
        ("rectangle", {"x": 50, "y": 70, "rotation": 180}, [40, 30, 100, 70]),
        ("rectangle", {"y": 70, "rotation": -90}, [20, 10, 60, 70]),
        ("ellipse", {"x": 50, "radiusX": 5, "radiusY": 20}, [90, 0, 110, 40]),
        ("ellipse", {"x": 50, "radiusX": 5, "radiusY": 20, "rotation": 90}, [80, 10, 120, 30]),
        ("polygon", {"points": [[10, 50], [30, 5], [20, 90]]}, [20, 5, 60, 90]),
    ],
)
def test_shapes_become_enclosing_boxes(result_type, value, expected, tmp_path):
    combined = build_result(f"{result_type}labels", **{f"{result_type}labels": ["cat"]}, **value)
    separate = build_result(result_type, "b", **value), build_result("labels", "b", labels=["Cat"])
    store, _ = prepare_tasks(tmp_path, build_task(combined, *separate))
    assert store[0].boxes.tolist() == [expected, expected]
    assert store.vocabulary.objects == ("cat",)


@pytest.mark.parametrize(
    ("relation", "default_predicate", "expected"),
    [
        ({"labels": ["on"]}, "near", ["cat on mat"]),
        ({"labels": ["on"], "direction": "left"}, None, ["mat on cat"]),
        ({"labels": ["on"], "direction": "bi"}, None, ["cat on mat", "mat on cat"]),
        ({"labels": ["on", "by"]}, None, ["cat by mat", "cat on mat"]),
        ({"labels": []}, None, []),
        ({"labels": None, "direction": "left"}, "near", ["mat near cat"]),
        ({"labels": ["on"], "to_id": "deleted"}, None, []),
    ],
)
def test_relation_directions_and_labels(relation, default_predicate, expected, tmp_path):
    task = build_task(
        {"type": "relation", "from_id": "a", "to_id": "b"} | relation,
        build_result(),
        build_result(region_id="b", rectanglelabels=["mat"]),
    )
    store, counts = prepare_tasks(tmp_path, task, default_predicate=default_predicate)
    assert list(map(" ".join, list_named_triplets(store))) == expected
    assert any(key.startswith("relationships dropped") for key in counts) == (not expected)


def test_unlabeled_regions_and_extra_labels_are_counted(tmp_path):
    task = build_task(
        build_result(rectanglelabels=[], size=(1, 1)),
        build_result(region_id="b", rectanglelabels=["cat", "pet"]),
        build_result("textarea", "b", text=["a comment"]) | {"from_name": "note"},
        {"type": "choices", "value": {"choices": ["indoors"]}},
        {"type": "relation", "from_id": "a", "to_id": "b", "labels": ["on"]},
    )
    store, counts = prepare_tasks(tmp_path, task)
    assert (store.vocabulary.objects, store[0].size) == (("cat",), SIZE)
    assert counts == {
        "images": 1,
        "boxes": 1,
        "relationships": 0,
        "boxes dropped without a label": 1,
        "labels dropped after the first of a box": 1,
        "relationships dropped with their boxes": 1,
    }


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({}, {}, "second"),
        ({}, {"was_cancelled": True}, "first"),
        ({"ground_truth": True}, {"updated_at": "2026-01-01T00:00:00Z"}, "first"),
        ({"ground_truth": True, "was_cancelled": True}, {}, "second"),
        ({"updated_at": "2026-01-01T10:00:00Z"}, {"updated_at": "2026-01-01T11:00+02:00"}, "first"),
    ],
)
def test_one_annotation_is_selected(first, second, expected, tmp_path):
    annotations = [
        fields | {"result": [build_result(rectanglelabels=[name])]}
        for name, fields in (("first", first), ("second", second))
    ]
    store, _ = prepare_tasks(tmp_path, build_task() | {"annotations": annotations})
    assert store.vocabulary.objects == (expected,)


def test_only_submitted_tasks_are_read(tmp_path):
    unreviewed = [{"result": [build_result()]}]
    pending = {"data": {"image": "1.jpg"}, "predictions": unreviewed, "drafts": unreviewed}
    with pytest.raises(InputError, match="no submitted annotation"):
        prepare_tasks(tmp_path, pending)
    empty = {"data": {"image": "2.jpg"}, "annotations": [{"result": []}]}
    store, counts = prepare_tasks(tmp_path, pending, build_task(), empty)
    assert [len(scene.boxes) for scene in store] == [1, 0]
    assert counts["tasks dropped without an annotation"] == 1


def test_validation_holdout(tmp_path):
    tasks = [build_task(url=f"{index}.jpg") for index in range(4)]
    path = write_json_file(tmp_path / "export.json", tasks)
    counts = prepare(format="label-studio", annotations=path, save_dir=tmp_path, val_percent=0.25)
    assert (counts["train"]["images"], counts["val"]["images"]) == (3, 1)


@pytest.mark.parametrize(
    ("task_data", "expected"),
    [
        ({"image": "/data/local-files/?d=a/b%20%2B%C3%A9.jpg"}, "a/b +é.jpg"),
        ({"image": "/data/local-files?d=a%5Cb.jpg"}, "a\\b.jpg"),
        ({"image": "https://example.com/studio/data/local-files/?d=b.jpg"}, "b.jpg"),
        ({"image": "/data/upload/3/0123abcd-%C3%A9.jpg"}, "é.jpg"),
        ({"image": "upload/3/0123abcd-b.jpg"}, "b.jpg"),
        ({"image": "/storage-data/uploaded/?filepath=upload/3/0123abcd-b.jpg"}, "b.jpg"),
        ({"image": "https://example.com/a/b%20c.jpg?signature=1"}, "/a/b c.jpg"),
        ({"image": "s3://bucket/a/50%25 #1.jpg"}, "a/50%25 #1.jpg"),
        ({"image": "/photos/20240101-50%25.jpg"}, "/photos/20240101-50%25.jpg"),
        ({"$undefined$": "b.JPG", "caption": "a cat", "count": 1}, "b.JPG"),
        ({"thumbnail": "a.jpg", "image": "b.jpg"}, "b.jpg"),
    ],
)
def test_image_name_is_extracted_from_url(task_data, expected, tmp_path):
    store, _ = prepare_tasks(tmp_path, build_task() | {"data": task_data})
    assert store[0].name == expected


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (build_task() | {"id": 7, "data": {"a": "1.jpg", "b": "2.jpg"}}, "id 7: .* but has 2"),
        (build_task(url="data:image/png;base64,AAAA"), "but has 0"),
        (build_task(url="http://[/1.jpg"), "URL .* is invalid"),
        (build_task(build_result() | {"item_index": 0}), "several images"),
        (build_task(build_result(), build_result() | {"to_name": "right"}), "several images"),
        ({"image": "1.jpg", "label": []}, "not JSON-MIN"),
    ],
)
def test_unsupported_task_is_rejected(task, message, tmp_path):
    with pytest.raises(InputError, match=message):
        prepare_tasks(tmp_path, task)


@pytest.mark.parametrize("file_name", ["trip/my cat (1).jpg", "3/0123abcd-my_cat_1.jpg"])
def test_upload_matches_original_file_or_stored_copy(file_name, tmp_path):
    write_image(tmp_path / "in" / file_name, SIZE)
    task = build_task(url="/data/upload/3/0123abcd-my_cat_1.jpg")
    store, _ = prepare_tasks(tmp_path, task, img_dir=tmp_path / "in")
    assert store.read_encoded_image(0) == (tmp_path / "in" / file_name).read_bytes()


def test_uploads_with_equal_names_are_never_confused(tmp_path):
    names = ["0123abcd-1.jpg", "4567abcd-1.jpg"]
    tasks = [build_task(url=f"/data/upload/3/{name}") for name in names]
    assert [scene.name for scene in prepare_tasks(tmp_path, *tasks)[0]] == names
    for directory in ("left", "right"):
        write_image(tmp_path / "in" / directory / "1.jpg", SIZE)
    with pytest.raises(InputError, match="2 of 2 images are not in"):
        prepare_tasks(tmp_path, *tasks, img_dir=tmp_path / "in/left")
    with pytest.raises(InputError, match=r"matches left/1\.jpg, right/1\.jpg"):
        prepare_tasks(tmp_path, tasks[0], img_dir=tmp_path / "in")


@pytest.mark.parametrize(
    ("name", "orientation", "annotated_size", "exif", "is_upright"),
    [
        ("1.jpg", 6, SIZE[::-1], None, True),
        ("1.jpg", 3, SIZE, None, True),
        ("1.jpg", 3, SIZE, "stored", False),
        ("1.webp", 6, SIZE, None, False),
        ("1.webp", 3, SIZE, None, False),
        ("1.webp", 3, SIZE, "upright", True),
        ("1.jpg", 6, SIZE, "upright", None),
    ],
)
def test_boxes_refer_to_the_displayed_image(
    name, orientation, annotated_size, exif, is_upright, tmp_path
):
    tags = Image.Exif()
    tags[0x0112] = orientation
    Image.new("RGB", SIZE).save(tmp_path / name, exif=tags)
    task = build_task(build_result(size=annotated_size), url=name)
    if is_upright is None:
        with pytest.raises(InputError, match="is 100x200, but its boxes are for 200x100"):
            prepare_tasks(tmp_path, task, img_dir=tmp_path, exif=exif)
    else:
        store, _ = prepare_tasks(tmp_path, task, img_dir=tmp_path, exif=exif)
        assert (store[0].upright, store.read_image(0).size) == (is_upright, annotated_size)
