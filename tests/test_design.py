"""Import levels, and the side effects of importing and calling the commands."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODEL_PACKAGES = "referring_relationships", "dsr", "kern", "reasoning"
PACKAGE_LEVELS = {
    "data": 0,
    "visrel": 1,
    **dict.fromkeys(MODEL_PACKAGES, 2),
    "experiments": 3,
    "tests": 4,
}
COMMANDS = [
    *(
        f"{package}.{command}"
        for package in (*MODEL_PACKAGES, "visrel.detector")
        for command in ("train", "evaluate", "predict", "export")
    ),
    *("data.prepare", "data.summary", "dsr.scene_graph", "visrel.recall.command"),
]


def iterate_imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("package", list(PACKAGE_LEVELS)[:-1])
def test_packages_import_only_earlier_levels(package):
    for path in (ROOT / package).rglob("*.py"):
        dependencies = set(iterate_imported_packages(path)) & PACKAGE_LEVELS.keys() - {package}
        assert all(PACKAGE_LEVELS[name] < PACKAGE_LEVELS[package] for name in dependencies), path


# A module may import from its own group and from earlier levels. "*" is every unlisted module.
INTERNAL_LEVELS = {
    "visrel": [
        ["layers", "metrics"],
        ["*"],
        ["backbones", "inference"],
        ["training"],
        ["knowledge", "detector"],
        ["recall"],
    ],
    "data": [
        ["errors"],
        ["common"],
        ["*"],
        ["formats", "synthetic"],
        ["preparation"],
        ["prepare", "summary"],
    ],
}


def iterate_imported_groups(path, package):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            modules = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (module.split(".")[1] for module in modules if module.startswith(f"{package}."))


@pytest.mark.parametrize("package", INTERNAL_LEVELS)
def test_subpackages_import_only_earlier_levels(package):
    levels = {name: level for level, names in enumerate(INTERNAL_LEVELS[package]) for name in names}
    subpackages = {path.parent.name for path in ROOT.glob(f"{package}/*/__init__.py")}
    assert subpackages <= levels.keys()
    for path in (ROOT / package).rglob("*.py"):
        name = path.relative_to(ROOT / package).parts[0].removesuffix(".py")
        group = name if name in levels else "*"
        for imported_name in iterate_imported_groups(path, package):
            imported_group = imported_name if imported_name in levels else "*"
            assert imported_group == group or levels[imported_group] < levels[group], path


def test_visrel_has_at_most_14_top_level_modules():
    assert len(list(ROOT.glob("visrel/*.py"))) <= 14


def test_library_calls_do_not_freeze_the_garbage_collector():
    run, split = (f"tests/released/1/{name}" for name in ("interrupted", "split"))
    program = (
        f"import gc, dsr.evaluate; dsr.evaluate.evaluate(model_checkpoint={run!r}, "
        f"data_dir={split!r}); assert gc.isenabled() and not gc.get_freeze_count()"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


def test_importing_command_modules_does_not_import_tensorflow():
    program = f"import sys, {', '.join(COMMANDS)}; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
