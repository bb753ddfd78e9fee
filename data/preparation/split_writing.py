"""Validates, clips and writes the splits of `data.prepare`, and prints their counts."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from data.box_validation import BoxValidator
from data.common.files import lock_directory, write_file_atomically
from data.preparation.options import PrepareOptions
from data.preparation.split_overlap import validate_disjoint_splits
from data.scene import Scene
from data.source_ids import SourceIds
from data.store import CACHE_DIRECTORY, FILE_NAME, write_store_file
from data.vocabulary import Vocabulary


class Split(NamedTuple):
    """A split that is ready to write. `event_counts` is updated as `entries` is iterated."""

    vocabulary: Vocabulary
    entries: Iterable[tuple[Scene, bytes]]
    event_counts: Counter[str]
    hypernyms: Sequence[tuple[str, str]] = ()
    source_ids: SourceIds | None = None
    notices: Sequence[str] = ()


def write_splits(options: PrepareOptions, splits: dict[str, Split]) -> dict[str, dict[str, int]]:
    """Renames the files only after all are complete, so an interrupted command can be rerun."""
    root = options.save_dir
    box_validator = BoxValidator(
        options.annotations, detect_corners=options.format == "coco" and not options.bbox_format
    )
    totals = {name: Counter(images=0, boxes=0, relationships=0) for name in splits}
    temporary_paths = {}
    with ExitStack() as stack:
        for name, split in splits.items():
            stack.enter_context(lock_directory(root / name))
            temporary_path = stack.enter_context(write_file_atomically(root / name / FILE_NAME))
            temporary_paths[name] = temporary_path
            write_store_file(
                temporary_path,
                split.vocabulary,
                _clip_entries(split, totals[name], box_validator),
                split.hypernyms,
                split.source_ids,
            )
        box_validator.validate_totals()
        validate_disjoint_splits(root, temporary_paths)
        for name in splits:
            for stale_cache_path in (root / name).glob(f"{CACHE_DIRECTORY}/{'[0-9a-f]' * 24}.h5"):
                stale_cache_path.unlink()
    for name, split in splits.items():
        suffix = "" if totals[name].pop("image bytes") else ", no pixels"
        formatted_totals = ", ".join(f"{count:,} {label}" for label, count in totals[name].items())
        print(f"{root / name}: {formatted_totals}{suffix}")
        for label, count in (+split.event_counts).items():
            print(f"  {label}: {count:,}")
        for notice in split.notices:
            print(f"  {notice}")
    return {name: {**totals[name], **+split.event_counts} for name, split in splits.items()}


def _clip_entries(
    split: Split,
    totals: Counter[str],
    box_validator: BoxValidator,
) -> Iterator[tuple[Scene, bytes]]:
    """Yields the entries with clipped boxes, and accumulates their counts in `totals`."""
    for raw_scene, encoded in split.entries:
        box_validator.add_boxes(raw_scene.boxes, raw_scene.size, raw_scene.name)
        scene = raw_scene.clip_to_image(split.event_counts)
        totals["images"] += 1
        totals["boxes"] += len(scene.boxes)
        totals["relationships"] += len(scene.relations)
        totals["image bytes"] += len(encoded)
        if split.vocabulary.predicates and not len(scene.relations):
            split.event_counts["images kept without a relationship"] += 1
        yield scene, encoded
