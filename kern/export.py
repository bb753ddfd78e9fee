"""`python -m kern.export`"""

from pathlib import Path
from typing import Any

from visrel.inference.options import GraphExportOptions
from visrel.startup import run_model_command


def export(**flags: Any) -> Path:
    """Writes a SavedModel or ONNX model that predicts the scene graph of an image.

    Takes the fields of `GraphExportOptions`. Returns the export directory.
    """
    options = GraphExportOptions.of(**flags)
    from kern.paper import PAPER
    from visrel.inference import export

    return export.export(PAPER, options)


if __name__ == "__main__":
    run_model_command(export, GraphExportOptions)
