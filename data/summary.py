"""Prints statistics of a prepared data set and draws samples: `python -m data.summary`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from PIL import Image
from pydantic import NonNegativeInt

from data.common import visualization
from data.common.files import validate_output_file, write_file_atomically, write_json
from data.common.flags import REQUIRED, Flags, flag, run_command
from data.common.text import report_missing_fonts
from data.store import FILE_NAME, Store

type SplitStatistics = dict[str, Any]

_MAX_PRINTED_NAMES = 5
_RANGE_LABELS = {
    "boxes_per_image": "boxes per image",
    "relationships_per_image": "relationships per image",
    "image_width": "image width",
    "image_height": "image height",
    "box_width": "box width",
    "box_height": "box height",
}


class _StoredStatistics(TypedDict):
    """The keys that identify a `summary.json` as one that this command wrote."""

    has_pixels: bool
    images_without_boxes: int


@dataclass(frozen=True, kw_only=True)
class SummaryOptions(Flags):
    data_dir: Path = flag(REQUIRED, "a prepared data set, or one of its splits")
    output_dir: Path | None = flag(None, "directory for summary.json and the sample visualizations")
    samples: NonNegativeInt = flag(6, "number of scenes to draw per split")
    seed: NonNegativeInt = flag(0, "random seed for selecting the samples")


def summary(**flags: Any) -> dict[str, SplitStatistics]:
    """Prints statistics of a prepared data set, and draws sample scenes.

    Takes the fields of `SummaryOptions`. Returns the result of `compute_statistics` by split name.
    """
    options = SummaryOptions.of(**flags)
    root = options.data_dir
    split_directories = sorted(path.parent for path in root.glob(f"*/{FILE_NAME}"))
    statistics = {}
    drawn_names = []
    if options.output_dir:
        summary_path = options.output_dir / "summary.json"
        validate_output_file(summary_path, dict[str, _StoredStatistics], "--output-dir")
    has_split_directories = split_directories and not (root / FILE_NAME).exists()
    for directory in split_directories if has_split_directories else [root]:
        store = Store(directory)
        split = store.split if directory == root else directory.name
        statistics[split] = compute_statistics(store)
        print(_format_statistics(directory, statistics[split]))
        if options.output_dir:
            # Files are named by index, because an image name may contain an arbitrary path.
            order = np.random.default_rng(options.seed).permutation(len(store))
            for index in order[: options.samples].tolist():
                output_path = options.output_dir / f"{split}-{index}.png"
                with write_file_atomically(output_path) as temporary_path:
                    draw_scene(store, index).save(temporary_path, "PNG")
                scene, (objects, predicates) = store[index], store.vocabulary
                drawn_names += [scene.name, *(objects[label] for label in scene.labels)]
                drawn_names += [predicates[predicate] for predicate in scene.relations[:, 1]]
    if options.output_dir:
        write_json(summary_path, statistics)
        report_missing_fonts(drawn_names)
        print(f"Wrote summary.json and the samples to {options.output_dir}")
    return statistics


def compute_statistics(store: Store) -> SplitStatistics:
    """Returns totals, label counts in descending order, and the min, median and max of sizes."""
    objects, predicates = store.vocabulary
    boxes = np.concatenate([scene.boxes for scene in store])
    labels = np.concatenate([scene.labels for scene in store])
    relations = np.concatenate([scene.relations for scene in store])
    per_image = np.array([(len(scene.boxes), len(scene.relations), *scene.size) for scene in store])
    columns = [*per_image.T, *(boxes[:, 2:] - boxes[:, :2]).T]
    return {
        "images": len(store),
        "boxes": len(boxes),
        "relationships": len(relations),
        "has_pixels": store.has_images,
        "images_without_boxes": int((per_image[:, 0] == 0).sum()),
        "images_without_relationships": int((per_image[:, 1] == 0).sum()),
        "classes": _count_labels(labels, objects),
        "predicates": _count_labels(relations[:, 1], predicates),
        **{key: _compute_range(column) for key, column in zip(_RANGE_LABELS, columns, strict=True)},
    }


def draw_scene(store: Store, index: int) -> Image.Image:
    """Draws a scene's boxes on its image, next to a list of its first relationships."""
    scene, (objects, predicates) = store[index], store.vocabulary
    graph = {
        "objects": [
            {"name": objects[label], "box": box}
            for label, box in zip(scene.labels, scene.boxes.tolist(), strict=True)
        ],
        "relationships": [
            {"subject": subject_index, "predicate": predicates[predicate], "object": object_index}
            for subject_index, predicate, object_index in dict.fromkeys(
                map(tuple, scene.relations.tolist())
            )
        ],
    }
    caption = f"{scene.name}: {len(scene.boxes)} boxes, {len(scene.relations)} relationships"
    image = visualization.draw_graph(store.read_image_or_blank(index), graph, all_boxes=True)
    return visualization.add_caption(image, caption)


def _count_labels(ids: np.ndarray, names: Sequence[str]) -> dict[str, int]:
    counts = np.bincount(ids, minlength=len(names))
    order = np.argsort(-counts, kind="stable").tolist()
    return {names[index]: int(counts[index]) for index in order}


def _compute_range(values: np.ndarray) -> dict[str, float] | None:
    if not len(values):
        return None
    percentiles = np.percentile(values.astype(float), [0, 50, 100]).round(1).tolist()
    return dict(zip(("min", "median", "max"), percentiles, strict=True))


def _format_statistics(directory: Path, statistics: SplitStatistics) -> str:
    totals = ", ".join(f"{statistics[key]:,} {key}" for key in ("images", "boxes", "relationships"))
    lines = [
        f"{directory}: {totals}{'' if statistics['has_pixels'] else ', no pixels'}",
        f"  images without a box: {statistics['images_without_boxes']:,}; "
        f"without a relationship: {statistics['images_without_relationships']:,}",
    ]
    for key in ("classes", "predicates"):
        entries = [f"{name} {count:,}" for name, count in statistics[key].items() if count]
        lines.append(f"  {key}: {len(statistics[key]):,}, of which {len(entries):,} occur")
        most_frequent, remainder = entries[:_MAX_PRINTED_NAMES], entries[_MAX_PRINTED_NAMES:]
        for label, printed_entries in (
            ("most frequent", most_frequent),
            ("least frequent", remainder[::-1][:_MAX_PRINTED_NAMES]),
        ):
            if printed_entries:
                lines.append(f"    {label}: {', '.join(printed_entries)}")
    for key, label in _RANGE_LABELS.items():
        if value_range := statistics[key]:
            lines.append("  {}: {min:g} to {max:g}, median {median:g}".format(label, **value_range))
    return "\n".join(lines)


if __name__ == "__main__":
    run_command(summary, SummaryOptions)
