"""`python -m referring_relationships.export`"""

from pathlib import Path
from typing import Any

from referring_relationships.config import ExportOptions
from visrel.startup import run_model_command


def export(**flags: Any) -> Path:
    """Writes a trained model as a SavedModel or as ONNX files.

    Takes the fields of `ExportOptions`. Returns the export directory.
    """
    options = ExportOptions.of(**flags)
    from referring_relationships.commands import resolve_model_checkpoint
    from referring_relationships.paper import PAPER
    from visrel.inference import export

    with resolve_model_checkpoint(options) as options:
        return export.export(PAPER, options)


if __name__ == "__main__":
    run_model_command(export, ExportOptions)
