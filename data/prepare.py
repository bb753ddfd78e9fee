"""Converts annotations and images to a prepared data set: `python -m data.prepare`."""

import itertools
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from data.common.files import read_json
from data.common.flags import run_command
from data.common.parallel import track_progress
from data.errors import InputError, format_truncated_list, prefix_errors
from data.formats import (
    Annotations,
    Id,
    ade20k,
    clevr,
    coco,
    dsr,
    label_studio,
    vg_sgg,
    visual_genome,
    vrd,
)
from data.formats.names import read_names
from data.formats.selection import Selection
from data.holdout import select_holdout
from data.images import NameIndex
from data.preparation import image_loading
from data.preparation.options import PrepareOptions
from data.preparation.split_writing import Split, write_splits
from data.preparation.unknown_labels import LabelFilter
from data.scene import Scene
from data.store import FILE_NAME, Store
from data.synthetic import context_shapes, shapes
from data.vocabulary import LabelMap

_DEFAULT_SYNTHETIC_SCENE_COUNT = 1000


def prepare(**flags: Any) -> dict[str, dict[str, int]]:
    """Writes a data set that every model can train on.

    Takes the fields of `PrepareOptions`. Returns the counts of kept and dropped items by split.
    """
    options = PrepareOptions.of(**flags)
    is_synthetic = options.format == "shapes"
    split_names = [options.split or "train"]
    if is_synthetic and not options.split:
        split_names += ["val", "test"]
    elif options.has_validation_holdout:
        split_names += ["val"]
    for name in split_names:
        directory = options.save_dir / name
        if (directory / FILE_NAME).exists() and not options.overwrite:
            raise InputError(f"{directory} is already prepared. Add --overwrite to replace it.")
    splits = (
        [_generate_split(options, name) for name in split_names]
        if is_synthetic
        else _convert_annotations(options)
    )
    summaries = write_splits(options, dict(zip(split_names, splits, strict=True)))
    if options.image_dim or options.output_dim:
        print(
            "Images and boxes keep their original size. Pass --input-dim and --output-dim to train."
        )
    return summaries


def _generate_split(options: PrepareOptions, split: str) -> Split:
    count = options.num_images or _DEFAULT_SYNTHETIC_SCENE_COUNT
    if not (options.split and options.num_images):
        count = max(count // {"val": 10, "test": 5}.get(split, 1), 1)
    vocabulary, scenes = shapes.VOCABULARY, shapes.generate_scenes(count, options.seed, split)
    if options.context:
        vocabulary = context_shapes.VOCABULARY
        scenes = context_shapes.generate_scenes(
            count, options.seed, split, options.context == "far"
        )
    return Split(vocabulary, track_progress(scenes, f"Generating {split}", count), Counter())


def _convert_annotations(options: PrepareOptions) -> list[Split]:
    if options.img_dir and not options.img_dir.is_dir():
        raise InputError(f"--img-dir {options.img_dir} is not a directory.")
    annotations = _read_annotations(options)
    vocabulary, label_filter = annotations.vocabulary, None
    if options.drop_unknown_labels:
        with prefix_errors("--drop-unknown-labels"):
            label_filter = LabelFilter(vocabulary, Store(options.save_dir / "train").vocabulary)
        vocabulary = label_filter.vocabulary
    if not vocabulary.objects:
        raise InputError(f"{options.annotations} produces an empty class vocabulary.")
    # A reader counts dropped items for the entire file, so they are reported with the first split.
    counters = [Counter(annotations.dropped_counts), Counter[str]()]
    scenes: Iterable[Scene] = _require_unique_names(annotations.scenes, options.annotations)
    if label_filter:
        scenes = (label_filter.filter_scene(scene, counters[0]) for scene in scenes)
    if options.multi_images:
        scenes = _filter_listed_scenes(list(scenes), options.multi_images)
    subsets: list[Iterable[Scene]] = [itertools.islice(scenes, options.num_images)]
    if options.val_percent and options.has_validation_holdout:
        subsets = _split_scenes(list(subsets[0]), options.val_percent, options.format)
    return [
        Split(
            vocabulary,
            _create_entries(subset, options, event_counts),
            event_counts,
            annotations.hypernym_pairs,
            annotations.source_ids,
            notices,
        )
        for subset, event_counts, notices in zip(
            subsets, counters, (annotations.notices, ()), strict=False
        )
    ]


def _split_scenes(
    scenes: list[Scene], val_percent: float, format_name: str
) -> list[Iterable[Scene]]:
    """Returns the scenes of `train` and those of `val`."""
    if format_name == "vrd":
        # This is the split of the Referring Relationships release.
        train_count = int(len(scenes) * (1 - val_percent))
        return [scenes[:train_count], scenes[train_count:]]
    holdout_mask = select_holdout(scenes, val_percent)
    if not holdout_mask.any():
        raise InputError(
            f"--val-percent cannot hold out any of the {len(scenes):,} images without removing a "
            "class or predicate from train. Omit the flag, or add images."
        )
    return [itertools.compress(scenes, mask) for mask in (~holdout_mask, holdout_mask)]


def _require_unique_names(scenes: Iterable[Scene], source: Path | None) -> Iterator[Scene]:
    seen_paths = set()
    for scene in scenes:
        path = posixpath.normpath(scene.name.replace("\\", "/"))
        if path in seen_paths:
            raise InputError(
                f"{source} lists the image {scene.name} twice. Merge the two entries, or give "
                "different images different names."
            )
        seen_paths.add(path)
        yield scene


def _read_annotations(options: PrepareOptions) -> Annotations:
    path, metadata = options.annotations, options.image_metadata
    assert path
    if not (path.is_file() or (options.format == "ade20k" and path.is_dir())):
        raise InputError(f"--annotations {path} is not a file.")
    match options.format:
        case "coco":
            return coco.read(
                path, options.bbox_format, options.keep_crowd, bool(options.skip_bad_relationships)
            )
        case "label-studio":
            return label_studio.read(path, options.img_dir, options.default_predicate)
        case "clevr":
            return clevr.read(path)
        case "ade20k":
            return ade20k.read(path, _create_selections(options)[0])
        case "visual-genome":
            return visual_genome.read(
                path,
                *_create_selections(options),
                options.label_by,
                options.relationships,
                metadata,
            )
        case "vg-sgg":
            return vg_sgg.read(
                path, options.split or "train", options.val_size, options.dicts, metadata
            )
    reader = vrd.read if options.format == "vrd" else dsr.read
    annotations = reader(path, options.objects, options.predicates)
    if metadata:
        return annotations._replace(
            scenes=image_loading.apply_metadata_sizes(list(annotations.scenes), metadata)
        )
    return annotations


def _create_selections(options: PrepareOptions) -> tuple[Selection, Selection]:
    """Returns the class and predicate selections. Other splits reuse the vocabulary of `train`."""
    objects: LabelMap | None = None
    predicates: LabelMap | None = None
    train_directory = options.save_dir / "train"
    if options.split not in (None, "train") and (train_directory / FILE_NAME).exists():
        objects, predicates = Store(train_directory).vocabulary
    if options.objects:
        objects = read_names(options.objects, "class")
    if options.predicates:
        predicates = read_names(options.predicates, "predicate")
    return (
        Selection(objects, options.num_objects, options.min_count),
        Selection(predicates, options.num_predicates, options.min_count),
    )


def _filter_listed_scenes(scenes: list[Scene], path: Path) -> list[Scene]:
    listed_names = [str(name) for name in read_json(path, list[Id], "a list of image names")]
    matches = NameIndex([scene.name for scene in scenes], "the annotations").match(listed_names)
    if unknown_names := [name for name in listed_names if name not in matches]:
        raise InputError(
            f"{path} lists images that have no annotations: {format_truncated_list(unknown_names)}."
        )
    selected_names = set(matches.values())
    return [scene for scene in scenes if scene.name in selected_names]


def _create_entries(
    scenes: Iterable[Scene], options: PrepareOptions, event_counts: Counter[str]
) -> Iterator[tuple[Scene, bytes]]:
    if options.img_dir:
        entries = image_loading.create_entries_with_images(
            list(scenes), options.img_dir, options, event_counts
        )
    else:
        entries = image_loading.create_entries_without_images(scenes, options, event_counts)
    max_relation_count = options.max_rels_per_image
    for scene, encoded in entries:
        if max_relation_count and len(scene.relations) > max_relation_count:
            event_counts["relationships dropped beyond the cap"] += (
                len(scene.relations) - max_relation_count
            )
            scene = replace(scene, relations=scene.relations[:max_relation_count])
        yield scene, encoded


if __name__ == "__main__":
    run_command(prepare, PrepareOptions)
