"""The evaluation loop, for the `evaluate` command and for validation during training."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from data.common.files import is_stream, validate_output_file, validate_output_image
from data.common.flags import format_flag_name
from data.common.parallel import map_with_prefetch, track_progress
from data.errors import InputError
from data.image_keys import compute_image_keys, count_shared_images
from data.scene import Scene
from data.store import Store
from visrel.cache import FeatureCache
from visrel.inference.evaluation_options import EvaluateOptions
from visrel.metrics.error_report.page import write_error_report
from visrel.metrics.evaluator import Evaluator
from visrel.metrics.report import Report
from visrel.model_definition import ModelDefinition
from visrel.options import TrainOptions
from visrel.run_folder import RunDirectory, load_run


def evaluate(definition: ModelDefinition[Any], options: EvaluateOptions) -> Report:
    """Evaluates the run `options.model_checkpoint` on `options.data_dir`, and prints the report."""
    validate_output_file(options.output, Report, "--output")
    _validate_report_path(options)
    store = Store(options.data_dir)
    run = load_run(definition, options.model_checkpoint, options.precision)
    assert run.checkpoint_path
    run_directory = RunDirectory(run.checkpoint_path.parent)
    is_training_split = run_directory.read_manifest().is_training_split(store)
    if not is_training_split:
        _require_unseen_images(store, run_directory)
    if options.cache:
        run = dataclasses.replace(run, cache=FeatureCache(options.cache_dir))
    predicate_count = len(store.vocabulary.predicates)
    if run.options.is_open_vocabulary:
        store = store.select_predicates(run.vocabulary.predicates)
    else:
        store = store.remap_labels(run.vocabulary)
    require_ground_truth(store, run.options)
    evaluator = definition.create_evaluator(run, store, options, is_validation=False)
    evaluator.needs_error_analyses = options.report is not None
    report = run_evaluation_loop(evaluator, store)
    per_class, per_predicate = evaluator.compute_breakdown()
    report = dataclasses.replace(report, per_class=per_class, per_predicate=per_predicate)
    if run.options.is_open_vocabulary and run.options.predicts_relationships:
        protocol = (
            f"{report.protocol} Only the {len(store.vocabulary.predicates)} of the split's "
            f"{predicate_count} predicates that the run knows are scored."
        )
        report = dataclasses.replace(report, protocol=protocol)
    if run.options.is_open_vocabulary and run.is_quantized and store.has_images:
        protocol = f"{report.protocol} OWL-ViT's image encoder computes in int8."
        report = dataclasses.replace(report, protocol=protocol)
    if is_training_split:
        protocol = f"Not held out: this is the run's training split. {report.protocol}"
        report = dataclasses.replace(report, protocol=protocol)
    report.print_and_save(options.output)
    if options.report:
        title = f"{definition.name} ({run_directory.path.resolve().name})"
        write_error_report(options.report, title, report, evaluator.get_error_analyses(), store)
    return report


def _validate_report_path(options: EvaluateOptions) -> None:
    path = options.report
    if path is None or is_stream(path):
        return
    if path.is_dir():
        raise InputError(f"--report {path} is a directory. Specify a file path.")
    for name, value in vars(options).items():
        if name != "report" and isinstance(value, Path) and value.resolve() == path.resolve():
            raise InputError(f"--report and {format_flag_name(name)} are both {path}.")
    validate_output_image(path, "--report")


def _require_unseen_images(store: Store, run_directory: RunDirectory) -> None:
    learned_keys = run_directory.read_image_keys()
    if len(learned_keys) and (
        shared_count := count_shared_images(compute_image_keys([store]), learned_keys)
    ):
        raise InputError(
            f"{shared_count:,} of the {len(store):,} images in {store.directory} are among those "
            f"that {run_directory.path} learned from, so its scores would be too high. Prepare a "
            "split without them."
        )


def run_evaluation_loop[InputsT](evaluator: Evaluator[InputsT], store: Store) -> Report:
    """Passes the scenes of `store` to `evaluator` in order, while threads load later images."""
    evaluator.reset_state()
    indices = [index for index, scene in enumerate(store) if evaluator.is_evaluated(scene)]
    loaded = map_with_prefetch(evaluator.load_inputs, indices)
    for index, inputs in zip(
        indices, track_progress(loaded, "Evaluating", len(indices)), strict=True
    ):
        evaluator.update_state(index, store[index], inputs)
    return Report(store.split, len(store), *evaluator.compute_metrics())


def has_ground_truth(scenes: Iterable[Scene], options: TrainOptions) -> bool:
    """Returns whether `scenes` have an annotation of the type that the model predicts."""
    is_relational = options.predicts_relationships
    return any(len(scene.relations if is_relational else scene.boxes) for scene in scenes)


def require_ground_truth(store: Store, options: TrainOptions) -> None:
    if not has_ground_truth(store, options):
        annotation_type = "relationship" if options.predicts_relationships else "box"
        raise InputError(
            f"There is no {annotation_type} to score in {store.directory} ({store.split})."
        )
