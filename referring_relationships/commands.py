"""Command implementations, which also accept the released code's checkpoints and datasets."""

import dataclasses
import itertools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from data.common.files import validate_output_file
from data.formats.names import read_names
from data.store import Store
from data.vocabulary import LabelMap, Vocabulary
from referring_relationships.config import (
    EvaluateOptions,
    ExportOptions,
    LocatorOptions,
    Options,
    PredictOptions,
    ReleasedFileOptions,
)
from referring_relationships.locator import Locator
from referring_relationships.paper import PAPER
from referring_relationships.released import checkpoints, datasets
from visrel.inference import evaluation
from visrel.metrics.report import Report
from visrel.run_folder import find_checkpoint, load_run
from visrel.training import loop
from visrel.training.callbacks import History
from visrel.training.splits import open_splits

_Breakdown = dict[Literal["subject", "predicate", "object"], dict[str, dict[str, float]]]
_BACKBONE_FLAGS = "cnn", "feat_map_layer", "released_backbone", "released_width"


def _resolve_vocabulary(
    file_options: ReleasedFileOptions, model_options: Options, fallback: Vocabulary | None
) -> Vocabulary:
    """Takes names from `--objects` and `--predicates`, else `fallback`, else the ids as strings."""

    def resolve_labels(path: Path | None, index: int, count: int, label_type: str) -> LabelMap:
        if path:
            return read_names(path, label_type)
        return fallback[index] if fallback else LabelMap(map(str, range(count)), label_type)

    return Vocabulary(
        resolve_labels(file_options.objects, 0, model_options.num_objects, "class"),
        resolve_labels(file_options.predicates, 1, model_options.num_predicates, "predicate"),
    )


@contextmanager
def open_as_run(
    path: Path | None,
    file_options: ReleasedFileOptions,
    fallback_vocabulary: Vocabulary | None = None,
) -> Iterator[Path]:
    """Yields a temporary run directory if `path` is a released checkpoint, and otherwise `path`."""
    if not (path and checkpoints.is_released(path)):
        yield Options.resolve_run_path(path)
        return
    model_options = checkpoints.read_options(path)
    vocabulary = _resolve_vocabulary(file_options, model_options, fallback_vocabulary)
    with tempfile.TemporaryDirectory() as directory:
        checkpoints.write_run(path, vocabulary, Path(directory))
        yield Path(directory)


@contextmanager
def resolve_model_checkpoint[T: (ExportOptions, PredictOptions)](options: T) -> Iterator[T]:
    """Yields `options` with `model_checkpoint` replaced by the result of `open_as_run`."""
    with open_as_run(options.model_checkpoint, options) as run_path:
        yield dataclasses.replace(options, model_checkpoint=run_path)


def load_locator(options: LocatorOptions) -> Locator:
    with open_as_run(options.model_checkpoint, options) as run_path:
        locator = Locator(load_run(PAPER, run_path, options.precision))
    locator.load_weights()
    return locator


def evaluate_model(options: EvaluateOptions) -> Report:
    validate_output_file(options.breakdown, _Breakdown, "--breakdown")
    split_path = options.data_dir
    split_vocabulary = None if datasets.is_released(split_path) else Store(split_path).vocabulary
    with open_as_run(options.model_checkpoint, options, split_vocabulary) as run_path:
        if not split_vocabulary:
            run_directory, manifest, _ = find_checkpoint(run_path)
            model_options = run_directory.read_options(Options)
            vocabulary = _resolve_vocabulary(options, model_options, manifest.vocabulary)
            split_path = datasets.convert_to_split(
                split_path, vocabulary, model_options.heatmap_size, options.cache_dir
            )
        return evaluation.evaluate(
            PAPER, dataclasses.replace(options, model_checkpoint=run_path, data_dir=split_path)
        )


def train_model(flags: dict[str, Any]) -> History:
    flags = Options.expand_flag_files(flags)
    initial_checkpoint = Path(flags.get("init_from") or "")
    if checkpoints.is_released(initial_checkpoint):
        saved_options = checkpoints.read_options(initial_checkpoint)
        flags = flags | {name: getattr(saved_options, name) for name in _BACKBONE_FLAGS}
    options = _convert_released_splits(Options.of(**flags))
    if options.use_models_dir and options.models_dir:
        candidates = (options.models_dir / str(number) for number in itertools.count())
        save_directory = next(path for path in candidates if not path.exists())
        options = dataclasses.replace(options, save_dir=save_directory)
    with open_as_run(initial_checkpoint, options, open_splits(options)[0].vocabulary) as source:
        history = loop.train(
            PAPER, dataclasses.replace(options, init_from=options.init_from and source)
        )
    if options.test_data_dir:
        evaluate_model(
            EvaluateOptions.of(
                model_checkpoint=options.save_dir,
                data_dir=options.test_data_dir,
                cache_dir=options.cache_dir,
            )
        )
    return history


def _convert_released_splits(options: Options) -> Options:
    """Returns `options` with each released dataset replaced by its converted split."""
    replacements = {}
    for split in ("train", "val"):
        field_name = f"{split}_data_dir"
        directory = getattr(options, field_name) or (options.data_dir and options.data_dir / split)
        if directory and datasets.is_released(directory):
            replacements[field_name] = datasets.convert_to_split(
                directory,
                _resolve_vocabulary(options, options, None),
                options.heatmap_size,
                options.cache_dir,
            )
    return dataclasses.replace(options, **replacements)  # type: ignore[arg-type]
