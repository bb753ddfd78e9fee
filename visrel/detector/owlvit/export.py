"""`python -m visrel.detector.owlvit.export`"""

from pathlib import Path
from typing import Any

from visrel.inference.options import ClassExportOptions
from visrel.startup import run_model_command


def export(**flags: Any) -> Path:
    """Writes a SavedModel or ONNX model that detects the objects in an image.

    Takes the fields of `ClassExportOptions`. Returns the export directory.
    """
    options = ClassExportOptions.of(**flags)
    from visrel.detector.owlvit.paper import PAPER
    from visrel.inference import export

    return export.export(PAPER, options)


if __name__ == "__main__":
    run_model_command(export, ClassExportOptions)
