"""`visrel.recall`: invalid predictions, incomplete predictions, and independence of order."""

import json

import numpy as np
import pytest
import scipy.io
from hypothesis import given, settings
from hypothesis import strategies as st

from data.errors import InputError
from data.store import Store
from tests.test_released_formats import VERSION_1
from visrel.recall.command import score_file
from visrel.recall.matching import Protocol, Recall
from visrel.recall.triplets import Triplets

STORE = Store(VERSION_1 / "split")
PROPERTY_SETTINGS = settings(derandomize=True, database=None, deadline=None, max_examples=40)


def create_record(scene, scale=1.0):
    """Returns the ground truth of `scene` as a prediction."""
    return {
        "image": f"images/{scene.name}",
        "objects": [
            {"name": label, "box": box}
            for label, box in zip(
                scene.labels.tolist(), (scene.boxes * scale).tolist(), strict=True
            )
        ],
        "relationships": [
            {"subject": subject, "predicate": predicate, "object": object_, "score": -index}
            for index, (subject, predicate, object_) in enumerate(scene.relations.tolist())
        ],
    }


def score_records(directory, records, **flags):
    path = directory / "graphs.jsonl"
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return score_file(truth=STORE.directory, predictions=path, **flags)


RECORD = create_record(STORE[0])
HUGE_INDEX = {"subject": 10**30, "predicate": 0, "object": 0, "score": 1}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (create_record(STORE[0], 1 / STORE[0].width), "look like fractions"),
        (create_record(STORE[0], 4), "far beyond"),
        (create_record(STORE[0], 0.5) | {"width": 112, "height": 112}, "is for a 112x112 image"),
        (RECORD | {"objects": [{"name": 0, "box": [50, 50, 20, 20]}]}, "is inverted"),
        (RECORD | {"relationships": [HUGE_INDEX]}, "out of range"),
        (json.loads("[" * 200 + "]" * 200), "more than 100 levels"),
    ],
)
def test_invalid_record_is_rejected_with_its_line(record, message, tmp_path):
    with pytest.raises(InputError, match=f"line 2.*{message}"):
        score_records(tmp_path, [create_record(STORE[1]), record])


def test_missing_predictions_file_raises_input_error(tmp_path):
    with pytest.raises(InputError, match=r"absent\.jsonl: No such file"):
        score_file(truth=STORE.directory, predictions=tmp_path / "absent.jsonl")


def test_output_replaces_only_a_report(tmp_path):
    for _ in range(2):
        score_records(tmp_path, [RECORD], output=tmp_path / "report.json")
    with pytest.raises(InputError, match="is an input"):
        score_records(tmp_path, [RECORD], output=tmp_path / "graphs.jsonl")
    (tmp_path / "report.json").write_text('{"images": []}')
    with pytest.raises(InputError, match="not an earlier output"):
        score_records(tmp_path, [RECORD], output=tmp_path / "report.json")


def test_report_counts_images_with_no_or_truncated_predictions(tmp_path):
    records = [create_record(scene) for scene in STORE]
    assert "image(s)" not in score_records(tmp_path, records, at=(1,)).protocol
    assert "1 image(s) with ground truth have no" in score_records(tmp_path, records[1:]).protocol
    records[0]["relationships"].clear()
    del records[1]["relationships"][1:]
    assert score_records(tmp_path, records, at=(2,)).protocol.endswith(
        "1 image(s) with ground truth have no predictions. 1 image(s) have truncated predictions: "
        "fewer than 2, and fewer than their boxes allow."
    )


def write_cells(path, **arrays):
    cells = {key: np.empty(1, object) for key in arrays}
    for key, array in arrays.items():
        cells[key][0] = array
    scipy.io.savemat(path, cells)
    return path


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rlp_confs_ours": np.array([np.nan])}, "NaN"),
        ({"rlp_confs_ours": "high"}, "not an array of numbers"),
        ({"rlp_labels_ours": np.array([1, np.inf, 1])}, "above"),
        (
            dict.fromkeys(["sub_bboxes_ours", "obj_bboxes_ours"], np.linspace(0.1, 1, 4)),
            "fractions",
        ),
    ],
)
def test_invalid_matlab_predictions_are_rejected(changes, message, tmp_path):
    labels, box = np.array([1, 2, 1]), np.array([5, 5, 50, 40])
    truth = write_cells(
        tmp_path / "gt.mat", gt_tuple_label=labels, gt_sub_bboxes=box, gt_obj_bboxes=box
    )
    arrays = {"rlp_confs_ours": np.ones(1), "rlp_labels_ours": labels}
    arrays |= {"sub_bboxes_ours": box, "obj_bboxes_ours": box}
    report = score_file(truth=truth, predictions=write_cells(tmp_path / "a.mat", **arrays))
    assert report.metrics["relationship/R@50"] == 1
    with pytest.raises(InputError, match=message):
        score_file(truth=truth, predictions=write_cells(tmp_path / "a.mat", **arrays | changes))


@PROPERTY_SETTINGS
@given(st.randoms(use_true_random=True), st.sampled_from(["relationship", "phrase", "sgdet"]))
def test_report_is_independent_of_the_order_of_records_and_objects(tmp_path_factory, rng, task):
    directory = tmp_path_factory.mktemp("recall")
    records = [create_record(scene, rng.uniform(0.9, 1.1)) for scene in STORE]
    expected = score_records(directory, records, task=task, at=(2, 50))
    rng.shuffle(records)
    for record in records:
        order = rng.sample(range(len(record["objects"])), len(record["objects"]))
        record["objects"] = [record["objects"][index] for index in order]
        rng.shuffle(record["relationships"])
        for relationship in record["relationships"]:
            relationship |= {
                role: order.index(relationship[role]) for role in ("subject", "object")
            }
    actual = score_records(directory, records, task=task, at=(2, 50))
    assert actual.metrics == pytest.approx(expected.metrics)
    assert actual.protocol == expected.protocol


@st.composite
def generate_triplets(draw):
    """Uses few labels and coordinates, so that matches and ties in IoU are frequent."""
    corner, label = st.integers(0, 2), st.integers(0, 1)
    box = st.tuples(corner, corner, st.integers(6, 8), st.just(6))
    rows = draw(st.lists(st.tuples(label, box, box), min_size=1, max_size=5))
    labels = np.array([(0, predicate, 0) for predicate, *_ in rows])
    return Triplets(labels, np.array([boxes for _, *boxes in rows], np.float32))


@PROPERTY_SETTINGS
@given(
    st.lists(st.tuples(generate_triplets(), generate_triplets()), min_size=1, max_size=3),
    st.builds(Protocol, phrase=st.booleans()),
    st.data(),
)
def test_recall_is_independent_of_the_order_of_images_and_ground_truth(images, protocol, data):
    expected, actual = Recall(protocol, (1, 2, 5)), Recall(protocol, (1, 2, 5))
    for ground_truth, predictions in images:
        expected.update_state(ground_truth, predictions)
    for ground_truth, predictions in data.draw(st.permutations(images)):
        order = range(len(ground_truth.labels))
        # Exclusive matching breaks a tie in IoU by the triplet's index, as VRD's evaluator does.
        if protocol.matching == "shared":
            order = data.draw(st.permutations(order))
        actual.update_state(ground_truth.take(np.array(order)), predictions)
    assert actual.compute_metrics() == pytest.approx(expected.compute_metrics())
