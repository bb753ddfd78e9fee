"""Every name that the user documentation shows can be imported."""

import pkgutil
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = "referring_relationships", "dsr", "kern", "reasoning"
COMMANDS = "train", "evaluate", "predict", "export"
RELEASED_NAMES = [
    *(
        f"{package}.{name}:{name}"
        for package in (*PACKAGES, "visrel.detector")
        for name in COMMANDS
    ),
    *(f"{package}:{name}" for package in PACKAGES for name in ("build_model", "Options.of")),
    *(f"{package}.paper:PAPER" for package in PACKAGES),
    "data.prepare:prepare",
    "data.summary:summary",
    "data.errors:InputError",
    "data.store:Store",
    "data.scene:Scene",
    "data.detections:Detections",
    "dsr.scene_graph:scene_graph",
    "dsr.ranker:Ranker",
    "kern.grapher:Grapher",
    "reasoning.namer:Namer",
    "referring_relationships.locator:Locator",
    "referring_relationships.demo:demo",
    "referring_relationships.shifts:shifts",
    "experiments.benchmark:benchmark",
    "experiments.reproduce:reproduce",
    "visrel.run_folder:load_run",
    "visrel.hub:load_pretrained",
]


def find_documented_names():
    top_level = "|".join(["data", "visrel", "experiments", *PACKAGES])
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        text = page.read_text(encoding="utf-8")
        yield from re.findall(rf"`((?:{top_level})(?:\.\w+)+)[`( ]", text)
        for module, names in re.findall(rf"^from ((?:{top_level})[\w.]*) import (.+)", text, re.M):
            yield from (f"{module}:{name}" for name in names.split(", "))


# `data.py` is a file of the released Referring Relationships code.
@pytest.mark.parametrize("name", sorted({*RELEASED_NAMES, *find_documented_names()} - {"data.py"}))
def test_name_is_importable(name):
    assert pkgutil.resolve_name(name) is not None
