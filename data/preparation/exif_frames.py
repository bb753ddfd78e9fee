"""Determines whether boxes refer to an image before or after its EXIF rotation."""

from pathlib import Path

from data import boxes as geometry
from data.errors import InputError
from data.formats.label_studio_urls import SUFFIXES_WITHOUT_BROWSER_EXIF
from data.preparation.options import PrepareOptions
from data.scene import Scene

# EXIF orientations that rotate or flip the image, and those that also swap width and height.
_TRANSFORMED_ORIENTATIONS = range(2, 9)
_TRANSPOSED_ORIENTATIONS = range(5, 9)


class AmbiguousFrameError(InputError):
    """The boxes' frame is ambiguous. The image is valid, so `--skip-bad-images` does not apply."""


def resolve_frame(
    scene: Scene,
    path: Path,
    stored_size: tuple[int, int],
    orientation: int,
    options: PrepareOptions,
) -> tuple[tuple[int, int], bool]:
    """Returns the `(width, height)` that the boxes refer to, and whether that frame is upright.

    Raises `InputError` if the annotated size is not a size of the image at `path`.
    """
    upright_size = stored_size[::-1] if orientation in _TRANSPOSED_ORIENTATIONS else stored_size
    if orientation not in _TRANSFORMED_ORIENTATIONS:
        _validate_annotated_size(scene, path, stored_size)
        return stored_size, False
    hint = " It has an EXIF rotation; see --exif."
    if scene.size != stored_size:
        _validate_annotated_size(scene, path, upright_size, hint)
    if options.format == "label-studio":
        # The annotated size is the size that the browser displayed, and boxes are fractions of it.
        is_upright = scene.size != stored_size or (
            scene.size == upright_size and path.suffix.lower() not in SUFFIXES_WITHOUT_BROWSER_EXIF
        )
        is_upright = options.exif == "upright" if options.exif else is_upright
        size = upright_size if is_upright else stored_size
        _validate_annotated_size(scene, path, size, hint)
        return size, is_upright
    exceeds_stored, exceeds_upright = (
        geometry.is_overflowing(scene.boxes, size).any() for size in (stored_size, upright_size)
    )
    fits_only_stored = exceeds_upright and not exceeds_stored
    fits_only_upright = exceeds_stored and not exceeds_upright

    if options.exif:
        is_upright = options.exif == "upright"
    elif options.format != "coco" and not fits_only_upright:
        is_upright = False
    elif options.format == "coco" and scene.size == upright_size != stored_size:
        is_upright = True
    elif fits_only_stored or not len(scene.boxes):
        is_upright = False
    else:
        raise AmbiguousFrameError(
            f"{path} has an EXIF rotation, and the annotated size does not determine whether its "
            "boxes refer to the rotated image. Add --exif upright if they do, as with visrel and "
            "most labeling tools, or --exif stored otherwise."
        )
    size = upright_size if is_upright else stored_size
    # Some tools display the upright image, but write the size in the file's header.
    if not is_upright or fits_only_stored:
        _validate_annotated_size(scene, path, size, hint)
    return size, is_upright


def _validate_annotated_size(
    scene: Scene, path: Path, size: tuple[int, int], hint: str = ""
) -> None:
    if scene.width and scene.size != size:
        raise InputError(
            f"{path} is {size[0]}x{size[1]}, but its boxes are for "
            f"{scene.width}x{scene.height}.{hint}"
        )
