"""Property tests: scenes that are written in any format are read back unchanged."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data.formats import coco, label_studio_tasks
from data.formats.detection_files import read_detections
from data.formats.label_studio_urls import build_local_file_url
from tests.data import synthetic_files
from tests.data.synthetic_files import (
    CLASSES,
    PART_OF,
    SyntheticScene,
    get_stored_triplets,
    prepare_store,
    write_json_file,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=20)


@st.composite
def draw_scene(draw, name):
    """Coordinates are even and the longer side is 1024, which every format represents exactly."""
    size = draw(st.permutations([1024, 2 * draw(st.integers(4, 512))]))

    def draw_interval(length):
        ends = draw(st.sets(st.integers(0, length // 2), min_size=2, max_size=2))
        return sorted(2 * end for end in ends)

    box_count = draw(st.integers(1, 5))
    intervals = [tuple(map(draw_interval, size)) for _ in range(box_count)]
    boxes = [[x1, y1, x2, y2] for (x1, x2), (y1, y2) in intervals]
    labels = [draw(st.integers(0, len(CLASSES) - 1)) for _ in boxes]
    box_index = st.integers(0, box_count - 1)
    pairs = draw(st.lists(st.tuples(box_index, box_index), min_size=1, max_size=6))
    return SyntheticScene(name, boxes, labels, pairs, tuple(size))


@st.composite
def draw_scenes(draw):
    stem = st.text("ab01 -.é猫", min_size=1, max_size=4)
    stems = draw(st.lists(stem, min_size=1, max_size=4, unique=True))
    return [draw(draw_scene(f"{stem}_.jpg")) for stem in sorted(stems, key=lambda s: f"{s}_")]


def list_named_boxes(scene):
    return [(CLASSES[label], box) for label, box in zip(scene.labels, scene.boxes, strict=True)]


def assert_store_equals(store, scenes):
    assert [(scene.name, scene.size) for scene in store] == [(s.name, s.size) for s in scenes]
    for index, scene in enumerate(scenes):
        assert get_stored_triplets(store, index) == scene.get_expected_triplets()


@pytest.mark.parametrize("writer", synthetic_files.WRITERS)
@seeded
@given(scenes=draw_scenes())
def test_annotations_round_trip(writer, scenes):
    with tempfile.TemporaryDirectory() as directory:
        store, _ = prepare_store(Path(directory), **writer(Path(directory), scenes))
    assert_store_equals(store, scenes)
    # VRD's format has no boxes outside of relationships.
    if writer is not synthetic_files.write_vrd:
        for actual, expected in zip(store, scenes, strict=True):
            names = [store.vocabulary.objects[label] for label in actual.labels]
            assert list(zip(names, actual.boxes.tolist(), strict=True)) == list_named_boxes(
                expected
            )


def build_records(scenes):
    return [
        {
            "image": scene.name,
            "width": scene.size[0],
            "height": scene.size[1],
            "objects": [
                {"name": name, "box": box, "score": 1} for name, box in list_named_boxes(scene)
            ],
            "relationships": [
                {"subject": subject_index, "predicate": PART_OF, "object": object_index, "score": 1}
                for subject_index, object_index in scene.pairs
            ],
        }
        for scene in scenes
    ]


@seeded
@given(scenes=draw_scenes())
def test_label_studio_tasks_round_trip(scenes):
    vocabulary = label_studio_tasks.build_vocabulary(CLASSES, [PART_OF])
    tasks = [
        label_studio_tasks.build_task(
            record, build_local_file_url(Path(record["image"])), vocabulary
        )
        for record in build_records(scenes)
    ]
    submitted = [{"data": task["data"], "annotations": task["predictions"]} for task in tasks]
    with tempfile.TemporaryDirectory() as directory:
        path = write_json_file(Path(directory, "export.json"), submitted)
        store, _ = prepare_store(path.parent, format="label-studio", annotations=path)
    # A pair has one relation, whose labels are distinct.
    assert_store_equals(store, [scene._replace(pairs=set(scene.pairs)) for scene in scenes])


@seeded
@given(scenes=draw_scenes())
def test_coco_predictions_round_trip(scenes):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "predictions.json")
        coco.write_predictions(path, build_records(scenes), [], [])
        assert_store_equals(prepare_store(path.parent, format="coco", annotations=path)[0], scenes)


@seeded
@given(scenes=draw_scenes(), data=st.data())
def test_coco_results_round_trip_in_any_category_order(scenes, data):
    results = []

    def shuffle_categories(content):
        content["categories"] = data.draw(st.permutations(content["categories"]))
        results.extend(content["annotations"])

    with tempfile.TemporaryDirectory() as directory:
        flags = synthetic_files.write_coco(Path(directory), scenes)
        synthetic_files.edit_json_file(flags["annotations"], shuffle_categories)
        store, _ = prepare_store(Path(directory), **flags)
        detections = read_detections(
            write_json_file(Path(directory, "results.json"), results),
            [scene.name for scene in store],
            store.vocabulary.objects,
            source_ids=store.read_source_ids(),
        )
    for scene in scenes:
        boxes, names, _ = detections[scene.name]
        assert list(zip(names, boxes.tolist(), strict=True)) == list_named_boxes(scene)
