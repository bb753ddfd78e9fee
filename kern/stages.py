"""Trains a detector, PredCls, SGCls and SGDet in order, each from the previous stage's weights."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from data.common.flags import format_flag_name
from data.errors import InputError, format_truncated_list
from kern.config import Options
from kern.paper import PAPER
from kern.stage_selection import STAGES_DIRECTORY
from visrel.detector import config as detector_config
from visrel.detector.config import ARCHITECTURE_FLAGS, RegionOptions
from visrel.detector.paper import PAPER as DETECTOR
from visrel.model_definition import ModelDefinition, Run
from visrel.options import STORED_PATH
from visrel.run_folder import RunDirectory, find_checkpoint
from visrel.training import loop
from visrel.training.building import open_inputs
from visrel.training.callbacks import History, read_history
from visrel.training.resuming import (
    OVERWRITE_ADVICE,
    build_manifest,
    has_completed_epochs,
    is_resumable,
)
from visrel.training.splits import collect_image_keys, open_splits
from visrel.training.transfer import resolve_source_runs, transfer_weights

_FORWARDED_FLAGS = (
    *("data_dir", "train_data_dir", "val_data_dir", "val_percent", "overwrite"),
    *(
        "devices",
        "cache",
        "cache_dir",
        "log_images",
        "log_steps",
        "log_val_loss",
        "seed",
        "precision",
    ),
)


class _Stage(NamedTuple):
    name: str
    definition: ModelDefinition[Any]
    options: Any

    @property
    def directory(self) -> RunDirectory:
        return RunDirectory(self.options.save_dir)


def train_in_stages(options: Options, explicit_flags: Collection[str]) -> History:
    """Trains every stage. Each earlier stage is a separate run in `save_dir/stages`.

    Args:
        explicit_flags: the names of the flags that the user set, directly or in a flag file.
    """
    if not options.save_dir:
        raise InputError("--save-dir is required.")
    stages = _plan_stages(resolve_source_runs(options), options.save_dir, explicit_flags)
    with loop.lock_run(options):
        pending_stages = stages if options.overwrite else _find_pending_stages(stages)
        if len(pending_stages) > 1:
            _validate_later_stages(pending_stages)
        # Once these are discarded, an interrupted --overwrite resumes like any other run.
        obsolete_runs = _list_obsolete_runs(stages) if options.overwrite else []
        for stage in stages:
            print(f"Stage: {stage.name}")
            history = loop.train(stage.definition, stage.options, obsolete_runs)
            obsolete_runs = []
    return history


def resolve_last_stage(options: Options) -> Options:
    """Returns the options for training only `options.mode`, from a detector that exists."""
    options = resolve_source_runs(replace(options, predcls_epochs=0, sgcls_epochs=0))
    if detector_path := _find_existing_detector(options, ()):
        detector_options = _read_detector_options(options, detector_path)
        return _inherit_detector(options, detector_options, detector_path, ())
    if options.detector:
        raise InputError(
            f"These options need a trained detector, but {options.detector!r} is not a run "
            "directory. Train one with visrel.detector, and pass detector=RUN."
        )
    _require_box_classifier(options)
    return options


def _require_box_classifier(options: Options) -> None:
    if options.mode == "sgcls" and not options.can_classify_boxes:
        raise InputError("--mode sgcls with --no-use-ggnn-obj requires --detector.")


def _plan_stages(
    options: Options, save_directory: Path, explicit_flags: Collection[str]
) -> list[_Stage]:
    """Returns the stages in order, with validated options. Writes nothing."""
    stages_directory = save_directory / STAGES_DIRECTORY
    if "epochs" not in explicit_flags:
        options = replace(options, epochs=options.stage_epochs.get(options.mode) or options.epochs)
    stages = []
    if detector_path := _find_existing_detector(options, explicit_flags):
        detector_options = _read_detector_options(options, detector_path)
        options = _inherit_detector(options, detector_options, detector_path, explicit_flags)
    elif options.detector:
        detector_path = stages_directory / "detector"
        detector_options = _create_detector_options(options, detector_path, explicit_flags)
        stages.append(_Stage("detector", DETECTOR, detector_options))
        options = _inherit_detector(options, detector_options, detector_path, explicit_flags)
    _require_box_classifier(options)
    for mode, epochs in options.earlier_stages.items():
        path = stages_directory / mode
        stage_options = replace(
            options, mode=mode, epochs=epochs, save_dir=path, predcls_epochs=0, sgcls_epochs=0
        )
        stages.append(_Stage(mode, PAPER, stage_options))
        options = replace(options, init_from=path, frozen_from=None)
    return [*stages, _Stage(options.mode, PAPER, options)]


def _find_pending_stages(stages: list[_Stage]) -> list[_Stage]:
    """Returns the stages from the first one that has epochs left to train.

    Raises:
        InputError: if a stage cannot resume, or if training one would invalidate a later one.
    """
    while stages and _is_finished(stages[0]):
        stages = stages[1:]
    for stage in stages[1:]:
        if has_completed_epochs(stage.directory):
            raise InputError(
                f"{stage.directory.path} contains a run that training the {stages[0].name} stage "
                f"would invalidate. {OVERWRITE_ADVICE}"
            )
    return stages


def _is_finished(stage: _Stage) -> bool:
    if not has_completed_epochs(stage.directory):
        return False
    manifest = build_manifest(stage.definition, *open_inputs(stage.options))
    return (
        is_resumable(stage.directory, stage.definition, manifest)
        and len(read_history(stage.directory, stage.options)) >= stage.options.epochs
    )


def _validate_later_stages(stages: list[_Stage]) -> None:
    """Raises the input errors of `stages[1:]` before `stages[0]` writes anything."""
    first_stage, next_stage = stages[:2]
    if first_stage.definition is PAPER:
        return  # KERN's stages have the same inputs, so the first one validates them for all.
    options, train_split, val_split = open_inputs(next_stage.options)
    # The detector is the last source of weights, and does not exist yet.
    options = replace(
        options, init_from=options.frozen_from and options.init_from, frozen_from=None
    )
    collect_image_keys(options, train_split, val_split)
    priors = PAPER.count_priors(options, train_split)
    if options.init_from:
        run = Run(options, train_split.vocabulary, priors, PAPER.build_model(options, priors))
        transfer_weights(options.init_from, PAPER, run)


def _list_obsolete_runs(stages: list[_Stage]) -> list[RunDirectory]:
    """Returns the runs that --overwrite deletes, except those that a stage starts from."""
    root = stages[-1].directory.path
    has_new_detector = stages[0].definition is DETECTOR
    sources = stages[has_new_detector].options.source_runs
    source_paths = {
        find_checkpoint(source)[0].path.resolve()
        for source in sources
        if not (has_new_detector and source == stages[0].directory.path)
    }
    stage_names = "sgcls", "predcls", "detector"
    paths = root, *(root / STAGES_DIRECTORY / name for name in stage_names)
    return [RunDirectory(path) for path in paths if path.resolve() not in source_paths]


def _find_existing_detector(options: Options, explicit_flags: Collection[str]) -> Path | None:
    """Returns the run that contains a trained detector: --detector, or else --init-from."""
    if options.detector and RunDirectory(Path(options.detector)).manifest.exists():
        return Path(options.detector)
    if options.init_from and "detector" not in explicit_flags and _has_detector(options.init_from):
        return options.init_from
    return None


def _has_detector(run_path: Path) -> bool:
    manifest = find_checkpoint(run_path)[1]
    return manifest.paper == DETECTOR.name or bool(manifest.options.get("detector"))


def _create_detector_options(
    options: Options, save_directory: Path, explicit_flags: Collection[str]
) -> RegionOptions:
    recipes = detector_config.Options.list_recipes()
    if options.detector not in recipes and not Path(options.detector or "").is_file():
        raise InputError(
            f"--detector {options.detector} is neither a run directory nor one of the detector's "
            f"recipes: {', '.join(recipes)}."
        )
    names = *_FORWARDED_FLAGS, *(name for name in ARCHITECTURE_FLAGS if name in explicit_flags)
    flags = {name: getattr(options, name) for name in names}
    return detector_config.Options.of(recipe=options.detector, save_dir=save_directory, **flags)


def _read_detector_options(options: Options, detector_path: Path) -> RegionOptions:
    """Returns the options of a trained detector, which must know every class of the data."""
    if not _has_detector(detector_path):
        raise InputError(f"{detector_path} contains no detector.")
    run_directory, manifest, _ = find_checkpoint(detector_path)
    if manifest.paper == DETECTOR.name and run_directory.architecture.exists():
        raise InputError(f"KERN cannot use {detector_path}, whose variant changes the network.")
    class_names = open_splits(options)[0].vocabulary.objects
    detector_classes = manifest.vocabulary.objects
    if missing_names := [name for name in class_names if detector_classes.find_id(name) is None]:
        raise InputError(
            f"The detector in {detector_path} lacks {format_truncated_list(missing_names)}. Set "
            "--detector to another run directory, or to a recipe to train a new detector."
        )
    options_type: type[RegionOptions] = (
        DETECTOR.options if manifest.paper == DETECTOR.name else Options
    )
    return run_directory.read_options(options_type)


def _inherit_detector(
    options: Options,
    detector_options: RegionOptions,
    detector_path: Path,
    explicit_flags: Collection[str],
) -> Options:
    """Returns `options` with the `ARCHITECTURE_FLAGS` and initial weights of a detector."""
    shape_flags = {name: getattr(detector_options, name) for name in ARCHITECTURE_FLAGS}
    for name, value in shape_flags.items():
        if name in explicit_flags and value != getattr(options, name):
            raise InputError(
                f"The detector in {detector_path} has {format_flag_name(name)} {value}."
            )
    is_recipe_name = options.detector in detector_config.Options.list_recipes()
    return replace(
        options,
        detector=options.detector if is_recipe_name else STORED_PATH,
        init_from=options.init_from or detector_path,
        frozen_from=detector_path if options.init_from not in (None, detector_path) else None,
        **shape_flags,
    )
