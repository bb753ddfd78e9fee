"""Computes recall for a predictions file from any system: `python -m visrel.recall`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from data.boxes import has_fractional_scale, validate_box_scale
from data.common.files import validate_output_file
from data.common.flags import REQUIRED, Flags, flag
from data.errors import InputError
from data.formats.detection_files import read_image_order
from data.images import NameIndex
from data.scene import Scene
from data.store import Store
from visrel.knowledge.priors import compute_zero_shot_mask, count_triplets, remap_scenes
from visrel.metrics.evaluator import Breakdown
from visrel.metrics.report import Report
from visrel.recall import files
from visrel.recall.breakdown import compute_recall_breakdown
from visrel.recall.matching import Protocol, Recall
from visrel.recall.triplets import NO_TRIPLETS, Triplets

_VRD_TASKS = "predicate", "relationship", "phrase"
_NO_PREDICTIONS = files.ImagePredictions("", NO_TRIPLETS, np.empty((0, 4)))

type _ImageInputs = tuple[Triplets, files.ImagePredictions, np.ndarray | None]
"""One image's ground truth, predictions and zero-shot mask."""


@dataclass(frozen=True, kw_only=True)
class RecallOptions(Flags):
    truth: Path = flag(REQUIRED, "the ground truth: a prepared split, or VRD's gt.mat")
    predictions: Path = flag(
        REQUIRED, "scene graphs in a .json file, a .jsonl file or a directory; or a VRD .mat file"
    )
    task: Literal["predicate", "relationship", "phrase", "predcls", "sgcls", "sgdet"] = flag(
        "relationship",
        "prefixes the metric names, and sets the defaults of --matching, --average and --k; "
        "predicate, relationship and phrase are the VRD tasks",
    )
    matching: Literal["exclusive", "shared"] | None = flag(
        None,
        "exclusive lets a prediction match only one ground-truth triplet "
        "(default: exclusive for the VRD tasks, else shared)",
    )
    average: Literal["pooled", "per-image"] | None = flag(
        None,
        "average over ground-truth triplets or over images "
        "(default: pooled for the VRD tasks, else per-image)",
    )
    k: PositiveInt | None = flag(
        None, "the maximum number of predicates per pair (default: all for the VRD tasks, else 1)"
    )
    at: tuple[PositiveInt, ...] = flag((50, 100), "the values of K in R@K")
    zero_shot: Path | None = flag(
        None, "for zero-shot recall: the prepared training split, or zeroShot.mat with gt.mat"
    )
    image_order: Path | None = flag(
        None, "imagePath.mat, to evaluate .mat predictions against a prepared split"
    )
    output: Path | None = flag(None, "a JSON file to write the report to")

    def __post_init__(self) -> None:
        if self.task not in _VRD_TASKS:
            self._set_defaults(k=1)

    @property
    def protocol(self) -> Protocol:
        is_vrd = self.task in _VRD_TASKS
        return Protocol(
            self.matching or ("exclusive" if is_vrd else "shared"),
            self.average or ("pooled" if is_vrd else "per-image"),
            phrase=self.task == "phrase",
        )


def score_file(**flags: Any) -> Report:
    """Evaluates ranked triplets from any system. An image without predictions has zero recall.

    Takes the fields of `RecallOptions`. Prints the report and returns it.
    """
    options = RecallOptions.of(**flags)
    input_paths = options.truth, options.predictions, options.zero_shot, options.image_order
    validate_output_file(options.output, Report, "--output", input_paths)
    recall = Recall(options.protocol, options.at)
    store = None if _is_matlab_file(options.truth) else Store(options.truth)
    inputs = (
        _iterate_matlab_inputs(options) if store is None else _iterate_split_inputs(options, store)
    )
    image_count = empty_count = truncated_count = 0
    for ground_truth, predictions, is_zero_shot in inputs:
        triplets = predictions.triplets
        if options.k:
            triplets = triplets.limit_per_pair(options.k)
        recall.update_state(ground_truth, triplets, is_zero_shot)
        image_count += 1
        if len(ground_truth.labels):
            required_count = _count_required_predictions(options, ground_truth, predictions)
            empty_count += not len(triplets.labels)
            truncated_count += 0 < len(triplets.labels) < required_count
    if not recall.triplet_count:
        raise InputError(f"--truth {options.truth} contains no relationship to evaluate.")
    protocol = f"k={options.k or 'all'}, {recall.describe_protocol()}."
    if empty_count:
        protocol += f" {empty_count:,} image(s) with ground truth have no predictions."
    if truncated_count:
        protocol += (
            f" {truncated_count:,} image(s) have truncated predictions: fewer than "
            f"{max(options.at)}, and fewer than their boxes allow."
        )
    metrics = recall.compute_metrics(f"{options.task}/")
    breakdown = Breakdown({}, {})  # gt.mat has no names.
    if store is not None:
        breakdown = compute_recall_breakdown(store.vocabulary, {options.task: recall}, {})
    report = Report(options.truth.name, image_count, protocol, metrics, {}, *breakdown)
    report.print_and_save(options.output)
    return report


def _count_required_predictions(
    options: RecallOptions, ground_truth: Triplets, predictions: files.ImagePredictions
) -> int:
    """Returns the length below which a ranking omits predictions that would have been scored."""
    pair_count = len(predictions.boxes) * (len(predictions.boxes) - 1)
    if options.task == "predicate":  # This task ranks only the related pairs.
        pair_count = len(ground_truth.limit_per_pair(1).labels)
    return min(max(options.at), pair_count * (options.k or 1))


def _is_matlab_file(path: Path) -> bool:
    return path.suffix.lower() == ".mat"


def _iterate_matlab_inputs(options: RecallOptions) -> Iterator[_ImageInputs]:
    """Pairs the predictions with the ground truth in `gt.mat`, by image index."""
    if not all(map(_is_matlab_file, (options.predictions, options.zero_shot or options.truth))):
        raise InputError(
            f"{options.truth} contains no image or class names, so --predictions and --zero-shot "
            "must be .mat files. For other formats, pass a prepared split as --truth."
        )
    ground_truths = files.read_matlab_ground_truth(options.truth)
    predictions = files.read_matlab_predictions(options.predictions)
    if len(predictions) != len(ground_truths):
        raise InputError(
            f"{options.predictions} has {len(predictions):,} images, but {options.truth} has "
            f"{len(ground_truths):,}."
        )
    zero_shot_masks = (
        files.read_matlab_zero_shot(options.zero_shot, ground_truths) if options.zero_shot else None
    )
    for index, ground_truth in enumerate(ground_truths):
        # This format has no image sizes, but an image is at least as large as its boxes.
        min_size = int(ground_truth.boxes.max(initial=0))
        if has_fractional_scale(predictions[index].boxes, (min_size, min_size)):
            raise InputError(
                f"{predictions[index].location}: the boxes look like fractions of the image size. "
                "Convert them to pixels."
            )
        yield ground_truth, predictions[index], zero_shot_masks[index] if zero_shot_masks else None


def _iterate_split_inputs(options: RecallOptions, store: Store) -> Iterator[_ImageInputs]:
    """Pairs the predictions with the ground truth in a prepared split, by image name."""
    train_counts = None
    if options.zero_shot:
        train_scenes = remap_scenes(Store(options.zero_shot), store.vocabulary)
        train_counts = count_triplets(train_scenes, store.vocabulary)

    def create_inputs(index: int, predictions: files.ImagePredictions) -> _ImageInputs:
        scene = store[index]
        _validate_coordinates(predictions, scene)
        ground_truth = Triplets.from_scene(scene)
        if train_counts is None:
            return ground_truth, predictions, None
        return ground_truth, predictions, compute_zero_shot_mask(train_counts, ground_truth.labels)

    remaining_indices = {scene.name: index for index, scene in enumerate(store)}
    name_index = NameIndex(list(remaining_indices), store.directory)
    for image_name, predictions in _read_named_predictions(options, store):
        scene_name = name_index.find(image_name)
        if scene_name is None:
            raise InputError(
                f"{options.predictions} contains the image {image_name}, which is not in "
                f"{store.directory}."
            )
        if scene_name not in remaining_indices:
            raise InputError(f"{options.predictions} contains the image {image_name} twice.")
        yield create_inputs(remaining_indices.pop(scene_name), predictions)
    if len(remaining_indices) == len(store):
        raise InputError(f"{options.predictions} contains no predictions.")
    for index in remaining_indices.values():
        yield create_inputs(index, _NO_PREDICTIONS)


def _validate_coordinates(predictions: files.ImagePredictions, scene: Scene) -> None:
    """Raises `InputError` if the predicted boxes are not in the pixels of the scene's image."""
    width, height = predictions.image_size or scene.size
    # VRD annotates a few rotated images in their stored frame, whereas `predict` rotates them.
    if scene.width and sorted((width, height)) != sorted(scene.size):
        raise InputError(
            f"{predictions.location} is for a {width}x{height} image, but the ground truth of "
            f"{scene.name} is for {scene.width}x{scene.height}."
        )
    validate_box_scale(predictions.boxes, (width, height), predictions.location)


def _read_named_predictions(
    options: RecallOptions, store: Store
) -> Iterator[tuple[str, files.ImagePredictions]]:
    if not _is_matlab_file(options.predictions):
        return files.read_scene_graphs(options.predictions, store.vocabulary)
    if not options.image_order:
        raise InputError(
            f"{options.predictions} contains no image names. List them with --image-order."
        )
    image_names = read_image_order(options.image_order)
    predictions = files.read_matlab_predictions(options.predictions)
    if len(image_names) != len(predictions):
        raise InputError(
            f"{options.image_order} has {len(image_names):,} images, but {options.predictions} "
            f"has {len(predictions):,}."
        )
    return ((name, record) for name, record in zip(image_names, predictions, strict=True) if name)
