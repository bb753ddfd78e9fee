"""`python -m referring_relationships.shifts`"""

from pathlib import Path
from typing import Any

from PIL.PngImagePlugin import PngInfo

from data.common.files import IMAGE_CREATOR, validate_output_image, write_file_atomically
from referring_relationships.config import ShiftOptions
from visrel.startup import run_model_command


def shifts(**flags: Any) -> Path:
    """Draws the learned shift of each predicate, and its inverse.

    Takes the fields of `ShiftOptions`. Returns the path of the visualization.
    """
    options = ShiftOptions.of(**flags)
    validate_output_image(options.output, "--output")
    from referring_relationships.commands import open_as_run
    from referring_relationships.inspection import ShiftInspector
    from referring_relationships.paper import PAPER
    from visrel.run_folder import load_run

    with (
        open_as_run(options.model_checkpoint, options) as run_path,
        write_file_atomically(options.output) as temporary_path,
    ):
        metadata = PngInfo()
        metadata.add_text("Software", IMAGE_CREATOR)
        image = ShiftInspector(load_run(PAPER, run_path)).draw_shifts()
        image.save(temporary_path, "PNG", pnginfo=metadata)
    print(f"Wrote {options.output}")
    return options.output


if __name__ == "__main__":
    run_model_command(shifts, ShiftOptions)
