"""`python -m dsr.export`"""

from pathlib import Path
from typing import Any

from visrel.inference.options import GraphExportOptions
from visrel.startup import run_model_command


def export(**flags: Any) -> Path:
    """Writes a trained model as a SavedModel or as ONNX files.

    Takes the fields of `GraphExportOptions`. Returns the export directory.
    """
    options = GraphExportOptions.of(**flags)
    from dsr.paper import PAPER
    from visrel.inference import export

    return export.export(PAPER, options)


if __name__ == "__main__":
    run_model_command(export, GraphExportOptions)
