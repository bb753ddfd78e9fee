"""The `visrel` command, which runs the command modules by short names."""

import importlib.metadata
import runpy
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from data.errors import format_suggestions


class Entry(NamedTuple):
    """A command or a model. `module` is None for a command that takes a model name."""

    module: str | None
    description: str


COMMANDS = {
    "search": Entry("referring_relationships.search", "rank images by a relationship query"),
    "graph": Entry("dsr.graph", "print the scene graph of images"),
    "locate": Entry("referring_relationships.predict", "locate a query's subject and object"),
    "prepare": Entry("data.prepare", "convert annotations and images to a prepared data set"),
    "finetune": Entry(
        "dsr.finetune", "fine-tune the pretrained scene graph model on a small data set"
    ),
    "summary": Entry("data.summary", "print statistics of a prepared data set"),
    "train": Entry(None, "train a model, or resume its training"),
    "evaluate": Entry(None, "score a trained model on a prepared split"),
    "predict": Entry(None, "run a trained model on images"),
    "export": Entry(None, "export a trained model as a SavedModel or as ONNX files"),
    "recall": Entry("visrel.recall", "compute recall for a predictions file from any system"),
    "demo": Entry("referring_relationships.demo", "train and evaluate on generated scenes"),
    "shifts": Entry("referring_relationships.shifts", "draw the learned shift of each predicate"),
}
MODELS = {
    "referring_relationships": Entry(
        "referring_relationships", "locates a query's subject and object"
    ),
    "referring": Entry("referring_relationships", "alias of referring_relationships"),
    "dsr": Entry("dsr", "ranks the relationships between objects"),
    "kern": Entry("kern", "predicts scene graphs with co-occurrence statistics"),
    "reasoning": Entry("reasoning", "classifies regions by iterative reasoning"),
    "detector": Entry("visrel.detector", "detects objects with Faster R-CNN"),
    "owlvit": Entry("visrel.detector.owlvit", "detects objects from text queries with OWL-ViT"),
}


def _format_help(program: str, kind: str, entries: Mapping[str, Entry]) -> str:
    labels = [name if entry.module else f"{name} MODEL" for name, entry in entries.items()]
    width = max(map(len, labels))
    rows = "\n".join(
        f"  {label:{width}}  {entry.description}"
        for label, entry in zip(labels, entries.values(), strict=True)
    )
    usage = f"{program} {kind.upper()}"
    return f"usage: {usage} [flags]\n\n{kind}s:\n{rows}\n\n`{usage} --help` lists the flags."


def _select_entry(
    program: str, kind: str, entries: Mapping[str, Entry], arguments: Sequence[str]
) -> Entry:
    """Returns the entry that `arguments[0]` names, or exits with the help text or an error."""
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_format_help(program, kind, entries))
        sys.exit(0)
    name = arguments[0]
    if name.startswith("-"):
        sys.exit(f"error: Expected a {kind} name before {name!r}. See `{program} --help`.")
    if name not in entries:
        sys.exit(f"error: Unknown {kind} {name!r}. {format_suggestions(name, entries)}")
    return entries[name]


def main() -> None:
    """Runs the module that `sys.argv` names as `__main__`, with the remaining arguments."""
    arguments = sys.argv[1:]
    if arguments[:1] == ["--version"]:
        print(f"visrel {importlib.metadata.version('visrel')}")
        return
    module = _select_entry("visrel", "command", COMMANDS, arguments).module
    command_name = f"visrel {arguments.pop(0)}"
    if module is None:
        package = _select_entry(command_name, "model", MODELS, arguments).module
        module = f"{package}.{sys.argv[1]}"
        command_name += f" {arguments.pop(0)}"
    sys.argv[1:] = arguments
    try:
        # `data.common.flags` uses `__command_name__` as the program name.
        runpy.run_module(module, {"__command_name__": command_name}, "__main__", alter_sys=True)
    except ImportError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
