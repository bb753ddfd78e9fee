"""Fine-tunes the detector's adapter, and then the predicate network, in the shared training loop.

Both stages select their best epoch by the score of the entire pipeline, and keep their initial
weights unless an epoch exceeds it. The second stage starts from the best pipeline of the first, so
the result is either better than the starting weights or identical to them.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import keras
import numpy as np

from data.common.flags import REQUIRED, flag
from data.errors import InputError
from data.sequence import Arrays
from data.store import Store
from dsr.config import Options
from dsr.finetuning import initialization
from dsr.finetuning.negatives import StoreWithFalsePositives
from dsr.finetuning.options import FinetuneOptions, FinetuneResult
from dsr.finetuning.validation import METRIC, RelationshipEvaluator
from dsr.paper import PAPER
from visrel.detector.box_sources import get_own_detector
from visrel.detector.owlvit import config as adapter_config
from visrel.detector.owlvit.paper import PAPER as ADAPTER
from visrel.detector.owlvit.scorer import assign_adapter_weights, get_adapter_hidden_dim
from visrel.inference import readable
from visrel.inference.evaluation import require_ground_truth
from visrel.model_definition import ModelDefinition, Run, TrainingTask
from visrel.options import TrainOptions
from visrel.run_folder import RunDirectory, load_run
from visrel.training import loop
from visrel.training.building import open_inputs
from visrel.training.callbacks import get_initial_record, read_best_record, read_history
from visrel.training.resuming import OVERWRITE_ADVICE, has_completed_epochs

_DETECTOR_DIRECTORY = Path("stages", "detector")
_FORWARDED_FLAGS = (
    *("data_dir", "overwrite", "val_percent", "batch_size"),
    *("seed", "devices", "cache", "cache_dir"),
)


@dataclass(frozen=True, kw_only=True)
class _AdapterOptions(adapter_config.Options):
    """Adds no stored flag, so the stage is an ordinary adapter run."""

    predicts_relationships: ClassVar = True

    source_checkpoint: Path = flag(REQUIRED, "the source of the initial weights", local=True)

    @property
    def monitored_metrics(self) -> tuple[str, ...]:
        return (METRIC,)

    @property
    def extra_input_runs(self) -> tuple[Path, ...]:
        return (self.source_checkpoint,)


@dataclass(frozen=True, kw_only=True)
class _PredicateOptions(Options):
    """Adds no stored flag, so the result is an ordinary DSR run."""

    @property
    def monitored_metrics(self) -> tuple[str, ...]:
        return (METRIC,)


def train_stages(options: FinetuneOptions) -> FinetuneResult:
    """Trains or resumes both stages. The first is a separate run inside `options.save_dir`."""
    source = load_source_run(options)
    predicate_options, train_split, val_split = open_inputs(
        create_predicate_options(options, source)
    )
    require_ground_truth(train_split, predicate_options)
    train_split.require_images()
    val_split.require_images()
    adapter_options = _create_adapter_options(options, source)
    run_directory = RunDirectory(options.save_dir)
    adapter_directory = RunDirectory(options.save_dir / _DETECTOR_DIRECTORY)

    with loop.lock_run(predicate_options):
        if not options.overwrite and has_completed_epochs(run_directory):
            _require_finished_adapter(adapter_directory, adapter_options, options.save_dir)
        start = initialization.create_starting_run(
            source, predicate_options, train_split, options.from_scratch
        )
        if not options.from_scratch:
            predicates = source.vocabulary.predicates, start.vocabulary.predicates
            print(initialization.describe_matches(*predicates))
        print("Stage: detector")
        loop.train(
            ADAPTER if options.from_scratch else _define_adapter_stage(start),
            adapter_options,
            # Once it is discarded, an interrupted --overwrite resumes like any other run.
            obsolete_runs=[run_directory] if options.overwrite else [],
        )
        print("Stage: predicates")
        loop.train(_define_predicate_stage(start), predicate_options)
        initial_record = get_initial_record(
            read_history(run_directory, predicate_options)
            if options.from_scratch
            else read_history(adapter_directory, adapter_options)
        )
        assert initial_record
        best_record = read_best_record(run_directory)
    result = FinetuneResult(initial_record["val"][METRIC], best_record["val"][METRIC])
    print(_format_result(result, val_split))
    return result


def load_source_run(options: FinetuneOptions) -> Run[Options]:
    source = load_run(PAPER, options.model_checkpoint)
    assert source.checkpoint_path
    if not source.options.is_open_vocabulary:
        raise InputError(
            f"--model-checkpoint {options.model_checkpoint} was trained without --open-vocabulary, "
            "so it has no detector to fine-tune. Use `dsr.train --init-from` for it."
        )
    if source.checkpoint_path.parent.resolve() == options.save_dir.resolve():
        raise InputError(
            f"--save-dir {options.save_dir} contains --model-checkpoint. Choose another --save-dir."
        )
    return source


def _get_shared_flags(options: FinetuneOptions) -> dict[str, Any]:
    flags = {name: getattr(options, name) for name in _FORWARDED_FLAGS}
    flags |= {"validate_initial": True, "log_val_loss": False}
    return flags | {"opt": "adam", "lr_schedule": "cosine"}


def create_predicate_options(options: FinetuneOptions, source: Run[Options]) -> Options:
    """Returns the options of the second stage. The architecture is that of `source`."""
    flags = source.options.serialize_options() | _get_shared_flags(options)
    flags |= {
        "save_dir": options.save_dir,
        "adapter": options.save_dir / _DETECTOR_DIRECTORY,
        "epochs": options.epochs,
        "lr": options.lr,
        "shuffle": True,
        "extra_splits": 0,
        # A user's predicate may depend on the horizontal direction, whatever its name is.
        "mirror": False,
    }
    return _PredicateOptions.of(**flags)


def _create_adapter_options(
    options: FinetuneOptions, source: Run[Options]
) -> adapter_config.Options:
    flags = _get_shared_flags(options) | {
        "save_dir": options.save_dir / _DETECTOR_DIRECTORY,
        "epochs": options.detector_epochs,
        "lr": options.detector_lr,
        "hidden_dim": get_adapter_hidden_dim(source.priors),
        "precision": source.options.precision,
    }
    if options.from_scratch:
        # Recall with a random predicate network cannot select an epoch, so the adapter's mAP does.
        return adapter_config.Options.of(**flags)
    return _AdapterOptions.of(**flags, source_checkpoint=source.checkpoint_path)


def _require_finished_adapter(
    adapter_directory: RunDirectory, adapter_options: TrainOptions, save_directory: Path
) -> None:
    """Rejects an existing run in `save_directory` that another adapter would invalidate."""
    if not has_completed_epochs(adapter_directory):
        raise InputError(
            f"{save_directory} contains a run without {_DETECTOR_DIRECTORY}, which fine-tuning "
            f"cannot resume. {OVERWRITE_ADVICE}"
        )
    epoch_count = len(read_history(adapter_directory, adapter_options))
    if epoch_count != adapter_options.epochs:
        raise InputError(
            f"{save_directory} contains a run with --detector-epochs {epoch_count}. "
            f"{OVERWRITE_ADVICE}"
        )


def _define_adapter_stage(start: Run[Options]) -> ModelDefinition[Any]:
    def build_model(options: adapter_config.Options, priors: Arrays | None) -> keras.Model:
        model = ADAPTER.build_model(options, priors)
        assign_adapter_weights(model, start.priors)
        return model

    return dataclasses.replace(
        ADAPTER,
        build_model=build_model,
        create_evaluator=lambda run, store, *_, **__: RelationshipEvaluator(start, store, run),
    )


def _define_predicate_stage(start: Run[Options]) -> ModelDefinition[Any]:
    def build_model(options: Options, priors: Arrays | None) -> keras.Model:
        model = PAPER.build_model(options, priors)
        model.set_weights(start.model.get_weights())
        return model

    def count_priors(options: Options, train_split: Store) -> Arrays:
        min_score = np.array(readable.FINETUNED_MIN_EDGE_SCORE)
        return PAPER.count_priors(options, train_split) | {readable.MIN_EDGE_SCORE_KEY: min_score}

    def build_training_task(run: Run[Options], store: Store) -> TrainingTask:
        detector = get_own_detector(run, store.vocabulary.objects)
        assert detector
        return PAPER.build_training_task(run, StoreWithFalsePositives(store, detector, run.cache))

    return dataclasses.replace(
        PAPER,
        build_model=build_model,
        count_priors=count_priors,
        build_training_task=build_training_task,
        create_evaluator=lambda run, store, *_, **__: RelationshipEvaluator(run, store),
    )


def _format_result(result: FinetuneResult, val_split: Store) -> str:
    text = (
        f"{METRIC} with one predicate per pair, on {len(val_split):,} images ({val_split.split}): "
        f"{result.before:.4f} before, {result.after:.4f} after."
    )
    if result.after > result.before:
        return text
    return f"{text}\nNo epoch improved the score, so the run has the starting weights."
