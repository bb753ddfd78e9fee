"""`python -m visrel.detector.export`"""

from pathlib import Path
from typing import Any

from visrel.inference.options import ExportOptions
from visrel.startup import run_model_command


def export(**flags: Any) -> Path:
    """Writes a SavedModel or ONNX model that detects the objects in an image.

    Takes the fields of `ExportOptions`. Returns the export directory.
    """
    options = ExportOptions.of(**flags)
    from visrel.detector.paper import PAPER
    from visrel.inference import export

    return export.export(PAPER, options)


if __name__ == "__main__":
    run_model_command(export, ExportOptions)
