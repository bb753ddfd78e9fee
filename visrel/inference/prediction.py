"""The `predict` command: runs a predictor on image files, and writes its results."""

import dataclasses
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from data import images
from data.common import files
from data.common.parallel import map_with_prefetch, track_progress
from data.common.text import report_missing_fonts
from data.errors import InputError, format_truncated_list
from visrel.inference.combined_outputs import create_combined_outputs
from visrel.inference.inputs import decode_image_file
from visrel.inference.journal import Journal, JournalEntry
from visrel.inference.options import PredictOptions
from visrel.inference.result_files import RESULT_SUFFIX, ResultDirectory
from visrel.model_definition import ModelDefinition
from visrel.results import InputImage, JsonObject, Prediction, escape_controls
from visrel.run_folder import load_run

_NON_INPUT_FLAGS = "images", "output_dir", "coco_output", "label_studio_output", "label_studio_root"


def predict(
    definition: ModelDefinition[Any], options: PredictOptions, print_tables: bool = False
) -> list[JsonObject]:
    """Returns one record per image. An invalid image raises `InputError` after the others.

    With `print_tables`, each result is printed as a table instead of JSON, and a scene graph's
    node-and-edge diagram is written too.
    """
    result_names = find_images(options.images)
    input_paths = _list_input_paths(definition, options)
    outputs = create_combined_outputs(options, list(result_names), input_paths)
    results = journal = None
    if options.output_dir:
        results = ResultDirectory(options.output_dir, result_names, options.pictures, print_tables)
        results.validate(input_paths)
    output_paths = [output.path for output in outputs]
    directories = (path.resolve().parent for path in output_paths if not files.is_stream(path))
    if journal_directory := options.output_dir or next(directories, None):
        journal = Journal(journal_directory, options, (output_paths, print_tables), input_paths)

    run = load_run(definition, options.model_checkpoint, options.precision)
    predictor = definition.build_predictor(run, options, list(map(str, result_names)))
    records, errors = _predict_images(predictor, list(result_names), results, journal, print_tables)
    if records:
        for output in outputs:
            output.write_records(records, run.vocabulary)
    if journal:
        journal.delete()
    if results and records:
        if options.pictures:
            report_missing_fonts(
                json.dumps(record | {"image": ""}, ensure_ascii=False) for record in records
            )
        print(f"Wrote results for {len(records):,} image(s) to {results.path}")
    if errors:
        suffix = f" ({len(errors) - 1:,} more images also failed.)" if errors[1:] else ""
        raise InputError(f"{errors[0]}{suffix}")
    return records


def _list_input_paths(definition: ModelDefinition[Any], options: PredictOptions) -> list[Path]:
    """Returns the run, and the existing paths in all flags other than the images and outputs."""
    run_path = definition.options.resolve_run_path(options.model_checkpoint)
    paths = [run_path.parent if run_path.is_file() else run_path]
    for name, value in dataclasses.asdict(options).items():
        if name not in _NON_INPUT_FLAGS:
            values = value if isinstance(value, tuple) else [value]
            paths += [Path(entry) for entry in values if entry and isinstance(entry, str | Path)]
    return [path for path in paths if path.exists()]


def find_images(paths: Sequence[Path]) -> dict[Path, str]:
    """Expands directories, and maps each image path to a unique base name for its result files."""
    relative_paths: dict[Path, Path] = {}
    for path in paths:
        if path.is_dir():
            relative_paths |= {file: file.relative_to(path) for file in _list_directory(path)}
        elif path.exists():
            relative_paths[path] = Path(path.name)
        else:
            raise InputError(f"{path} does not exist.")
    if not relative_paths:
        raise InputError("Give at least one image file or directory.")
    stem_counts = Counter(str(path.with_suffix("")).lower() for path in relative_paths.values())
    result_names: dict[Path, str] = {}
    used_names: set[str] = set()
    for path, relative_path in relative_paths.items():
        name = str(relative_path.with_suffix(""))
        if stem_counts[name.lower()] > 1:
            name = str(relative_path)
        while name.lower() in used_names:
            name += f"-{len(result_names) + 1}"
        result_names[path] = name
        used_names.add(name.lower())
    return result_names


def _list_directory(directory: Path) -> list[Path]:
    """Returns the images that are not results, and reports those in unsupported formats."""
    unsupported_suffixes = images.UNSUPPORTED_IMAGE_SUFFIXES
    paths, skipped_names = [], []
    for path in images.list_images(directory, images.IMAGE_SUFFIXES | unsupported_suffixes):
        if path.suffix.lower() in unsupported_suffixes:
            skipped_names.append(escape_controls(path.name))
        elif not path.stem.endswith(RESULT_SUFFIX):
            paths.append(path)
    notice = (
        f"Skipped {len(skipped_names):,} image(s) in unsupported formats in {directory}: "
        f"{format_truncated_list(skipped_names)}."
    )
    if not paths:
        raise InputError(notice if skipped_names else f"There are no images in {directory}.")
    if skipped_names:
        print(notice, file=sys.stderr)
    return paths


def _predict_images(
    predictor: Callable[[InputImage], Prediction],
    paths: list[Path],
    results: ResultDirectory | None,
    journal: Journal | None,
    print_tables: bool,
) -> tuple[list[JsonObject], list[str]]:
    """Decodes, predicts and draws concurrently. Returns the records and the error messages."""
    records: list[JsonObject] = []
    errors: list[str] = []

    def load_image_or_entry(path: Path) -> tuple[str, InputImage | JournalEntry | InputError]:
        """Returns the journal key, with the image, its finished result, or the error."""
        try:
            encoded = files.read_bytes(path)
            key = journal.compute_key(path, encoded) if journal else ""
            entry = journal.find_entry(key) if journal else None
            if entry and (not results or results.has_result(path, entry.record)):
                return key, entry
            return key, decode_image_file(encoded, path)
        except InputError as error:
            return "", error

    def publish_entry(entry: JournalEntry) -> None:
        records.append(entry.record)
        if print_tables or not results:
            tqdm.write(entry.table or json.dumps(entry.record))
            sys.stdout.flush()

    def generate_predictions() -> Iterator[tuple[Path, str, JournalEntry, Prediction]]:
        loaded = track_progress(
            map_with_prefetch(load_image_or_entry, paths), "Predicting", len(paths)
        )
        for path, (key, content) in zip(paths, loaded, strict=True):
            if isinstance(content, JournalEntry):
                publish_entry(content)
                continue
            if isinstance(content, InputError):
                errors.append(str(content))
                continue
            try:
                prediction = predictor(content)
            except InputError as error:
                errors.append(str(error))
                continue
            record = prediction.to_dict()
            if results:
                # A conflict ends this job, so that two jobs do not each write half of the files.
                results.write_record(path, record)
            table = f"{escape_controls(str(path))}\n{prediction}\n" if print_tables else ""
            publish_entry(entry := JournalEntry(record, table))
            yield path, key, entry, prediction

    def finish_image(result: tuple[Path, str, JournalEntry, Prediction]) -> None:
        path, key, entry, prediction = result
        if results:
            results.write_visualizations(path, prediction)
        if journal:
            journal.add_entry(key, entry)

    for _ in map_with_prefetch(finish_image, generate_predictions()):
        pass
    return records, errors
