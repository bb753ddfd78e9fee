import io
import json
import subprocess
import sys

import h5py
import numpy as np
import pytest
from PIL import Image

from data import images
from data.augmentation import HorizontalFlip
from data.errors import InputError
from data.prepare import prepare
from data.scene import Scene
from data.store import FILE_NAME, Store
from data.vocabulary import Vocabulary
from tests.data.synthetic_files import write_image

OBJECTS, PREDICATES = ["person", "horse", "café"], ["ride", "near"]


def create_relationship(subject_box=(5, 25, 10, 20), object_box=(15, 30, 5, 40), predicate=0):
    return {
        "subject": {"category": 0, "bbox": list(subject_box)},
        "predicate": predicate,
        "object": {"category": 1, "bbox": list(object_box)},
    }


@pytest.fixture
def prepare_vrd(tmp_path):
    """Returns a function that prepares VRD annotations for the 40x30 images a.jpg and b.jpg."""
    (tmp_path / "objects.json").write_text(json.dumps(OBJECTS))
    (tmp_path / "predicates.json").write_text(json.dumps(PREDICATES))
    (tmp_path / "images").mkdir()
    for name in "ab":
        Image.new("RGB", (40, 30), "red").save(tmp_path / "images" / f"{name}.jpg")

    def run_prepare(records, encoding="utf-8", **flags):
        path = tmp_path / "annotations.json"
        path.write_text(records if isinstance(records, str) else json.dumps(records), encoding)
        flags = {"img_dir": tmp_path / "images", "overwrite": True} | flags
        summary = prepare(format="vrd", annotations=path, save_dir=tmp_path / "set", **flags)
        return Store(tmp_path / "set/train"), summary["train"]

    return run_prepare


def test_boxes_are_deduplicated_and_duplicate_relations_preserved(prepare_vrd):
    store, _ = prepare_vrd(
        {
            "b.jpg": [],
            "a.jpg": [
                create_relationship(),
                create_relationship(),
                create_relationship(predicate=1),
            ],
        }
    )
    first, second = store
    assert (first.name, first.width, first.height) == ("a.jpg", 40, 30)
    assert first.boxes.tolist() == [[10, 5, 20, 25], [5, 15, 40, 30]]
    assert first.relations.tolist() == [[0, 0, 1], [0, 0, 1], [0, 1, 1]]
    assert second.boxes.shape == (0, 4)
    assert store.read_image(1).size == (40, 30)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("predicate", ["0", 0.0, " RIDE"])
def test_equivalent_encodings_and_labels_produce_same_fingerprint(prepare_vrd, encoding, predicate):
    expected, _ = prepare_vrd({"a.jpg": [create_relationship()]})
    actual, _ = prepare_vrd({"a.jpg": [create_relationship(predicate=predicate)]}, encoding)
    assert actual.fingerprint == expected.fingerprint


@pytest.mark.parametrize("seed", range(5))
def test_dropping_empty_boxes_reindexes_relations(prepare_vrd, seed):
    boxes = np.random.default_rng(seed).integers(-10, 50, (60, 2, 4))
    store, summary = prepare_vrd({"a.jpg": [create_relationship(*pair) for pair in boxes.tolist()]})
    clipped = boxes[..., [2, 0, 3, 1]].clip(0, [40, 30, 40, 30])
    valid_mask = (clipped[..., 2:] > clipped[..., :2]).all(axis=(1, 2))
    np.testing.assert_array_equal(store[0].boxes[store[0].relations[:, ::2]], clipped[valid_mask])
    assert summary["relationships dropped with their boxes"] == (~valid_mask).sum()


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (
            {"a.jpg": [{"predicate": 0}]},
            r"annotations.json, at a.jpg > 0 > subject: Field required",
        ),
        (
            {"a.jpg": [create_relationship(predicate=2)]},
            "a.jpg: The predicate id 2 is not between 0 and 1",
        ),
        ({"a.jpg": [create_relationship(predicate="rides")]}, "Nearest: 'ride'"),
        ({"a.jpg": [create_relationship((0, 1, 2, float("nan")))]}, "bbox > 3: .*finite"),
        ({"images": {"id": 1}}, "Expected VRD annotations"),
        ('{"a.jpg": [], "a.jpg": []}', "'a.jpg' appears twice"),
        ('{"a.jpg": [', "cannot be read as JSON"),
        ({"a.jpg": [], "c.jpg": []}, "1 of 2 images are not in .*: c.jpg"),
        ({"x/a.jpg": [], "y/a.jpg": []}, "all match a.jpg"),
        ({"a.jpg": [create_relationship()] * 10_001}, "The limits are"),
        ({}, "No images remain"),
    ],
)
def test_invalid_annotations_raise_and_preserve_existing_store(
    prepare_vrd, tmp_path, records, message
):
    original_store, _ = prepare_vrd({"a.jpg": [create_relationship()]})
    with pytest.raises(InputError, match=message):
        prepare_vrd(records)
    assert Store(tmp_path / "set/train").fingerprint == original_store.fingerprint


def test_images_match_across_subdirectories_and_extensions(prepare_vrd, tmp_path):
    (tmp_path / "images/part2").mkdir()
    Image.new("P", (8, 6)).save(tmp_path / "images/part2/C.JPG", "GIF")
    store, summary = prepare_vrd({"c.gif": [], "d.jpg": []}, skip_missing=True)
    assert [(scene.name, scene.width) for scene in store] == [("c.gif", 8)]
    assert summary["images skipped as missing"] == 1


@pytest.mark.parametrize(
    ("image_names", "file_names"),
    [
        (["north/7.png", "south/8.png"], ["north/7.png", "north/8.png"]),
        (["7.jpg", "8.jpg"], ["rgb/7.jpg", "depth/8.png"]),
    ],
)
def test_file_in_another_directory_does_not_replace_a_missing_image(
    prepare_vrd, tmp_path, image_names, file_names
):
    for name in file_names:
        write_image(tmp_path / "other" / name)
    records = {name: [] for name in image_names}
    with pytest.raises(InputError, match=f"1 of 2 images are not in .*: {image_names[1]}"):
        prepare_vrd(records, img_dir=tmp_path / "other")
    store, _ = prepare_vrd(records, img_dir=tmp_path / "other", skip_missing=True)
    assert [scene.name for scene in store] == image_names[:1]


def test_truncated_image_raises_or_is_skipped(prepare_vrd, tmp_path):
    path = tmp_path / "images/b.jpg"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"b\.jpg cannot be decoded"):
        prepare_vrd({"a.jpg": [], "b.jpg": []})
    assert len(prepare_vrd({"a.jpg": [], "b.jpg": []}, skip_bad_images=True)[0]) == 1


def test_metadata_sizes_are_stored_and_validated(prepare_vrd, tmp_path):
    metadata_path = tmp_path / "sizes.json"
    metadata_path.write_text(json.dumps({"a.gif": {"width": 80, "height": 60}}))
    with pytest.raises(InputError, match="is 40x30, but its boxes are for 80x60"):
        prepare_vrd({"a.jpg": [create_relationship()]}, image_metadata=metadata_path)
    store, _ = prepare_vrd(
        {"a.jpg": [create_relationship()]}, image_metadata=metadata_path, img_dir=None
    )
    assert (store[0].width, store.has_images) == (80, False)
    with pytest.raises(InputError, match="No size is known"):
        prepare_vrd({"b.jpg": [create_relationship()]}, image_metadata=metadata_path, img_dir=None)


def test_existing_split_requires_overwrite(prepare_vrd):
    prepare_vrd({"a.jpg": []})
    with pytest.raises(InputError, match="--overwrite"):
        prepare_vrd({"b.jpg": []}, overwrite=False)


def test_remap_labels_matches_by_name_and_rejects_unknown_names(prepare_vrd):
    store, _ = prepare_vrd({"a.jpg": [create_relationship()]})
    remapped = store.remap_labels(Vocabulary.from_names(["dog", "Horse", "person"], ["on", "ride"]))
    assert remapped[0].triplets.tolist() == [[2, 1, 1]]
    with pytest.raises(InputError, match="'horse'"):
        store.remap_labels(Vocabulary.from_names(["person"], PREDICATES))


def test_newer_and_corrupt_stores_are_rejected(prepare_vrd, tmp_path):
    prepare_vrd({"a.jpg": []})
    path = tmp_path / "copy" / FILE_NAME
    path.parent.mkdir()
    path.write_bytes((tmp_path / "set/train" / FILE_NAME).read_bytes())
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(InputError, match="newer visrel"):
        Store(path.parent)
    truncated_path = tmp_path / "truncated" / FILE_NAME
    truncated_path.parent.mkdir()
    truncated_path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(InputError, match="is corrupt"):
        Store(truncated_path.parent)


@pytest.mark.parametrize("h5py_flags", [{"mode": "r"}, {"mode": "r+"}, {"locking": False}])
def test_store_opens_while_h5py_has_it_open(h5py_flags, tmp_path):
    prepare(format="shapes", split="train", num_images=2, save_dir=tmp_path)
    with h5py.File(tmp_path / "train" / FILE_NAME, **h5py_flags) as file:
        store = Store(tmp_path / "train")
        assert store.read_image(1).size == tuple(file["sizes"][1])
    assert store.read_source_ids() is None


def test_h5py_opens_a_store_that_is_in_use(prepare_vrd):
    store, _ = prepare_vrd({"a.jpg": []})
    with h5py.File(store.directory / FILE_NAME) as file:
        assert file.attrs["fingerprint"] == store.fingerprint
    assert store.read_image(0).size == (40, 30)


def test_incompatible_h5py_handle_is_not_reported_as_corruption(tmp_path):
    prepare(format="shapes", split="train", num_images=1, save_dir=tmp_path)
    with (
        h5py.File(tmp_path / "train" / FILE_NAME, locking=True),
        pytest.raises(InputError, match="is already open"),
    ):
        Store(tmp_path / "train")


@pytest.mark.parametrize(
    ("mode", "color", "image_format", "expected_pixel"),
    [
        ("L", 100, "JPEG", (100, 100, 100)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("I;16", 100 * 257, "PNG", (100, 100, 100)),
    ],
)
def test_decode_image_converts_color_modes_to_rgb(mode, color, image_format, expected_pixel):
    encoded = io.BytesIO()
    Image.new(mode, (8, 8), color).save(encoded, image_format)
    image = images.decode_image(encoded.getvalue(), "x")
    assert image.getpixel((4, 4)) == pytest.approx(expected_pixel, abs=2)


def test_synthetic_scenes_have_repeated_classes_and_correct_predicates(shapes):
    for scene in Store(shapes / "train"):
        assert np.bincount(scene.labels)[scene.labels].min() >= 2
        centers = (scene.boxes[:, :2] + scene.boxes[:, 2:]) / 2
        for subject_index, predicate, object_index in scene.relations:
            dx, dy = centers[object_index] - centers[subject_index]
            assert (dx, -dx, dy, -dy)[predicate] == max(abs(dx), abs(dy))


def test_official_vrd_keeps_every_test_triplet(datasets, tmp_path):
    summary = prepare(
        format="vrd",
        annotations=datasets / "vrd/annotations_test.json",
        image_metadata=datasets / "vrd/test_image_metadata.json",
        save_dir=tmp_path,
    )["train"]
    assert (summary["images"], summary["relationships"]) == (1000, 7638)


def test_prepare_and_help_do_not_import_tensorflow(tmp_path):
    program = f"""
import sys
import referring_relationships.train, referring_relationships.predict
from data.prepare import prepare
prepare(format="shapes", save_dir={str(tmp_path)!r}, num_images=2)
sys.exit("tensorflow" in sys.modules)"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "save_options", [{"format": "JPEG"}, {"format": "JPEG", "progressive": True}, {"format": "PNG"}]
)
def test_read_size_and_orientation_rejects_truncated_images(save_options):
    noise = np.random.default_rng(0).integers(256, size=(70, 90, 3), dtype=np.uint8)
    encoded = io.BytesIO()
    Image.fromarray(noise).save(encoded, **save_options)
    content_bytes = encoded.getvalue()
    assert images.read_size_and_orientation(content_bytes, "x") == ((90, 70), 1)
    for length in range(0, len(content_bytes) - 30, len(content_bytes) // 20):
        with pytest.raises(InputError):
            images.read_size_and_orientation(content_bytes[:length], "x")


def test_store_size_is_within_20_percent_of_image_file_size(prepare_vrd, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(1200, 1600, 3), dtype=np.uint8)
    Image.fromarray(noise).save(tmp_path / "images/a.jpg")
    store, _ = prepare_vrd({"a.jpg": [create_relationship()]})
    size = (store.directory / FILE_NAME).stat().st_size
    assert size < 1.2 * (tmp_path / "images/a.jpg").stat().st_size


def test_horizontal_flip_swaps_left_and_right_labels_or_returns_none():
    flip = HorizontalFlip(
        Vocabulary.from_names(["left arm", "cup", "Right arm"], ["holds", "to the left of"])
    )
    scene = Scene.from_lists("a", (10, 10), [[0, 1, 3, 4], [5, 5, 9, 9]], [0, 1], [(0, 0, 1)])
    flipped = flip(scene)
    assert flipped.boxes.tolist() == [[7, 1, 10, 4], [1, 5, 5, 9]]
    assert flipped.triplets.tolist() == [[2, 0, 1]]
    assert flip(Scene.from_lists("a", (10, 10), scene.boxes, [0, 1], [(0, 1, 1)])) is None


def write_rotated_coco_sample(directory, orientation):
    """Writes an EXIF-rotated image and a COCO box around its white corner. Returns the flags."""
    upright = Image.new("RGB", (64, 32))
    upright.paste("white", (0, 0, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = orientation
    upright.rotate({3: 180, 6: 90}[orientation], expand=True).save(directory / "a.jpg", exif=exif)
    content = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 64, "height": 32}],
        "categories": [{"id": 1, "name": "lamp"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 16, 16]}],
    }
    (directory / "a.json").write_text(json.dumps(content))
    return {"format": "coco", "annotations": directory / "a.json", "img_dir": directory}


@pytest.mark.parametrize(
    ("orientation", "exif", "is_white"),
    [(6, None, True), (3, "upright", True), (3, "stored", False)],
)
def test_exif_option_selects_box_coordinate_frame(tmp_path, orientation, exif, is_white):
    prepare(
        **write_rotated_coco_sample(tmp_path, orientation), exif=exif, save_dir=tmp_path / "set"
    )
    store = Store(tmp_path / "set/train")
    assert store.read_image(0).size == (64, 32)
    assert (np.mean(store.read_image(0).crop(store[0].boxes[0].tolist())) > 200) == is_white


def test_180_degree_exif_rotation_requires_exif_option(tmp_path):
    with pytest.raises(InputError, match=r"a\.jpg has an EXIF rotation.*--exif upright"):
        prepare(
            **write_rotated_coco_sample(tmp_path, 3),
            skip_bad_images=True,
            save_dir=tmp_path / "set",
        )
