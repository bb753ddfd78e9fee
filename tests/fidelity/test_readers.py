"""Compares the output of `data.prepare` with the recorded output of each release's reader."""

import json

import h5py
import numpy as np
import pytest
from PIL import Image

from data.augmentation import HorizontalFlip
from data.prepare import prepare
from data.store import Store
from referring_relationships.queries import get_scene_queries
from tests.data.synthetic_files import prepare_store, write_json_file
from tests.fidelity import golden


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_vg_sgg_reader_matches_kern_release(split, tmp_path):
    arrays = golden.load_golden("kern/dataset.npz")
    with h5py.File(tmp_path / "VG-SGG.h5", "w") as file:
        file.update(arrays)
    dicts = {
        key: {f"name {label}": label for label in range(1, arrays[column].max() + 1)}
        for key, column in (("label_to_idx", "labels"), ("predicate_to_idx", "predicates"))
    }
    write_json_file(tmp_path / "VG-SGG-dicts.json", dicts)
    image_ids = range(len(arrays["split"]))
    image_records = [{"image_id": image_id, "width": 512, "height": 512} for image_id in image_ids]
    write_json_file(tmp_path / "image_data.json", image_records)
    flags = {"annotations": tmp_path / "VG-SGG.h5", "val_size": int(arrays["val_size"])}
    store, _ = prepare_store(tmp_path, split, format="vg-sgg", **flags)

    expected_names = [f"{image_id}.jpg" for image_id in arrays[f"{split}_images"]]
    assert [scene.name for scene in store] == expected_names
    boxes = np.concatenate([scene.boxes for scene in store])
    np.testing.assert_array_equal(2 * boxes, arrays[f"{split}_boxes"].clip(0, 1024))
    # The release stores the predicate in the last column, and reserves id 0 for the background.
    relations = np.concatenate([scene.relations for scene in store])
    np.testing.assert_array_equal(relations[:, [0, 2, 1]] + [0, 0, 1], arrays[f"{split}_relations"])


def get_expected_regions(entry, class_names):
    """Converts the release's inclusive `x2` and `y2` to exclusive coordinates."""
    pairs = zip(entry["labels"], entry["boxes"], strict=True)
    return [(class_names[label], [x1, y1, x2 + 1, y2 + 1]) for label, (x1, y1, x2, y2) in pairs]


def get_actual_regions(scene, class_names):
    """Excludes the first listed class, which the release drops."""
    pairs = zip(scene.labels, scene.boxes.tolist(), strict=True)
    return [(class_names[label].replace(" ", "_"), box) for label, box in pairs if label]


def prepare_reasoning_dataset(tmp_path, dataset_name, format_name, file_name):
    """Returns the dataset directory, and a list of `(scene, actual regions, expected regions)`.

    The list contains every scene, followed by the horizontal flip of every scene.
    """
    directory = golden.get_golden_path("reasoning/datasets")
    expected = json.loads((directory / "expected.json").read_bytes())[dataset_name]
    annotations_path = directory / dataset_name / file_name
    store, _ = prepare_store(tmp_path, format=format_name, annotations=annotations_path)
    class_names = store.vocabulary.objects
    assert [name.replace(" ", "_") for name in class_names[1:]] == expected["classes"][1:]
    scenes = [*store, *map(HorizontalFlip(store.vocabulary), store)]
    comparisons = []
    for scene, entry in zip(scenes, expected["entries"], strict=True):
        assert entry["image"].endswith(scene.name)
        assert (scene.width, scene.height) == (entry["width"], entry["height"])
        actual_regions = get_actual_regions(scene, class_names)
        expected_regions = get_expected_regions(entry, expected["classes"])
        comparisons.append((scene, actual_regions, expected_regions))
    assert any((scene.labels == 0).any() for scene in store)
    return directory / dataset_name, comparisons


def test_visual_genome_reader_matches_reasoning_release(tmp_path):
    _, comparisons = prepare_reasoning_dataset(
        tmp_path, "visual_genome", "visual-genome", "train.json"
    )
    for _, actual, expected in comparisons:
        assert actual == expected


def test_ade20k_reader_matches_reasoning_release(tmp_path):
    directory, comparisons = prepare_reasoning_dataset(tmp_path, "ADE", "ade20k", "train.txt")
    for scene, actual, expected in comparisons:
        stem = directory / scene.name.removesuffix(".jpg")
        if not np.asarray(Image.open(f"{stem}_seg.png"))[..., 2].all():
            assert actual == expected
        else:
            # If the mask has no unlabeled pixel, the release drops the first instance, and assigns
            # each remaining instance the name of the previous one.
            first_name = stem.with_name(f"{stem.name}_atr.txt").read_text().split(" # ")[4]
            assert actual[0] == (first_name.replace(" ", "_"), [0, 0, scene.width, scene.height])
            assert expected[0] == (actual[0][0], actual[1][1])


@pytest.mark.parametrize("case", ["train", "val", "capped"])
def test_vrd_reader_matches_referring_relationships_release(case, tmp_path):
    directory = golden.get_golden_path("referring_relationships/masks")
    arrays = golden.load_golden("referring_relationships/masks/masks.npz")
    config = json.loads(str(arrays["config"]))
    image_names = sorted(json.loads((directory / "annotations.json").read_bytes()))
    flags, split, image_offset = {"val_percent": config["val_percent"]}, case, 0
    if case == "val":
        image_offset = int(len(image_names) * (1 - config["val_percent"]))
    if case == "capped":
        flags, split = config["capped"] | {"test": True}, "test"
        flags["max_rels_per_image"] += 1  # The release reads one relationship more than the limit.
    names_path = write_json_file(tmp_path / "names.json", [f"name {index}" for index in range(200)])
    prepare(
        annotations=directory / "annotations.json",
        image_metadata=directory / "image_metadata.json",
        objects=names_path,
        predicates=names_path,
        save_dir=tmp_path,
        skip_missing=True,
        **flags,
    )

    actual = {}
    for scene in Store(tmp_path / split):
        for triplet, masks in zip(*get_scene_queries(scene, config["output_dim"]), strict=True):
            actual[scene.name, *triplet] = masks.ravel().tolist()
    all_masks = np.hstack([arrays[f"{case}.{role}_locations"] for role in ("subject", "object")])
    expected = {
        (image_names[image_offset + row[3]], *row[:3]): masks.ravel().tolist()
        for row, masks in zip(arrays[f"{case}.categories"].astype(int), all_masks, strict=True)
        if row.any() or masks.any()  # A capped file is padded with rows of zeros.
    }
    for query in iterate_queries_with_empty_box(directory):
        actual.pop(query, None)
        expected.pop(query, None)
    assert list(actual.items()) == list(expected.items()) != []


def iterate_queries_with_empty_box(directory):
    """The release keeps boxes that have no area inside their image, but `prepare` drops them."""
    records = json.loads((directory / "annotations.json").read_bytes())
    for image_name, size in json.loads((directory / "image_metadata.json").read_bytes()).items():
        for relationship in records.get(image_name, []):
            entities = relationship["subject"], relationship["object"]
            upper_bounds = np.repeat([size["height"], size["width"]], 2)
            boxes = np.clip([entity["bbox"] for entity in entities], 0, upper_bounds)
            if (boxes[:, 1::2] <= boxes[:, ::2]).any():
                subject_class, object_class = (entity["category"] for entity in entities)
                yield image_name, subject_class, relationship["predicate"], object_class
