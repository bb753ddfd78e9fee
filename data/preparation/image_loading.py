"""Matches annotations to their image files and sizes."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

from pydantic import PositiveInt

from data import images
from data.common.files import read_json
from data.common.parallel import map_with_prefetch, track_progress
from data.errors import InputError, format_truncated_list
from data.preparation.exif_frames import AmbiguousFrameError, resolve_frame
from data.preparation.options import PrepareOptions
from data.scene import Scene


class _ImageSize(TypedDict):
    height: PositiveInt
    width: PositiveInt


def apply_metadata_sizes(scenes: list[Scene], metadata: Path) -> list[Scene]:
    """Sets the size of each scene that has an entry in the `metadata` file."""
    sizes = read_json(metadata, dict[str, _ImageSize], "image sizes, {image: {height, width}}")
    matches = images.NameIndex(list(sizes), metadata).match([scene.name for scene in scenes])
    return [
        replace(scene, **sizes[matches[scene.name]]) if scene.name in matches else scene
        for scene in scenes
    ]


def create_entries_without_images(
    scenes: Iterable[Scene], options: PrepareOptions, event_counts: Counter[str]
) -> Iterator[tuple[Scene, bytes]]:
    """Yields store entries without pixels. A scene with boxes must have an annotated size."""
    names_without_size, scene_count = [], 0
    for scene in scenes:
        scene_count += 1
        if scene.width or not len(scene.boxes):
            yield scene, b""
        else:
            names_without_size.append(scene.name)
    if names_without_size and not options.skip_missing:
        size_flags = "--img-dir" if options.format == "coco" else "--img-dir or --image-metadata"
        raise InputError(
            f"No size is known for {len(names_without_size):,} of {scene_count:,} images: "
            f"{format_truncated_list(names_without_size)}. "
            f"Pass {size_flags}, or add --skip-missing."
        )
    event_counts["images skipped for want of a size"] += len(names_without_size)


def create_entries_with_images(
    scenes: list[Scene], directory: Path, options: PrepareOptions, event_counts: Counter[str]
) -> Iterator[tuple[Scene, bytes]]:
    """Yields store entries with pixels. Decodes every image, to detect errors before training."""
    file_names = [path.relative_to(directory).as_posix() for path in images.list_images(directory)]
    matches = images.NameIndex(file_names, directory).match([scene.name for scene in scenes])
    missing_names = [scene.name for scene in scenes if scene.name not in matches]
    if missing_names and not options.skip_missing:
        raise InputError(
            f"{len(missing_names):,} of {len(scenes):,} images are not in {directory}: "
            f"{format_truncated_list(missing_names)}. Add --skip-missing to skip them."
        )
    event_counts["images skipped as missing"] += len(missing_names)

    def load_entry(scene: Scene) -> tuple[Scene, bytes] | None:
        try:
            return _read_image(scene, directory / matches[scene.name], options)
        except AmbiguousFrameError:
            raise
        except InputError as error:
            if options.skip_bad_images:
                return None
            raise InputError(f"{error} Add --skip-bad-images to skip it.") from error

    matched_scenes = [scene for scene in scenes if scene.name in matches]
    for entry in track_progress(
        map_with_prefetch(load_entry, matched_scenes), "Reading images", len(matched_scenes)
    ):
        if entry:
            yield entry
        else:
            event_counts["images skipped as undecodable or of another size"] += 1


def _read_image(scene: Scene, path: Path, options: PrepareOptions) -> tuple[Scene, bytes]:
    encoded = path.read_bytes()
    stored_size, orientation = images.read_size_and_orientation(encoded, path)
    if options.format == "vg-sgg" and scene.size != stored_size:
        # Its boxes are relative to the image file, and image_data.json has some incorrect sizes.
        boxes = scene.boxes * (max(stored_size) / max(scene.size))
        scene = replace(scene, width=0, height=0, boxes=boxes)
    (width, height), is_upright = resolve_frame(scene, path, stored_size, orientation, options)
    return replace(scene, width=width, height=height, upright=is_upright), encoded
