"""Behavior that is specific to one annotation reader."""

import json
import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from data.errors import InputError
from data.formats import coco, vg_sgg
from tests.data import synthetic_files
from tests.data.synthetic_files import (
    CLASSES,
    PART_OF,
    build_default_scene,
    edit_json_file,
    get_stored_triplets,
    prepare_store,
    write_json_file,
)


def test_coco_drops_crowd_boxes_and_their_relationships(tmp_path):
    flags = synthetic_files.write_coco(
        tmp_path, [build_default_scene()._replace(pairs=[(0, 1), (2, 1)])]
    )
    edit_json_file(
        flags["annotations"], lambda content: content["annotations"][0].update(iscrowd=1)
    )
    store, counts = prepare_store(tmp_path, **flags)
    assert (store[0].labels.tolist(), store[0].relations.tolist()) == ([1, 2], [[1, 0, 0]])
    assert counts["crowd boxes dropped"] == 1
    assert counts["relationships dropped with their boxes"] == 1


def test_coco_accepts_string_ids_and_ignores_background_category(tmp_path):
    def apply_equivalent_edits(content):
        content["categories"].insert(0, {"id": 0, "name": "__background__"})
        content["images"][0]["id"] = "10"
        content["rel_categories"][0]["name"] = "part\N{NO-BREAK SPACE}of "
        content["annotations"][0]["id"] = content["rel_annotations"][0]["subject_id"] = "first"

    flags = synthetic_files.write_coco(tmp_path, [build_default_scene()])
    expected_store, _ = prepare_store(tmp_path, **flags)
    edit_json_file(flags["annotations"], apply_equivalent_edits)
    assert prepare_store(tmp_path, **flags)[0].fingerprint == expected_store.fingerprint


@pytest.mark.parametrize(
    ("table", "overrides", "message"),
    [
        ("annotations", {"category_id": 2}, "annotations > 0: category_id 2 is not"),
        ("annotations", {"image_id": 2}, "annotations > 0: image_id 2 is not"),
        ("annotations", {"id": 10_001}, "annotations > 1: The id 10001 is used twice"),
        ("categories", {"name": " "}, "id 1 has a blank name"),
        ("images", {"id": 20}, "image id 20 is used twice"),
        ("rel_annotations", {"object_id": 20_000}, "not the id of a box in that image"),
    ],
)
def test_coco_rejects_invalid_ids_and_names(table, overrides, message, tmp_path):
    flags = synthetic_files.write_coco(
        tmp_path, [build_default_scene(), build_default_scene("2.jpg")]
    )
    edit_json_file(flags["annotations"], lambda content: content[table][0].update(overrides))
    with pytest.raises(InputError, match=message):
        prepare_store(tmp_path, **flags)


def test_coco_predictions_round_trip(tmp_path):
    objects = [
        {"name": "Horse", "box": [1.5, 2, 30, 40], "score": 0.9},
        {"name": "zebra", "box": [5, 6, 7, 8], "score": 0.8},
    ]
    relationship = {"subject": 1, "predicate": "near", "object": 0, "score": 0.7}
    record = {"image": "a.jpg", "width": 50, "height": 60, "objects": objects}
    path = tmp_path / "out.json"
    records = [record, record | {"image": "b.jpg", "relationships": [relationship]}]
    coco.write_predictions(path, records, CLASSES, ["on", "near"])
    store, _ = prepare_store(tmp_path, format="coco", annotations=path)
    assert store.vocabulary.objects == (*CLASSES, "zebra")
    assert get_stored_triplets(store, 0) == []
    assert get_stored_triplets(store, 1) == [
        (("zebra", 5, 6, 7, 8), "near", ("horse", 1.5, 2, 30, 40))
    ]
    content = json.loads(path.read_bytes())
    assert content["annotations"][1]["score"] == 0.8
    assert content["rel_annotations"][0]["score"] == 0.7


def test_official_coco_file_has_no_predicates(datasets, tmp_path):
    path = datasets / "coco/annotations/instances_val2017.json"
    store, counts = prepare_store(tmp_path, format="coco", annotations=path)
    assert tuple(map(len, store.vocabulary)) == (80, 0)
    assert (counts["images"], counts["boxes"], counts["crowd boxes dropped"]) == (50, 377, 5)


def test_dsr_creates_one_relation_per_predicate_of_a_pair(tmp_path):
    flags = synthetic_files.write_dsr(tmp_path, [build_default_scene()])
    (tmp_path / "rel.txt").write_text("on\nnear\n")
    record = synthetic_files.build_dsr_record(build_default_scene()) | {"rel_classes": [[1, 0]]}
    flags["annotations"].write_bytes(pickle.dumps([record, None]))
    store, counts = prepare_store(tmp_path, **flags)
    assert store[0].relations.tolist() == [[0, 1, 1], [0, 0, 1]]
    assert counts["empty records skipped"] == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"ix2": [3]}, "has the index 3, but there are 3 boxes"),
        ({"ix2": []}, "differ in length"),
        ({"classes": [0]}, "differ in length"),
        ({"classes": [0, 1, 3]}, "class id 3 is not between 0 and 2"),
    ],
)
def test_dsr_rejects_inconsistent_records(overrides, message, tmp_path):
    flags = synthetic_files.write_dsr(tmp_path, [build_default_scene()])
    flags["annotations"].write_bytes(
        pickle.dumps([None, synthetic_files.build_dsr_record(build_default_scene()) | overrides])
    )
    with pytest.raises(InputError, match=f"test.pkl, at record 1: .*{message}"):
        prepare_store(tmp_path, **flags)


def test_dsr_rejects_a_pickled_class(tmp_path):
    flags = synthetic_files.write_dsr(tmp_path, [build_default_scene()])
    flags["annotations"].write_bytes(pickle.dumps(np.ndarray))
    with pytest.raises(InputError, match="at the top level"):
        prepare_store(tmp_path, **flags)


def test_vrd_rejects_an_id_with_thousands_of_digits(tmp_path):
    flags = synthetic_files.write_vrd(tmp_path, [build_default_scene()])
    edit_json_file(
        flags["annotations"], lambda content: content["1.jpg"][0].update(predicate="9" * 5000)
    )
    with pytest.raises(InputError, match="Unknown predicate"):
        prepare_store(tmp_path, **flags)


def test_synset_count_may_have_any_whitespace(tmp_path):
    flags = synthetic_files.write_visual_genome(tmp_path, [build_default_scene()])
    (tmp_path / "synsets.txt").write_text("horse.n.01:\x1f7\nperson.n.01: 2\n")
    assert prepare_store(tmp_path, **flags)[0].vocabulary.objects == ("horse.n.01",)


def test_vg_sgg_rescales_boxes_and_skips_corrupt_images(tmp_path):
    scenes = [
        build_default_scene("wide.jpg")._replace(size=(512, 100)),
        build_default_scene("tall.jpg")._replace(size=(200, 2048)),
    ]
    flags = synthetic_files.write_vg_sgg(tmp_path, scenes)
    corrupt_ids = 1592, 1722, 4616, "4617"
    records = [{"image_id": image_id, "width": 9, "height": 9} for image_id in corrupt_ids]
    edit_json_file(
        tmp_path / "image_data.json", lambda images: images.__setitem__(slice(1, 1), records)
    )
    wide_scene, tall_scene = prepare_store(tmp_path, **flags)[0]
    assert (wide_scene.name, wide_scene.boxes[0].tolist()) == ("wide.jpg", [1, 2, 10, 15])
    assert (tall_scene.name, tall_scene.boxes[0].tolist()) == ("tall.jpg", [4, 8, 40, 60])
    edit_json_file(tmp_path / "image_data.json", list.pop)
    with pytest.raises(InputError, match="cannot be aligned"):
        prepare_store(tmp_path, **flags)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("relationships", [[0, 3], [3, 4]], "image 0: .* a box of another image"),
        ("img_to_last_box", [2, 6], "image 1: labels does not have the rows 3 to 6"),
        ("img_to_first_rel", [0, np.nan], "cannot be read as VG-SGG.h5"),
        ("labels", [0] * 6, "No class has the id 0"),
        ("boxes_1024", [[1, 1, 1]] * 6, "cannot be read as VG-SGG.h5"),
    ],
)
def test_vg_sgg_rejects_inconsistent_hdf5_datasets(key, value, message, tmp_path):
    flags = synthetic_files.write_vg_sgg(
        tmp_path, [build_default_scene(), build_default_scene("2.jpg")]
    )
    with h5py.File(flags["annotations"], "r+") as file:
        del file[key]
        file[key] = value
    with pytest.raises(InputError, match=message):
        prepare_store(tmp_path, **flags)


def test_vg_sgg_of_other_data_keeps_the_ids_of_corrupt_visual_genome_images(tmp_path):
    scenes = [build_default_scene(f"{index}.jpg") for index in range(3)]
    flags = synthetic_files.write_vg_sgg(tmp_path, scenes) | {"val_size": None}
    edit_json_file(tmp_path / "image_data.json", lambda images: images[1].update(image_id=1722))
    assert [scene.name for scene in prepare_store(tmp_path, **flags)[0]] == [
        "0.jpg",
        "1.jpg",
        "2.jpg",
    ]
    with pytest.raises(InputError, match="Set --val-size"):
        prepare_store(tmp_path, "val", **flags)


@pytest.mark.parametrize(
    ("split_codes", "expected_train", "expected_val"),
    [([0, 0, 0, 0], "23", "01"), ([0, 0, 1, 0], "013", "2")],
)
def test_vg_sgg_holds_out_val_unless_the_file_defines_it(
    split_codes, expected_train, expected_val, tmp_path, monkeypatch
):
    monkeypatch.setattr(vg_sgg, "VAL_SIZE", 2)
    scenes = [build_default_scene(f"{index}.jpg") for index in range(4)]
    flags = synthetic_files.write_vg_sgg(tmp_path, scenes) | {"val_size": None}
    with h5py.File(flags["annotations"], "r+") as file:
        file["split"][:] = split_codes
    for split, expected in (("train", expected_train), ("val", expected_val)):
        store, _ = prepare_store(tmp_path, split, **flags)
        assert "".join(scene.name[0] for scene in store) == expected


@pytest.mark.parametrize("listed_size", [(1024, 48), (90, 300), (96, 2048)])
def test_vg_sgg_scales_boxes_by_the_size_of_the_image_file(listed_size, tmp_path):
    scene = build_default_scene()
    flags = synthetic_files.write_vg_sgg(tmp_path, [scene._replace(size=listed_size)])
    synthetic_files.write_image(tmp_path / "in/1.jpg", (2048, 96))
    store, _ = prepare_store(tmp_path, **flags, img_dir=tmp_path / "in")
    assert store[0].size == (2048, 96)
    np.testing.assert_allclose(store[0].boxes, np.multiply(scene.boxes, 2), rtol=1e-6)


def test_vg_sgg_does_not_truncate_float_boxes(tmp_path):
    flags = synthetic_files.write_vg_sgg(tmp_path, [build_default_scene()])
    with h5py.File(flags["annotations"], "r+") as file:
        del file["boxes_1024"]
        file["boxes_1024"] = [[10.5, 20, 4, 5]] * 3
    assert prepare_store(tmp_path, **flags)[0][0].boxes[0].tolist() == [8.5, 17.5, 12.5, 22.5]


def test_visual_genome_version_1_0_ids_are_read(tmp_path):
    flags = synthetic_files.write_visual_genome(tmp_path, [build_default_scene()])
    for path in tmp_path.glob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"image_id", b"id").replace(b"object_id", b"id"))
    store, _ = prepare_store(tmp_path, **flags)
    assert get_stored_triplets(store, 0) == build_default_scene().get_expected_triplets()


def test_official_vg_sgg_dicts_define_the_vocabulary(datasets, tmp_path):
    flags = synthetic_files.write_vg_sgg(tmp_path, [build_default_scene()])
    store, _ = prepare_store(tmp_path, **flags, dicts=datasets / "vg-sgg/VG-SGG-dicts.json")
    assert tuple(map(len, store.vocabulary)) == (150, 50)
    assert [entity[0] for entity in get_stored_triplets(store, 0)[0][::2]] == ["airplane", "animal"]


@pytest.mark.parametrize(
    "writer", [synthetic_files.write_visual_genome, synthetic_files.write_ade20k]
)
def test_val_split_reuses_the_vocabulary_selected_for_train(writer, tmp_path):
    boxes = [[0, 0, 2 * half_width, 8] for half_width in range(1, 6)]
    scene = synthetic_files.SyntheticScene("1.jpg", boxes, [0, 1, 1, 2, 2], [(0, 1), (2, 3)])
    flags = writer(tmp_path, [scene])
    assert prepare_store(tmp_path, **flags, min_count=2)[0].vocabulary.objects == (
        "horse",
        "person",
    )
    names_path = write_json_file(tmp_path / "names.json", ["Café"])
    assert prepare_store(tmp_path, **flags, objects=names_path)[0][0].labels.tolist() == [0]
    train_store, counts = prepare_store(tmp_path, **flags, num_objects=2)
    assert train_store[0].relations.tolist() == [[1, 0, 2]]
    assert counts["boxes dropped as of no kept class"] == 1

    flags = writer(tmp_path, [scene._replace(name="2.jpg", labels=[0, 0, 0, 0, 2])])
    val_store, _ = prepare_store(tmp_path, "val", **flags, num_objects=2)
    assert (val_store.vocabulary, val_store[0].labels.tolist()) == (train_store.vocabulary, [1])


def test_visual_genome_labels_by_synset(tmp_path):
    store, _ = prepare_store(
        tmp_path,
        **synthetic_files.write_visual_genome(tmp_path, [build_default_scene()]),
        label_by="synset",
    )
    assert get_stored_triplets(store, 0) == [
        (("café.n.01", 2, 4, 20, 30), "be.v.01", ("horse.n.01", 10, 6, 40, 44))
    ]


def test_visual_genome_resolves_merged_and_inline_objects(tmp_path):
    def build_object(object_id, name, **extra_fields):
        box = {"x": object_id, "y": 0, "w": 9, "h": 9}
        return {"object_id": object_id, **box, "name": name, **extra_fields}

    record = {
        "image_id": "5000",
        "objects": [build_object(1, "Man ", merged_object_ids=[7]), build_object(2, "man")],
        "relationships": [
            {"predicate": "ON", "subject_id": 7, "object_id": "2"},
            {
                "predicate": "on",
                "subject": build_object(7, "guy"),
                "object": build_object(3, "horse"),
            },
            {"predicate": "near", "subject_id": 1, "object_id": 2},
            {"predicate": "on", "subject_id": 1, "object_id": 99},
        ],
    }
    synthetic_files.write_image_data(tmp_path, [build_default_scene()])
    path = write_json_file(tmp_path / "scene_graphs.json", [record])
    store, counts = prepare_store(
        tmp_path, format="visual-genome", annotations=path, num_predicates=1
    )
    assert store.vocabulary == (("horse", "man"), ("on",))
    assert store[0].relations.tolist() == [[0, 0, 1], [0, 0, 2]]
    assert counts["relationships dropped as of no kept predicate or box"] == 2


def test_ade20k_hypernym_pairs_are_restricted_to_the_vocabulary(tmp_path):
    def add_hypernyms(content):
        instance = content["annotation"]["object"][0]
        instance["hypernym"] = ["café, coffee shop", "horse, Equus", "entity"]
        instance["parts"]["ispartof"] = 2

    flags = synthetic_files.write_ade20k(tmp_path, [build_default_scene()])
    path = tmp_path / "ade/0000.json"
    edit_json_file(path, add_hypernyms)
    path.write_bytes(path.read_bytes().replace(b'"filename"', b'"note": "\xe7a", "filename"'))
    store, _ = prepare_store(tmp_path, **flags)
    assert (store.kinds, get_stored_triplets(store, 0)) == (
        [("café", "horse")],
        build_default_scene().get_expected_triplets(),
    )
    assert (
        prepare_store(tmp_path, **synthetic_files.write_coco(tmp_path, [build_default_scene()]))[
            0
        ].kinds
        == []
    )


def test_ade20k_masks_assign_parent_by_largest_overlap(tmp_path):
    masks = {"seg": [10, 10, 10, 90, 90, 90, 0], "parts_1": [0, 30, 70, 70, 70, 0, 80]}
    for suffix, mask_values in masks.items():
        pixels = np.zeros((2, 7, 3), np.uint8)
        pixels[..., 2] = mask_values
        Image.fromarray(pixels).save(tmp_path / f"a_{suffix}.png")
    instances = [(1, 0, "car"), (2, 0, "house"), (1, 1, "wheel"), (2, 1, "door"), (3, 1, "leaf")]
    text = "".join(
        f'{number:03} # {level} # 0 # x, y # {name} # ""\n' for number, level, name in instances
    )
    (tmp_path / "a_atr.txt").write_text(text)
    (tmp_path / "train.txt").write_text("a.jpg\n")
    store, _ = prepare_store(tmp_path, format="ade20k", annotations=tmp_path / "train.txt")
    assert get_stored_triplets(store, 0) == [
        (("door", 2, 0, 5, 2), PART_OF, ("house", 3, 0, 6, 2)),
        (("wheel", 1, 0, 2, 2), PART_OF, ("car", 0, 0, 3, 2)),
    ]
    (tmp_path / "a_atr.txt").write_text(text + "4 # one # 0")
    with pytest.raises(InputError, match=r"a_atr\.txt, at line 6"):
        prepare_store(tmp_path, format="ade20k", annotations=tmp_path / "train.txt")


@pytest.mark.parametrize("file_name", ["objectnames.txt", "objectcounts.txt"])
def test_ade20k_masks_are_read_with_only_one_of_the_count_files(file_name, tmp_path):
    flags = {"format": "ade20k", "annotations": tmp_path / "train.txt"}
    (tmp_path / "train.txt").write_text("a.jpg\n")
    (tmp_path / file_name).write_text("7\n")
    (tmp_path / "a_atr.txt").write_text("001 # 0 # 0 # car # car\n")
    with pytest.raises(InputError, match=r"a_seg\.png is missing"):
        prepare_store(tmp_path, **flags)
    Image.new("RGB", (6, 4), (0, 0, 9)).save(tmp_path / "a_seg.png")
    assert prepare_store(tmp_path, **flags)[0].vocabulary.objects == ("car",)


def test_official_ade20k_files_yield_relations_and_hypernyms(datasets, tmp_path):
    store, _ = prepare_store(tmp_path, format="ade20k", annotations=datasets / "ade20k")
    pairs = [(child[0], parent[0]) for child, _, parent in get_stored_triplets(store, 0)]
    assert pairs == [("headlight", "car"), ("license plate", "car"), ("windshield", "car")]
    assert ("van", "truck") in store.kinds


def test_clevr_projects_sphere_and_preserves_relation_direction(tmp_path):
    store, _ = prepare_store(tmp_path, **synthetic_files.write_clevr(tmp_path))
    assert tuple(map(len, store.vocabulary)) == (48, 4)
    # With a focal length of 525 pixels, a radius of 0.7 at a depth of 10.5 projects to 35 pixels.
    assert store[0].boxes[0] == pytest.approx([205, 125, 275, 195], abs=0.5)
    triplets = [
        (source[0], name, target[0]) for source, name, target in get_stored_triplets(store, 0)
    ]
    assert triplets == [
        ("red metal cube", "left", "red metal sphere"),
        ("red metal sphere", "right", "red metal cube"),
    ]


def test_clevr_boxes_match_official_images(datasets, tmp_path):
    """Near the box of an isolated rubber object, only that object has high-saturation pixels."""
    scenes_path = next(Path(datasets / "clevr/scenes").glob("*.json"))
    flags = {"img_dir": datasets / "clevr/images", "skip_missing": True, "num_images": 300}
    store, _ = prepare_store(tmp_path, format="clevr", annotations=scenes_path, **flags)
    pixel_errors = []
    for index, scene in enumerate(store):
        saturation_mask = np.asarray(store.read_image(index).convert("HSV"))[..., 1] > 100
        for label, box in zip(scene.labels, scene.boxes, strict=True):
            color, material, _ = store.vocabulary.objects[label].split()
            x1, y1, x2, y2 = crop = np.maximum(box + np.array([-8, -8, 8, 8]), 0).astype(int)
            overlaps = (scene.boxes[:, :2] < crop[2:]) & (scene.boxes[:, 2:] > crop[:2])
            if color != "gray" and material == "rubber" and overlaps.all(axis=1).sum() == 1:
                rows, columns = np.nonzero(saturation_mask[y1:y2, x1:x2])
                mask_box = [
                    x1 + columns.min(),
                    y1 + rows.min(),
                    x1 + columns.max() + 1,
                    y1 + rows.max() + 1,
                ]
                pixel_errors.append(np.abs(box - mask_box).max())
    assert len(pixel_errors) >= 10
    assert np.median(pixel_errors) < 2.5
    assert max(pixel_errors) < 6
