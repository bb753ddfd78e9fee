"""The `visrel` command: listings, dispatch and errors."""

import importlib.metadata
import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from visrel.__main__ import COMMANDS, MODELS, main

ROOT = Path(__file__).parents[2]
EXPECTED_MODULES = {
    "search": "referring_relationships.search",
    "graph": "dsr.graph",
    "locate": "referring_relationships.predict",
    "prepare": "data.prepare",
    "finetune": "dsr.finetune",
    "summary": "data.summary",
    "recall": "visrel.recall",
    "demo": "referring_relationships.demo",
    "shifts": "referring_relationships.shifts",
    "train kern": "kern.train",
    "train referring": "referring_relationships.train",
    "evaluate referring_relationships": "referring_relationships.evaluate",
    "evaluate dsr": "dsr.evaluate",
    "export reasoning": "reasoning.export",
    "export detector": "visrel.detector.export",
    "predict owlvit": "visrel.detector.owlvit.predict",
}


def run_python(*arguments, cwd=ROOT):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "NO_COLOR": "1"}
    return subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True
    )


def set_arguments(monkeypatch, arguments):
    monkeypatch.setattr(sys, "argv", ["visrel", *arguments.split()])


@pytest.mark.parametrize(
    ("arguments", "entries"),
    [("", COMMANDS), ("--help", COMMANDS), ("train", MODELS), ("export -h", MODELS)],
)
def test_help_lists_one_line_per_name(monkeypatch, capsys, arguments, entries):
    set_arguments(monkeypatch, arguments)
    with pytest.raises(SystemExit) as exit_info:
        main()
    assert exit_info.value.code == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    for row, (name, entry) in zip(rows, entries.items(), strict=True):
        assert row.split()[0] == name and row.endswith(entry.description)


def test_version_is_the_installed_version(monkeypatch, capsys):
    set_arguments(monkeypatch, "--version")
    main()
    assert capsys.readouterr().out == f"visrel {importlib.metadata.version('visrel')}\n"


@pytest.mark.parametrize(("command", "module"), EXPECTED_MODULES.items())
def test_names_run_their_module_with_the_remaining_arguments(monkeypatch, command, module):
    calls = []
    monkeypatch.setattr(runpy, "run_module", lambda name, *_, **__: calls.append(name))
    set_arguments(monkeypatch, f"{command} --epochs 1 photo.jpg")
    main()
    assert calls == [module]
    assert sys.argv[1:] == ["--epochs", "1", "photo.jpg"]


@pytest.mark.parametrize("module", EXPECTED_MODULES.values())
def test_command_modules_exist(module):
    assert importlib.util.find_spec(module)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("trian", "Unknown command 'trian'. Nearest: 'train'"),
        ("train krn", "Unknown model 'krn'. Nearest: 'kern'"),
        ("train --epochs 1", "Expected a model name before '--epochs'"),
        ("train kern --unknown", "unrecognized arguments: --unknown"),
    ],
)
def test_invalid_arguments_exit_with_one_line(arguments, expected):
    result = run_python("-m", "visrel", *arguments.split())
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert expected in line


@pytest.mark.parametrize(
    "command", ["train kern", "recall", "prepare", "demo", "search", "finetune"]
)
def test_help_shows_the_command_name_beside_a_data_directory(tmp_path, command):
    (tmp_path / "data").mkdir()
    result = run_python("-m", "visrel", *command.split(), "--help", cwd=tmp_path)
    assert result.returncode == 0
    assert result.stdout.startswith(f"usage: visrel {command} [flags]")


def test_listing_imports_no_model_package_or_tensorflow():
    result = run_python("-X", "importtime", "-m", "visrel", "train")
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "visrel" in modules
    assert not modules & {"tensorflow", "keras", *(entry.module for entry in MODELS.values())}
