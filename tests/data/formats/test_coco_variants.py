"""The variants of COCO's format that labeling tools write."""

import pytest
from PIL import Image

from data.errors import InputError
from tests.data import synthetic_files
from tests.data.synthetic_files import (
    CLASSES,
    SyntheticScene,
    get_stored_triplets,
    prepare_store,
)

BOXES = [[60, 20, 100, 50], [120, 40, 200, 100], [180, 90, 280, 170]]
SCENE = SyntheticScene("a.jpg", BOXES, [0, 1, 2], [(0, 1), (2, 1)], (300, 180))


@pytest.fixture
def prepare_variant(tmp_path):
    """Returns a function that edits the COCO content of `SCENE`, and prepares it."""

    def run_prepare(update_content, **flags):
        flags |= synthetic_files.write_coco(tmp_path, [SCENE])
        synthetic_files.edit_json_file(flags["annotations"], update_content)
        return prepare_store(tmp_path, **flags)

    return run_prepare


def update_record(table, **fields):
    return lambda content: content[table][0].update(fields)


def assert_equals_scene(store):
    assert store.vocabulary.objects == tuple(CLASSES)
    assert store[0].size == SCENE.size
    assert get_stored_triplets(store, 0) == SCENE.get_expected_triplets()


@pytest.mark.parametrize(
    "fields",
    [
        {"bbox": [100, 50, -40, -30]},
        {"bbox": [60, 50, 40, -30]},
        {"bbox": [], "segmentation": [[60, 30, 70, 20, 80, 40], [90, 50, 100, 45, 95, 40]]},
        {"bbox": None, "segmentation": [60, 20, 100, 30, 70, 50]},
        {"bbox": [0, 0, 0, 0], "segmentation": [[60, 20, 100, 30, 70, 50]]},
        {"segmentation": [[0, 0, 5, 5, 0, 5]]},
        {"bbox": [65, 15, 30, 40], "attributes": {"rotation": 270}},
        {"attributes": {"occluded": False, "rotation": 0.0}},
        {"attributes": {"rotation": "clockwise"}},
        {"attributes": ["brown"]},
    ],
)
def test_equivalent_annotations_produce_the_same_box(prepare_variant, fields):
    assert_equals_scene(prepare_variant(update_record("annotations", **fields))[0])


def test_box_encloses_an_obliquely_rotated_box(prepare_variant):
    store, _ = prepare_variant(update_record("annotations", attributes={"rotation": -30}))
    # The half sizes are 20 cos 30° + 15 sin 30° = 24.82, and 20 sin 30° + 15 cos 30° = 22.99.
    assert store[0].boxes[0] == pytest.approx([55.18, 12.01, 104.82, 57.99], abs=0.01)


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        ({"counts": [3, 4], "size": [180, 300]}, "There is no bbox, and no polygon"),
        ([[1, 2, 3, 4, 5]], "segmentation must contain"),
        ([[]], "segmentation must contain"),
    ],
)
def test_annotation_without_bbox_or_polygon_is_rejected(prepare_variant, segmentation, message):
    with pytest.raises(InputError, match=f"annotations > 0: {message}"):
        prepare_variant(update_record("annotations", bbox=[], segmentation=segmentation))


def test_corners_are_rejected_unless_bbox_format_is_set(prepare_variant):
    def write_corners(content):
        for annotation, box in zip(content["annotations"], BOXES, strict=True):
            annotation["bbox"] = box

    with pytest.raises(InputError, match=r"look like corners.* 2 of 3 .*--bbox-format xyxy"):
        prepare_variant(write_corners)
    assert_equals_scene(prepare_variant(write_corners, bbox_format="xyxy")[0])
    _, counts = prepare_variant(write_corners, bbox_format="xywh")
    assert counts["boxes clipped to the image"] == 2


def test_majority_of_crowd_boxes_requires_a_choice(prepare_variant):
    def mark_crowds(content):
        for annotation in content["annotations"][:2]:
            annotation["iscrowd"] = 1

    with pytest.raises(InputError, match=r"2 of 3 annotations have iscrowd.*--keep-crowd"):
        prepare_variant(mark_crowds)
    assert_equals_scene(prepare_variant(mark_crowds, keep_crowd=True)[0])
    assert prepare_variant(mark_crowds, keep_crowd=False)[1]["crowd boxes dropped"] == 2


@pytest.mark.parametrize("size", [{"width": None, "height": None}, {"width": 0, "height": 0}, {}])
def test_unknown_size_is_read_from_the_image_file(prepare_variant, size, tmp_path):
    def replace_size(content):
        content["images"] = [{"id": 10, "file_name": SCENE.name, **size}]

    with pytest.raises(InputError, match=r"No size is known.*Pass --img-dir, or"):
        prepare_variant(replace_size)
    synthetic_files.write_image(tmp_path / SCENE.name, SCENE.size)
    assert_equals_scene(prepare_variant(replace_size, img_dir=tmp_path)[0])


def test_stored_size_with_boxes_that_fit_both_frames_requires_exif_option(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 8
    Image.new("RGB", (120, 80)).save(tmp_path / "1.jpg", exif=exif)
    scene = synthetic_files.build_default_scene()._replace(size=(120, 80))
    flags = synthetic_files.write_coco(tmp_path, [scene]) | {"img_dir": tmp_path}
    with pytest.raises(InputError, match="--exif upright"):
        prepare_store(tmp_path, **flags)
    assert prepare_store(tmp_path, **flags, exif="upright")[0][0].size == (80, 120)
    assert prepare_store(tmp_path, **flags, exif="stored")[0][0].size == (120, 80)


@pytest.mark.parametrize("root_name", ["farm-objects", "horse"])
def test_unused_root_category_is_not_a_class(prepare_variant, root_name, capsys):
    def add_root(content):
        for category in content["categories"]:
            category["supercategory"] = root_name
        content["categories"].insert(0, {"id": 0, "name": root_name, "supercategory": "none"})

    assert_equals_scene(prepare_variant(add_root)[0])
    assert "merged" not in capsys.readouterr().out


def test_used_parent_and_unused_leaf_categories_are_classes(prepare_variant):
    def add_leaf(content):
        content["categories"].append({"id": 99, "name": "pony", "supercategory": "horse"})

    assert prepare_variant(add_leaf)[0].vocabulary.objects == (*CLASSES, "pony")


def test_merged_categories_are_reported(prepare_variant, capsys):
    store, _ = prepare_variant(update_record("categories", name="Person"))
    assert store[0].labels.tolist() == [0, 1, 0]
    assert "The ids 1, 7 are merged into the class 'person'" in capsys.readouterr().out


@pytest.mark.parametrize("key", ["relationships", "edges", "rel_anns"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_relationships_under_another_key_are_reported(prepare_variant, key, is_nested):
    def move_relationships(content):
        del content["rel_categories"]
        parent = content["images"][0] if is_nested else content
        parent[key] = content.pop("rel_annotations")

    with pytest.raises(InputError, match=f"unread keys '{key}'"):
        prepare_variant(move_relationships)


def test_unrelated_keys_are_not_reported(prepare_variant):
    def remove_relationships(content):
        del content["rel_categories"], content["rel_annotations"]
        content.update(licenses=[{"id": 1}], release={"year": 2020}, relations=[])

    assert prepare_variant(remove_relationships)[1]["boxes"] == 3


def test_predicate_ids_index_a_list_of_names(prepare_variant):
    names = [*"abcdefg", synthetic_files.PART_OF]
    assert_equals_scene(prepare_variant(lambda content: content.update(rel_categories=names))[0])


@pytest.mark.parametrize("key", ["image_id", "subject_id", "predicate_id", "object_id"])
def test_relationship_with_undefined_id_is_dropped_on_request(prepare_variant, key):
    def add_relationship(content):
        content["rel_annotations"].append(content["rel_annotations"][0] | {key: 404})

    with pytest.raises(InputError, match=f"> 2: {key} 404 .*--skip-bad-relationships"):
        prepare_variant(add_relationship)
    store, counts = prepare_variant(add_relationship, skip_bad_relationships=True)
    assert_equals_scene(store)
    assert counts["relationships dropped for an undefined id"] == 1
