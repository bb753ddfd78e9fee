"""Invariants that apply to every annotation reader."""

import codecs
import json
import random
import re
from typing import get_args

import numpy as np
import pytest
from PIL import Image

from data.errors import InputError
from data.preparation.options import Format
from data.scene import MAX_BOXES
from data.summary import summary
from tests.data import synthetic_files
from tests.data.synthetic_files import (
    SyntheticScene,
    build_default_scene,
    get_stored_triplets,
    prepare_store,
    write_image,
)

# The boxes of VG-SGG are relative to the size of the image file.
PIXEL_WRITERS = [
    writer for writer in synthetic_files.WRITERS if writer is not synthetic_files.write_vg_sgg
]
parametrize_writers = pytest.mark.parametrize("writer", synthetic_files.WRITERS)
parametrize_writers_with_clevr = pytest.mark.parametrize(
    "writer", [*synthetic_files.WRITERS, synthetic_files.write_clevr]
)


def write_sample(writer, directory):
    if writer is synthetic_files.write_clevr:
        return writer(directory)
    return writer(directory, [build_default_scene()])


@parametrize_writers
@pytest.mark.parametrize("seed", range(2))
def test_invalid_boxes_are_clipped_or_dropped_and_relations_reindexed(writer, seed, tmp_path):
    rng = np.random.default_rng(seed)
    scenes, expected, dropped_count = [], [], 0
    for index in range(3):
        top_left = 2 * rng.integers([-20, -5], [520, 26], (20, 2))
        boxes = np.c_[top_left, top_left + 2 * rng.integers(-3, 30, (20, 2))]
        pairs = rng.integers(20, size=(30, 2)).tolist()
        scene = SyntheticScene(
            f"{index}.jpg", boxes.tolist(), rng.integers(3, size=20).tolist(), pairs
        )
        if writer in (
            synthetic_files.write_coco,
            synthetic_files.write_label_studio,
            synthetic_files.write_visual_genome,
        ):
            # These formats have a width and a height, which are negative for a reversed drag.
            boxes = np.sort(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
        clipped_boxes = boxes.clip(0, scene.size * 2)
        valid_mask = (clipped_boxes[:, 2:] > clipped_boxes[:, :2]).all(axis=1)
        valid_pairs = [pair for pair in pairs if valid_mask[pair].all()]
        scenes.append(scene)
        expected.append(
            scene._replace(boxes=clipped_boxes.tolist(), pairs=valid_pairs).get_expected_triplets()
        )
        dropped_count += len(pairs) - len(valid_pairs)
    store, counts = prepare_store(tmp_path, **writer(tmp_path, scenes))
    assert [get_stored_triplets(store, index) for index in range(3)] == expected
    assert counts["relationships dropped with their boxes"] == dropped_count > 0


@pytest.mark.parametrize("writer", PIXEL_WRITERS)
def test_missing_corrupt_and_resized_images_are_reported_or_skipped(writer, tmp_path):
    scenes = [build_default_scene(f"{index}.jpg") for index in range(4)]
    flags = writer(tmp_path, scenes) | {"img_dir": tmp_path / "in"}
    write_image(tmp_path / "in/second half/0.JPG")
    write_image(tmp_path / "in/1.jpg", (512, 24))
    (tmp_path / "in/2.jpg").write_bytes((tmp_path / "in/second half/0.JPG").read_bytes()[:-20])
    with pytest.raises(InputError, match=r"1 of 4 images are not in .*: 3\.jpg"):
        prepare_store(tmp_path, **flags)
    with pytest.raises(InputError, match=r"1\.jpg is 512x24, but its boxes are for 1024x48"):
        prepare_store(tmp_path, **flags, skip_missing=True)
    store, counts = prepare_store(tmp_path, **flags, skip_missing=True, skip_bad_images=True)
    assert [scene.name for scene in store] == ["0.jpg"]
    assert counts["images skipped as undecodable or of another size"] == 2
    assert store.read_encoded_image(0) == (tmp_path / "in/second half/0.JPG").read_bytes()


@parametrize_writers
def test_boxes_use_stored_pixel_coordinates_despite_exif_rotation(writer, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 8
    (tmp_path / "in").mkdir()
    Image.new("RGB", synthetic_files.IMAGE_SIZE).save(tmp_path / "in/1.jpg", exif=exif)
    store, _ = prepare_store(
        tmp_path, **writer(tmp_path, [build_default_scene()]), img_dir=tmp_path / "in"
    )
    assert store.read_image(0).size == synthetic_files.IMAGE_SIZE
    assert get_stored_triplets(store, 0) == build_default_scene().get_expected_triplets()


@pytest.mark.parametrize("writer", PIXEL_WRITERS)
@pytest.mark.parametrize(
    ("factor", "message"),
    [(1 / 64, "look like fractions"), (20, "3 of 3 boxes are centered outside")],
)
def test_boxes_in_another_scale_are_rejected(writer, factor, message, tmp_path):
    scene = build_default_scene()._replace(pairs=[(0, 1), (1, 2)])
    flags = writer(tmp_path, [scene._replace(boxes=np.multiply(scene.boxes, factor).tolist())])
    with pytest.raises(InputError, match=message):
        prepare_store(tmp_path, **flags)
    assert not list(tmp_path.rglob("*.h5*"))


# Label Studio's boxes are percentages of the annotated size, so they never indicate another size.
@pytest.mark.parametrize(
    "writer",
    [writer for writer in PIXEL_WRITERS if writer is not synthetic_files.write_label_studio],
)
def test_boxes_that_fit_only_the_upright_image_require_exif_option(writer, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "in").mkdir()
    Image.new("RGB", (90, 40)).save(tmp_path / "in/1.jpg", exif=exif)
    scene = SyntheticScene("1.jpg", [[2, 4, 20, 30], [5, 50, 35, 85]], [0, 1], [(0, 1)], (90, 40))
    flags = writer(tmp_path, [scene]) | {"img_dir": tmp_path / "in"}
    with pytest.raises(InputError, match="Add --exif upright"):
        prepare_store(tmp_path, **flags, skip_bad_images=True)
    store, _ = prepare_store(tmp_path, **flags, exif="upright")
    assert store[0].size == store.read_image(0).size == (40, 90)
    assert get_stored_triplets(store, 0) == scene.get_expected_triplets()


@pytest.mark.parametrize("writer", synthetic_files.WRITERS[1:])
def test_image_that_is_listed_twice_is_rejected(writer, tmp_path):
    """VRD is excluded, because its image names are the keys of a JSON object."""
    scenes = [build_default_scene(name) for name in ("1.jpg", "2.jpg", "1.jpg")]
    with pytest.raises(InputError, match=r"lists the image .*1\.jpg twice"):
        prepare_store(tmp_path, **writer(tmp_path, scenes))


@pytest.mark.parametrize(
    "writer",
    [
        synthetic_files.write_clevr,
        synthetic_files.write_visual_genome,
        synthetic_files.write_coco,
        synthetic_files.write_label_studio,
    ],
)
def test_deeply_nested_json_is_rejected(writer, tmp_path):
    flags = write_sample(writer, tmp_path)
    flags["annotations"].write_text("[" * 2000)
    with pytest.raises(InputError, match="levels deep"):
        prepare_store(tmp_path, **flags)


@parametrize_writers_with_clevr
def test_byte_order_mark_is_ignored(writer, tmp_path):
    flags = write_sample(writer, tmp_path)
    expected_store, _ = prepare_store(tmp_path, **flags)
    for path in [*tmp_path.rglob("*.json"), *tmp_path.glob("*.txt")]:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert prepare_store(tmp_path, **flags)[0].fingerprint == expected_store.fingerprint


@pytest.mark.parametrize(
    ("writer", "file_name", "key", "location"),
    [
        (synthetic_files.write_coco, "coco.json", "bbox", "annotations > 0: There is no bbox"),
        (synthetic_files.write_coco, "coco.json", "subject_id", "rel_annotations > 0 > subject_id"),
        (
            synthetic_files.write_coco,
            "coco.json",
            "rel_annotations",
            "unread keys 'misspelled'",
        ),
        (synthetic_files.write_visual_genome, "objects.json", "w", "record 0, at objects > 0 > w"),
        (
            synthetic_files.write_visual_genome,
            "objects.json",
            "objects",
            "record 0: The keys objects",
        ),
        (
            synthetic_files.write_visual_genome,
            "objects.json",
            "names",
            "record 0: An object has no names",
        ),
        (
            synthetic_files.write_visual_genome,
            "relationships.json",
            "subject",
            "record 0: .* no subject_id",
        ),
        (synthetic_files.write_label_studio, "export.json", "data", "at 0 > data"),
        (synthetic_files.write_label_studio, "export.json", "x", "0: region region0, at x"),
        (synthetic_files.write_label_studio, "export.json", "to_id", "0: A relation has no"),
        (synthetic_files.write_label_studio, "export.json", "original_width", "no original_width"),
        (synthetic_files.write_vg_sgg, "image_data.json", "width", "record 0, at width"),
        (synthetic_files.write_vg_sgg, "VG-SGG-dicts.json", "label_to_idx", "at label_to_idx"),
        (synthetic_files.write_ade20k, "ade/0000.json", "polygon", "object > 0 > polygon"),
        (synthetic_files.write_clevr, "scenes.json", "shape", "record 0, at objects > 0 > shape"),
    ],
)
def test_missing_key_error_names_file_and_record(writer, file_name, key, location, tmp_path):
    flags = write_sample(writer, tmp_path)
    path = tmp_path / file_name
    path.write_bytes(path.read_bytes().replace(f'"{key}"'.encode(), b'"misspelled"'))
    with pytest.raises(InputError, match=f"{re.escape(path.name)}.*{location}"):
        prepare_store(tmp_path, **flags)


@parametrize_writers_with_clevr
def test_format_mismatch_error_names_the_file(writer, tmp_path):
    flags = write_sample(writer, tmp_path)
    path = (
        tmp_path / "ade/0000.json"
        if writer is synthetic_files.write_ade20k
        else flags["annotations"]
    )
    for other_format in set(get_args(Format)) - {"shapes"}:
        if other_format != flags["format"]:
            with pytest.raises(InputError, match=re.escape(path.name)):
                prepare_store(tmp_path, format=other_format, annotations=path)


@pytest.mark.parametrize("path", [".", "absent.json"])
def test_annotations_path_must_be_a_file(path, tmp_path):
    with pytest.raises(InputError, match="is not a file"):
        prepare_store(tmp_path, format="visual-genome", annotations=path)


def mutate_json_value(value, rng):
    """Replaces one randomly selected element of the nested `value` with an edge-case value."""
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutate_json_value(value[key], rng)
        return value
    return rng.choice([None, -1, 0, 2, 0.5, 2**40, 10**30, 1e300, "", "\0", "\ud800", "x", [], {}])


@parametrize_writers_with_clevr
@pytest.mark.filterwarnings("error")
def test_fuzzed_json_yields_valid_store_or_input_error(writer, tmp_path):
    flags, rng = write_sample(writer, tmp_path), random.Random(0)
    json_paths = sorted(tmp_path.rglob("*.json"))
    for _ in range(40):
        path = rng.choice(json_paths)
        original_bytes = path.read_bytes()
        path.write_text(json.dumps(mutate_json_value(json.loads(original_bytes), rng)))
        try:
            store, _ = prepare_store(tmp_path, **flags)
        except InputError as error:
            assert "\n" not in str(error)
        else:
            for scene in store:
                assert np.isfinite(scene.boxes).all()
                assert (scene.triplets >= 0).all()
        path.write_bytes(original_bytes)


@parametrize_writers
def test_scenes_that_exceed_size_limits_are_rejected(writer, tmp_path):
    box_count = MAX_BOXES + 2
    boxes = [[x, 0, x + 2, 2] for x in range(box_count)]
    pairs = np.arange(box_count).reshape(-1, 2).tolist()
    oversized_scene = SyntheticScene("1.jpg", boxes, [0] * box_count, pairs)
    with pytest.raises(InputError, match="The limits are"):
        prepare_store(tmp_path, **writer(tmp_path, [oversized_scene]))
    with pytest.raises(InputError, match="The limit is 80,000,000 pixels"):
        prepare_store(
            tmp_path, **writer(tmp_path, [build_default_scene()._replace(size=(10**6, 10**6))])
        )


@parametrize_writers
def test_image_name_cannot_cause_path_traversal(writer, tmp_path):
    directory = tmp_path / "deep/inside"
    directory.mkdir(parents=True)
    flags = writer(
        directory,
        [build_default_scene("../../up.jpg"), build_default_scene(f"{tmp_path}/absolute.jpg")],
    )
    initial_paths = set(tmp_path.rglob("*"))
    prepare_store(directory, **flags)
    summary(data_dir=directory / "set", output_dir=directory / "set/out")
    written_paths = set(tmp_path.rglob("*")) - initial_paths
    assert sum(path.suffix == ".png" for path in written_paths) == 2
    assert all(path.is_relative_to(directory / "set") for path in written_paths)
