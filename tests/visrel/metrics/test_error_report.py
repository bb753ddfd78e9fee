"""The per-label metrics and the error report of every model, in headless Chromium."""

import dataclasses
import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from data.errors import InputError
from data.store import Store, write_store
from data.vocabulary import Vocabulary
from tests.models import get_command

RELEASED = Path(__file__).parents[2] / "released/1"
MARKUP = "</script></style>\"'><marquee>&amp; {马}"
# For each package, a per-class metric, and the overall metric that its weighted mean equals.
CLASS_METRICS = {
    "reasoning": ("class_ac", ["instance_ac"]),
    "referring_relationships": ("iou_0.5", ["subject_iou_0.5", "object_iou_0.5"]),
    "visrel.detector": ("recall@0.5", ["recall@0.5"]),
}
TASKS = {
    "dsr": ["predcls", "predicate"],
    "kern": ["sgcls", "predcls"],
    "reasoning": ["classification"],
    "referring_relationships": ["localization"],
    "visrel.detector": ["detection"],
}


def rename_labels(vocabulary):
    return Vocabulary.from_names(*([MARKUP, *names[1:]] for names in vocabulary))


def copy_run_with_markup(run_name, directory):
    """Copies a released run, and gives its first class and predicate the name `MARKUP`."""
    path = shutil.copytree(RELEASED / run_name, directory / "<marquee>") / "run.json"
    manifest = json.loads(path.read_text())
    vocabulary = rename_labels((manifest["objects"], manifest["predicates"]))
    path.write_text(json.dumps(manifest | vocabulary._asdict()))
    return path.parent


def write_split_with_markup(directory, has_images=True):
    store = Store(RELEASED / "split")
    entries = (
        (
            dataclasses.replace(scene, name=f"{MARKUP}{index}"),
            store.read_encoded_image(index) if has_images else b"",
        )
        for index, scene in enumerate(store)
    )
    write_store(directory / "split", rename_labels(store.vocabulary), entries)
    return directory / "split"


@pytest.fixture(scope="module", params=TASKS)
def evaluation(request, tmp_path_factory):
    """The package, its `scores.json` and the path of its error report."""
    package, directory = request.param, tmp_path_factory.mktemp("report")
    get_command(package, "evaluate")(
        model_checkpoint=copy_run_with_markup(package.removeprefix("visrel."), directory),
        data_dir=write_split_with_markup(directory),
        output=directory / "scores.json",
        report=directory / "report.html",
    )
    scores = json.loads((directory / "scores.json").read_text(encoding="utf-8"))
    return package, scores, directory / "report.html"


def inspect_page(path):
    """Returns the observations of `inspect_page.js`."""
    chromium = shutil.which("chromium")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    script = Path(__file__).with_name("inspect_page.js").read_text()
    page_path = path.with_name("inspected.html")
    page_path.write_bytes(path.read_bytes() + f"<script>{script}</script>".encode())
    command = [
        chromium,
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        f"--user-data-dir={path.with_name('profile')}",
        *("--window-size=1200,900", "--dump-dom", page_path.as_uri()),
    ]
    output = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    return json.loads(html.unescape(re.search("<body>(.*)</body>", output, re.S)[1]))


def test_label_metrics_average_to_overall_metrics(evaluation):
    package, scores, _ = evaluation
    for system in filter(scores.get, ("metrics", "baseline")):
        if package in CLASS_METRICS:
            name, overall_names = CLASS_METRICS[package]
            entries = scores["per_class"].values()
            weights = [entry["count"] for entry in entries]
        else:
            name, overall_names = "predcls/R@50", ["predcls/mR@50"]
            entries, weights = scores["per_predicate"].values(), None
            relation_count = sum(len(scene.relations) for scene in Store(RELEASED / "split"))
            assert sum(entry["count"] for entry in entries) == relation_count
        actual = np.average([entry[system][name] for entry in entries], weights=weights)
        assert actual == pytest.approx(np.mean([scores[system][key] for key in overall_names]))


def test_page_sorts_filters_and_keeps_names_as_text(evaluation):
    package, scores, path = evaluation
    assert not re.search(r"(src|href)=\"(?!data:|#)|url\((?!data:)", path.read_text("utf-8"))
    page = inspect_page(path)
    assert page["injectedElementCount"] == 0
    assert not page["hasHorizontalOverflow"]
    assert sorted(page["classNames"]) == sorted(scores["per_class"])
    assert page["filteredClassNames"] == [MARKUP]
    assert page["imageName"].startswith(MARKUP)
    assert page["ascendingScores"] == sorted(page["descendingScores"])
    assert page["descendingScores"] == page["ascendingScores"][::-1]
    expected = [entry["metrics"][page["selectedMetric"]] for entry in scores["per_class"].values()]
    assert page["selectedScores"] == pytest.approx(sorted(expected, reverse=True), abs=1e-3)

    assert list(page["tasks"]) == TASKS[package]
    for task in page["tasks"].values():
        assert sum(task["causeCounts"]) == task["listedMissCount"]
    left, right = page["panels"]
    assert left["hasImage"] and right["hasImage"] and left["height"] > 100
    assert left["top"] == right["top"] and left["right"] <= right["left"]
    assert page["hoveredLayers"] == [1, 1]


def test_miss_count_agrees_with_pooled_metric(evaluation):
    package, scores, path = evaluation
    counts = re.search(r"(\d+) of (\d+) \w+ missed", path.read_text("utf-8")).groups()
    hit_rate = 1 - int(counts[0]) / int(counts[1])
    name = {"dsr": "predcls/R@50", "reasoning": "instance_ac", "visrel.detector": "recall@0.5"}
    if package in name:
        assert hit_rate == pytest.approx(scores["metrics"][name[package]])
    elif package == "referring_relationships":
        accuracies = [scores["metrics"][f"{role}_iou_acc_0.5"] for role in ("subject", "object")]
        assert sum(accuracies) - 1 - 1e-9 <= hit_rate <= min(accuracies) + 1e-9
    else:
        assert int(counts[1]) == sum(entry["count"] for entry in scores["per_predicate"].values())


def test_split_without_pixels_has_boxes_and_no_images(tmp_path):
    path = tmp_path / "report.html"
    path.write_text("<!doctype html>\n<!-- Created by visrel -->")
    get_command("dsr", "evaluate")(
        model_checkpoint=copy_run_with_markup("interrupted", tmp_path),
        data_dir=write_split_with_markup(tmp_path, has_images=False),
        report=path,
    )
    assert 'class="box role-0"' in path.read_text("utf-8")
    for panel in inspect_page(path)["panels"]:
        assert panel["height"] > 100 and not panel["hasImage"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("notes.html", "not an earlier output"), (".", "is a directory"), ("out", "and --output")],
)
def test_report_path_is_validated_before_evaluation(tmp_path, name, message):
    (tmp_path / "notes.html").write_text("notes")
    with pytest.raises(InputError, match=message):
        get_command("dsr", "evaluate")(
            data_dir=tmp_path / "absent", report=tmp_path / name, output=tmp_path / "out"
        )
    assert (tmp_path / "notes.html").read_text() == "notes"
