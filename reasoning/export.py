"""`python -m reasoning.export`"""

from pathlib import Path
from typing import Any

from visrel.inference.options import ClassExportOptions
from visrel.startup import run_model_command


def export(**flags: Any) -> Path:
    """Writes a SavedModel or ONNX model that classifies the boxes in an image.

    Takes the fields of `ClassExportOptions`. Returns the output directory.
    """
    options = ClassExportOptions.of(**flags)
    from reasoning.paper import PAPER
    from visrel.inference import export

    return export.export(PAPER, options)


if __name__ == "__main__":
    run_model_command(export, ClassExportOptions)
