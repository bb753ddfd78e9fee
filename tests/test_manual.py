"""Every command in the manual has valid flags, and those under "Try it" run."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from visrel.__main__ import COMMANDS, MODELS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHORT_RUN_ARGUMENTS = {"demo": ["--num-images", "12", "--epochs", "1"], "train": ["--epochs", "1"]}


def resolve_command(name, *arguments):
    if module := COMMANDS[name].module:
        return [module, *arguments]
    return [f"{MODELS[arguments[0]].module}.{name}", *arguments[1:]]


def parse_commands(text):
    code = "".join(re.findall(r"```bash\n(.*?)```", text, re.DOTALL))
    lines = code.replace("\\\n", " ").splitlines()
    commands = [
        shlex.split(line, comments=True)
        for line in lines
        if line.startswith(("python -m ", "visrel "))
    ]
    return [
        words[2:] if words[0] == "python" else resolve_command(*words[1:]) for words in commands
    ]


def run_module(module, arguments, monkeypatch):
    monkeypatch.setattr("sys.argv", [module, *arguments])
    monkeypatch.delitem(sys.modules, module, raising=False)
    runpy.run_module(module, run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_has_valid_flags_and_links(page, monkeypatch):
    text = page.read_text(encoding="utf-8")
    for module, *arguments in parse_commands(text):
        parsed = []
        monkeypatch.setattr(
            "data.common.flags.run_command",
            lambda _, options_type: parsed.append(options_type.parse(arguments)),  # noqa: B023
        )
        run_module(module, arguments, monkeypatch)
        assert len(parsed) == 1
    for target in re.findall(r"\]\(([\w./-]+)[)#]", text):
        assert (page.parent / target).exists(), target


def test_try_it_commands_run_and_write_visualizations(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("referring_relationships", "dsr", "kern", "reasoning"):
        text = (ROOT / f"docs/{name}.md").read_text(encoding="utf-8")
        section = text.partition("## Try it")[2].partition("\n## ")[0]
        for module, *arguments in parse_commands(section):
            overrides = SHORT_RUN_ARGUMENTS.get(module.rpartition(".")[2], [])
            run_module(module, [*arguments, *overrides], monkeypatch)
    assert len(list(tmp_path.glob("out/**/*.[jp][pn]g"))) == 7
