"""Trains any model definition with Keras's `fit` under MirroredStrategy."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from data.common.files import lock_directory
from data.errors import InputError
from data.sequence import BatchSequence
from data.store import Store
from visrel import checkpoint
from visrel.cache import FeatureCache
from visrel.layers.core import Tensor
from visrel.model_definition import ModelDefinition, Run, TrainingTask
from visrel.options import TrainOptions
from visrel.run_folder import RunDirectory
from visrel.startup import require_default_keras_config
from visrel.training.building import (
    build_initial_model,
    build_task,
    open_inputs,
    transfer_source_weights,
)
from visrel.training.callbacks import (
    History,
    TrainingProgressCallback,
    ValidationCheckpointCallback,
    read_history,
)
from visrel.training.compiling import OptimizerSpec, WeightedSum
from visrel.training.devices import Devices
from visrel.training.resuming import build_manifest, is_resumable
from visrel.training.splits import MONITORED_SPLIT, collect_image_keys
from visrel.training.summaries import IMAGE_COUNT_KEY, StepSummaryCallback, SummaryWriters
from visrel.variants import get_variant

_LOCKED_PATHS: ContextVar[frozenset[Path]] = ContextVar("locked_paths", default=frozenset())


def compile_task(task: TrainingTask, optimizer: keras.optimizers.Optimizer) -> None:
    losses = {name: WeightedSum(function, name) for name, function in task.losses.items()}
    # XLA would recompile for each new number of boxes or queries.
    task.model.compile(optimizer, losses, jit_compile=False)
    optimizer.build(task.model.trainable_weights)
    # Otherwise, `fit` traces the whole model once more, only to learn the names of its outputs.
    outputs = {name: task.model.output[name] for name in losses}
    task.model._compile_loss.build(outputs, task.model.output)
    task.model.train_function = _build_train_function(task.model)


def _build_train_function(model: keras.Model) -> Callable[[Iterator[object]], dict[str, Tensor]]:
    """Returns a training step that reads its batch inside the graph, and so is traced only once.

    Keras reads the batch outside the graph, and retraces whenever another axis changes length.
    """
    strategy = model.distribute_strategy

    def run_train_step(batches: Iterator[object]) -> dict[str, Tensor]:
        # A running mean would weight each step by its padded size, which varies with the replicas.
        model.reset_metrics()
        batch = next(batches)
        logs = strategy.run(model.train_step, (batch,))
        image_counts = strategy.run(_count_images, (batch,))
        return {name: strategy.reduce("MEAN", value, None) for name, value in logs.items()} | {
            IMAGE_COUNT_KEY: strategy.reduce("SUM", image_counts, None)
        }

    return tf.function(run_train_step, autograph=False)


def _count_images(batch: tuple[Any, Any, dict[str, Tensor]]) -> Tensor:
    """Counts the entries of the batch axis that have a loss weight, and so are not padding."""
    weights = tf.concat([tf.cast(weight, tf.float32) for weight in batch[2].values()], axis=1)
    return tf.reduce_sum(tf.sign(tf.reduce_sum(weights, axis=1)))


@contextlib.contextmanager
def lock_run(options: TrainOptions) -> Iterator[None]:
    """Locks `options.save_dir` on the chief. The thread that holds the lock may take it again."""
    assert options.save_dir
    path, locked_paths = options.save_dir.resolve(), _LOCKED_PATHS.get()
    needs_lock = Devices(options.devices).is_chief and path not in locked_paths
    with (
        lock_directory(options.save_dir) if needs_lock else contextlib.nullcontext(),
        _LOCKED_PATHS.set(locked_paths | {path}),
    ):
        yield


def train[OptionsT: TrainOptions](
    definition: ModelDefinition[OptionsT],
    options: OptionsT,
    obsolete_runs: Sequence[RunDirectory] = (),
) -> History:
    """Starts or resumes the run in `options.save_dir`, and returns one record per epoch.

    All workers of a cluster must share that directory. Only the chief writes and returns records.

    Args:
        obsolete_runs: other runs to discard when this one starts, once its inputs are validated.
    """
    if not options.save_dir:
        raise InputError("--save-dir is required.")
    require_default_keras_config()
    run_directory = RunDirectory(options.save_dir)
    options, train_split, val_split = open_inputs(options)
    devices = Devices(options.devices)
    with lock_run(options):
        history = _run_training(
            definition, options, train_split, val_split, run_directory, obsolete_runs, devices
        )
    # A barrier: the code that another worker runs next may read the chief's checkpoint.
    devices.broadcast_from_chief(0)
    return history


def _run_training[OptionsT: TrainOptions](
    definition: ModelDefinition[OptionsT],
    options: OptionsT,
    train_split: Store,
    val_split: Store,
    run_directory: RunDirectory,
    obsolete_runs: Sequence[RunDirectory],
    devices: Devices,
) -> History:
    manifest = build_manifest(definition, options, train_split, val_split)
    is_resuming = not options.overwrite and is_resumable(run_directory, definition, manifest)
    if devices.broadcast_from_chief(is_resuming) != is_resuming:
        raise InputError(
            f"{run_directory.path} differs from the chief's run directory. All workers must share "
            "one --save-dir."
        )
    image_keys = None if is_resuming else collect_image_keys(options, train_split, val_split)
    priors = (
        run_directory.read_priors()
        if is_resuming
        else definition.count_priors(options, train_split)
    )

    strategy = devices.strategy
    create_callbacks = get_variant(options).callbacks
    if create_callbacks and isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        # Only the chief validates, so a callback would act differently on each worker.
        raise InputError(f"--variant {options.variant} has callbacks, which a cluster cannot run.")
    keras.utils.set_random_seed(options.seed)
    with strategy.scope():
        model = build_initial_model(definition, options, priors)
    cache = FeatureCache(options.cache_dir) if options.cache else None
    run = Run(options, train_split.vocabulary, priors, model, cache)
    weights = checkpoint.get_model_variables(model)
    history: History = []
    if is_resuming:
        run_directory.require_same_architecture(run)
        checkpoint.restore_checkpoint(run_directory.latest, weights)
        history = read_history(run_directory, options)
    else:
        for description in transfer_source_weights(definition, run):
            print(description)
    task = build_task(definition, run, train_split)
    num_replicas = strategy.num_replicas_in_sync
    remaining_epochs = range(len(history), options.epochs)
    batches = BatchSequence(
        task.sample_batches, task.load_example, options.seed, num_replicas, remaining_epochs
    )
    if not batches.steps_per_epoch:
        raise InputError(f"{train_split.directory} has no training examples for this model.")
    with strategy.scope():
        optimizer = OptimizerSpec(options, batches.steps_per_epoch).build_optimizer()
        compile_task(task, optimizer)

    writers = SummaryWriters(run_directory.logs)
    training_state = checkpoint.get_training_state(model, optimizer)
    if is_resuming:
        checkpoint.restore_training_state(run_directory.latest, training_state)
        print(f"{run_directory.path} has {len(history)} of {options.epochs} epochs.")
    elif devices.is_chief:
        # Raises any error in the validation split now, not after an epoch or an --overwrite.
        definition.draw_sample_predictions(run, val_split)
        for obsolete_run in obsolete_runs:
            obsolete_run.discard()
        run_directory.start(manifest, priors, image_keys)
        run_directory.write_architecture(run)
        writers.write_graph(model)
        checkpoint.save_checkpoint(run_directory.latest, weights | training_state, history)
    progress_callback = TrainingProgressCallback(options, history, devices)
    checkpoint_callback = ValidationCheckpointCallback(
        definition,
        run,
        val_split,
        run_directory,
        weights | training_state,
        progress_callback,
        writers,
    )
    if remaining_epochs:
        callbacks = [progress_callback]
        if devices.is_chief:
            run_directory.write_manifest(manifest)
            writers.write_hyperparameters({"package": definition.name} | manifest.options)
            callbacks += [StepSummaryCallback(writers, options.log_steps), checkpoint_callback]
        if create_callbacks:
            callbacks += create_callbacks(options)
        if options.val_percent and val_split.split == MONITORED_SPLIT:
            print(
                "No annotated image can be held out without removing a class or predicate from "
                "training, so the last epoch will be used."
            )
        devices.print_unused_device_notices(options.batch_size)
        print(
            f"Training on {len(train_split):,} images with {batches.steps_per_epoch:,} steps per "
            f"epoch on {devices.description}; validating on {len(val_split):,} "
            f"({val_split.split})."
        )
        task.model.fit(
            batches.to_dataset(),
            epochs=options.epochs,
            initial_epoch=remaining_epochs.start,
            steps_per_epoch=batches.steps_per_epoch,
            callbacks=callbacks,
            shuffle=False,
            verbose=0,
        )
    if not devices.is_chief:
        return []
    writers.close()
    checkpoint_callback.finalize_run()
    return history
