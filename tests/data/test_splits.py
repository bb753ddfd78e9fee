"""Split selection in `data.prepare`, including the Referring Relationships release's flags."""

import subprocess
import sys

import h5py
import pytest
from PIL import Image

from data.errors import InputError
from data.prepare import PrepareOptions, prepare
from data.store import FILE_NAME, Store
from tests.data import synthetic_files
from tests.data.synthetic_files import build_default_scene, get_stored_triplets, write_json_file


@pytest.fixture
def prepare_splits(tmp_path):
    """Returns a function that prepares ten VRD images and returns each split's image numbers."""
    scenes = [
        build_default_scene(f"{index}.jpg")._replace(pairs=[(0, 1), (1, 2), (2, 0)])
        for index in range(10)
    ]
    flags = synthetic_files.write_vrd(tmp_path, scenes[::-1])
    (tmp_path / "in").mkdir()
    for index, scene in enumerate(scenes):
        Image.new("L", scene.size, 20 * index).save(tmp_path / "in" / scene.name)
    image_list = write_json_file(tmp_path / "image_list.json", ["7.jpg", "2.jpg"])
    del flags["format"]

    def run_prepare(command_line):
        arguments = [argument.format(image_list=image_list) for argument in command_line.split()]
        root = tmp_path / "set"
        summaries = prepare(
            **flags, **PrepareOptions.parse(arguments), img_dir=tmp_path / "in", save_dir=root
        )
        return {name: "".join(scene.name[0] for scene in Store(root / name)) for name in summaries}

    return run_prepare


@pytest.mark.parametrize(
    ("command_line", "expected_splits"),
    [
        ("--format vrd", {"train": "0123456789"}),
        ("", {"train": "012345678", "val": "9"}),  # The flags of the released CLEVR script.
        ("--split train --save-images", {"train": "0123456789"}),
        ("--save-images --seed 1", {"train": "012345678", "val": "9"}),
        ("--image-dim 224 --output-dim 14", {"train": "012345678", "val": "9"}),
        ("--val-percent 0.3 --num-images 5", {"train": "012", "val": "34"}),
        ("--val-percent 0 --save-images", {"train": "0123456789"}),
        ("--test --save-images --val-percent 0.3", {"test": "0123456789"}),
        ("--test --multi-images {image_list}", {"multi-test": "27"}),
    ],
)
def test_flags_select_expected_splits(prepare_splits, command_line, expected_splits):
    assert prepare_splits(command_line) == expected_splits


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("--split val --test", "cannot be combined with --test or --val-percent"),
        ("--val-percent 10", "less than 1"),
        ("--val-size 3", "--format vrd does not accept --val-size"),
        ("--drop-unknown-labels", "requires a --split other than train"),
        ("--test --drop-unknown-labels", "train is not a prepared split"),
        ("--split ../out", "--split"),
    ],
)
def test_invalid_flags_are_rejected(prepare_splits, command_line, message):
    with pytest.raises(InputError, match=message):
        prepare_splits(command_line)


def test_max_rels_per_image_keeps_first_relationships(prepare_splits, tmp_path):
    prepare_splits("--max-rels-per-image 2")
    assert Store(tmp_path / "set/train")[0].relations[:, ::2].tolist() == [[0, 1], [1, 2]]


def test_rerun_succeeds_after_failure_in_last_split(prepare_splits, tmp_path):
    (tmp_path / "in/9.jpg").write_bytes(b"")
    with pytest.raises(InputError, match=r"9\.jpg"):
        prepare_splits("--save-images")
    synthetic_files.write_image(tmp_path / "in/9.jpg")
    assert prepare_splits("--save-images") == {"train": "012345678", "val": "9"}


def test_split_larger_than_one_chunk_round_trips(tmp_path):
    scenes = [
        build_default_scene(f"{index}.jpg")._replace(
            labels=[index % 3, 1, 2], pairs=[(0, 1)] * (index % 4)
        )
        for index in range(1100)
    ]
    store, _ = synthetic_files.prepare_store(
        tmp_path, **synthetic_files.write_coco(tmp_path, scenes)
    )
    assert [get_stored_triplets(store, index) for index in range(1100)] == [
        scene.get_expected_triplets() for scene in scenes
    ]


def test_store_without_kinds_dataset_has_no_hypernyms(tmp_path):
    prepare(format="shapes", split="train", num_images=1, save_dir=tmp_path)
    with h5py.File(tmp_path / "train" / FILE_NAME, "r+") as file:
        del file["kinds"]
    assert Store(tmp_path / "train").kinds == []


def test_later_prepare_cannot_share_images_with_another_split(prepare_splits, tmp_path):
    prepare_splits("--val-percent 0.4")
    with pytest.raises(InputError, match=r"train would share 4 images with .*val\."):
        prepare_splits("--overwrite --split train")
    with pytest.raises(InputError, match=r"test would share 2 images with .*train"):
        prepare_splits("--test --num-images 2")
    assert {path.parent.name: len(Store(path.parent)) for path in tmp_path.glob("set/*/*.h5")} == {
        "train": 6,
        "val": 4,
    }
    assert prepare_splits("--overwrite --val-percent 0.1")["val"] == "9"
    assert prepare_splits("--split trainval") == {"trainval": "0123456789"}


def test_val_percent_leaves_every_class_of_a_sorted_file_in_train(tmp_path):
    labels = [0] * 6 + [1] * 4 + [2] * 2
    scenes = [
        build_default_scene(f"{index}.jpg")._replace(labels=[label] * 3)
        for index, label in enumerate(labels)
    ]
    prepare(**synthetic_files.write_coco(tmp_path, scenes), val_percent=0.25, save_dir=tmp_path)
    assert [scene.name for scene in Store(tmp_path / "val")] == ["8.jpg", "9.jpg", "11.jpg"]
    assert [scene.labels[0] for scene in Store(tmp_path / "train")] == [0] * 6 + [1, 1, 2]
    flags = synthetic_files.write_coco(tmp_path, scenes[9:11])
    with pytest.raises(InputError, match="cannot hold out any of the 2 images"):
        prepare(**flags, val_percent=0.5, save_dir=tmp_path / "small")


def test_multi_test_may_be_a_subset_of_test(prepare_splits):
    prepare_splits("--test")
    assert prepare_splits("--test --multi-images {image_list}") == {"multi-test": "27"}


def test_splits_may_use_one_name_for_different_images(tmp_path):
    scene = build_default_scene("0.png")
    flags = synthetic_files.write_coco(tmp_path, [scene])
    for split, color in (("train", "red"), ("val", "blue")):
        Image.new("RGB", scene.size, color).save(tmp_path / "0.png")
        synthetic_files.prepare_store(tmp_path, split, **flags, img_dir=tmp_path)
    with pytest.raises(InputError, match="would share 1 images"):
        synthetic_files.prepare_store(tmp_path, "test", **flags)
    other_scene = scene._replace(boxes=[[x1 + 1, *rest] for x1, *rest in scene.boxes])
    flags = synthetic_files.write_coco(tmp_path, [other_scene])
    assert len(synthetic_files.prepare_store(tmp_path, "test", **flags)[0]) == 1


def test_labels_that_train_lacks_are_dropped_and_counted_on_request(tmp_path):
    flags = synthetic_files.write_vrd(tmp_path, [build_default_scene()._replace(labels=[0, 1, 1])])
    write_json_file(tmp_path / "objects.json", ["person", "horse"])
    train_store, _ = synthetic_files.prepare_store(tmp_path, **flags)

    def add_predicate(content):
        content["rel_categories"].insert(0, {"id": 1, "name": "near"})
        content["rel_annotations"][2]["predicate_id"] = 1

    scene = build_default_scene("2.jpg")._replace(pairs=[(0, 1), (2, 1), (1, 2)])
    flags = synthetic_files.write_coco(tmp_path, [scene])
    synthetic_files.edit_json_file(flags["annotations"], add_predicate)
    store, _ = synthetic_files.prepare_store(tmp_path, "test", **flags)
    with pytest.raises(InputError, match=r"'café'.*--drop-unknown-labels"):
        store.remap_labels(train_store.vocabulary)
    store, counts = synthetic_files.prepare_store(
        tmp_path, "test", **flags, drop_unknown_labels=True
    )
    actual = get_stored_triplets(store.remap_labels(train_store.vocabulary), 0)
    assert actual == scene._replace(pairs=[(2, 1)]).get_expected_triplets()
    assert counts["boxes dropped for a class that train lacks"] == 1
    assert counts["relationships dropped for a class or predicate that train lacks"] == 2


def test_invalid_input_exits_with_one_line_error(tmp_path):
    (tmp_path / "scenes.json").write_text('{"scenes": [oops')
    flags = ["--format", "clevr", "--annotations", tmp_path / "scenes.json", "--save-dir", tmp_path]
    result = subprocess.run(
        [sys.executable, "-m", "data.prepare", *flags], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert result.stderr.startswith("error: ")
    assert result.stderr.count("\n") == 1
