"""`predict --label-studio-output`: the tasks, their configuration, and what they may replace."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image

from data.errors import InputError
from data.formats import label_studio_tasks
from tests.data.synthetic_files import prepare_store, write_json_file
from tests.visrel.inference.test_prediction import IMAGE_NAMES, job, read_files, run

__all__ = ["job", "run"]


def list_offered_names(config, tag):
    return [element.get("value") for element in ElementTree.fromstring(config).iter(tag)]


def read_tasks():
    return json.loads(Path("tasks.json").read_bytes())


def test_submitted_tasks_of_rotated_image_prepare_to_predicted_boxes(job, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (32, 24), (12, 0, 0)).save("left/a +#é.png", exif=exif)
    records = job(label_studio_output="tasks.json")
    submitted = [
        {"data": task["data"], "annotations": task["predictions"]} for task in read_tasks()
    ]
    path = write_json_file(tmp_path / "export.json", submitted)
    store, _ = prepare_store(tmp_path, format="label-studio", annotations=path, img_dir="left")
    assert [scene.boxes.tolist() for scene in store] == [
        [record["objects"][0]["box"]] for record in records
    ]
    assert (store[5].size, store[5].upright) == ((24, 32), True)


def test_urls_are_relative_to_document_root(job):
    job("left/../right/0.png", label_studio_output="tasks.json", label_studio_root=".")
    assert read_tasks()[0]["data"] == {"image": "/data/local-files/?d=right/0.png"}
    with pytest.raises(InputError, match="is not under --label-studio-root"):
        job(label_studio_output="tasks.json", label_studio_root="right")
    with pytest.raises(InputError, match="requires --label-studio-output"):
        job(label_studio_root=".")


def test_config_offers_added_predicted_and_known_names(job, run):
    Path("predicates.txt").write_text("lift\n")
    flags = {"label_studio_output": "tasks.json", "label_studio_predicates": "predicates.txt"}
    job(**flags, label_studio_classes="pallet, crate")
    config = Path("tasks.xml").read_text()
    class_names = list_offered_names(config, "Label")
    assert class_names[:3] == ["pallet", "crate", "red circle"]
    assert sorted(class_names[2:]) == sorted(run.vocabulary.objects)
    assert list_offered_names(config, "Relation") == ["lift", *run.vocabulary.predicates]
    job(**flags, classes="worker,Red Circle")
    assert list_offered_names(Path("tasks.xml").read_text(), "Label") == ["red circle", "worker"]


def test_task_uses_the_spelling_of_the_config_and_one_relation_per_pair():
    names = ['<b>$5 & "co"', "bell\a"]
    record = {
        "width": 10,
        "height": 10,
        "objects": [{"name": name, "box": [0, 0, 5, 5], "score": 1} for name in names],
        "relationships": [{"subject": 1, "predicate": name, "object": 0} for name in ("on", "by")],
    }
    vocabulary = label_studio_tasks.build_vocabulary(names, ["On", "by"])
    config = label_studio_tasks.format_config(vocabulary)
    task = label_studio_tasks.build_task(record, "1.jpg", vocabulary)
    *regions, relation = task["predictions"][0]["result"]
    labels = [region["value"]["rectanglelabels"][0] for region in regions]
    assert labels == list_offered_names(config, "Label") == [names[0], "bell\ufffd"]
    assert relation["labels"] == list_offered_names(config, "Relation") == ["On", "by"]
    label = next(ElementTree.fromstring(config).iter("Label"))
    assert label.get("html") == "&lt;b&gt;$5 &amp; &quot;co&quot;"


@pytest.mark.parametrize("file_name", ["tasks.json", "tasks.xml"])
def test_only_an_earlier_output_is_replaced(job, file_name):
    for _ in range(2):
        job(label_studio_output="tasks.json")
    annotated_tasks = [task | {"annotations": []} for task in read_tasks()]
    content = json.dumps(annotated_tasks) if file_name == "tasks.json" else "<View></View>"
    Path(file_name).write_text(content)
    with pytest.raises(InputError, match=f"{file_name} exists, and is not an earlier output"):
        job(label_studio_output="tasks.json")
    assert not job.predicted_names
    assert Path(file_name).read_text() == content


@pytest.mark.parametrize(
    ("path", "coco_path", "message"),
    [
        ("left/0.png", None, "is an input"),
        ("tasks.xml", None, "differ from each other"),
        ("all.json", "all.json", "from --coco-output"),
        ("all.json", "all.xml", "from --coco-output"),
    ],
)
def test_conflicting_paths_are_rejected(job, path, coco_path, message):
    with pytest.raises(InputError, match=message):
        job(label_studio_output=path, coco_output=coco_path)
    assert not job.predicted_names


def test_interrupted_job_resumes_to_the_same_files(job):
    flags = {"label_studio_output": "out/tasks.json", "label_studio_root": "."}
    job(**flags)
    expected = read_files("out")
    shutil.rmtree("out")
    job.interrupt_at_last_image(**flags)
    job(**flags)
    assert job.predicted_names == IMAGE_NAMES[-1:]
    assert read_files("out") == expected


def test_images_that_browsers_misdisplay_are_reported(job, capsys):
    exif = Image.Exif()
    exif[0x0112] = 3
    for name, tags in (("a.tif", {}), ("b.webp", {"exif": exif}), ("c.webp", {})):
        Image.new("RGB", (32, 24), (20, 0, 0)).save(Path("left", name), **tags)
    job(label_studio_output="tasks.json")
    assert "cannot display a.tif, b.webp correctly" in capsys.readouterr().err
