"""Runs the commands of the tutorial on a few photographs."""

import json
import shutil
from pathlib import Path

from tests.test_manual import ROOT, parse_commands, run_module

IMAGE_IDS = 252219, 296649, 397133, 386912
SHORT_RUN_ARGUMENTS = {"dsr.finetune": ["--epochs", "1", "--detector-epochs", "1"]}


def submit_tasks():
    """Accepts every pre-annotation, as a user does in Label Studio."""
    tasks = json.loads(Path("labels/tasks.json").read_text())
    for task in tasks:
        task["annotations"] = task.pop("predictions")
    Path("export.json").write_text(json.dumps(tasks))


def test_tutorial_ends_with_a_fine_tuned_run_and_its_report(datasets, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("photos").mkdir()
    for image_id in IMAGE_IDS:
        shutil.copy(datasets / f"coco/val2017/{image_id:012}.jpg", "photos")
    shutil.copytree("photos", "selected")
    text = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    # These photographs have people in clothes, and no horses.
    for module, *arguments in parse_commands(text.replace("horse, helmet", "shirt, pants")):
        if module == "data.prepare":
            submit_tasks()
        run_module(module, [*arguments, *SHORT_RUN_ARGUMENTS.get(module, [])], monkeypatch)
    [query] = json.loads(Path("matches.json").read_text())["queries"]
    assert query["query"] == ["person", "ride", "horse"]
    assert len(list(Path("out").glob("*.prediction.json"))) == len(IMAGE_IDS)
    assert "relationship/R@50" in Path("report.html").read_text(encoding="utf-8")
