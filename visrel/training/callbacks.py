"""Keras callbacks for the progress display, validation and checkpoints."""

import functools
import math
import time
from statistics import fmean
from typing import Any, NotRequired, TypedDict

import keras
import numpy as np
import tensorflow as tf
from tqdm import tqdm

from data.common.files import validate_content, write_json
from data.errors import InputError
from data.store import Store
from visrel import checkpoint
from visrel.inference.evaluation import run_evaluation_loop
from visrel.metrics.evaluator import Evaluator
from visrel.model_definition import ModelDefinition, Run
from visrel.options import TrainOptions
from visrel.results import JsonObject
from visrel.run_folder import RunDirectory
from visrel.training.devices import Devices
from visrel.training.optimizers import compute_plateau_learning_rate
from visrel.training.splits import MONITORED_SPLIT
from visrel.training.summaries import SummaryWriters
from visrel.training.validation_loss import ValidationLoss
from visrel.variants import get_variant

type EpochRecord = JsonObject
"""Has the keys `epoch` (from 1), `loss`, `lr`, `val` (the validation metrics) and `seconds`.

With `log_val_loss`, it also has `val_loss`. With `validate_initial`, the first record has
`initial_val`: the metrics before the first step.
"""

History = list[EpochRecord]


class _StoredRecord(TypedDict):
    """The keys of an `EpochRecord` that resuming reads."""

    epoch: int
    val: dict[str, float]
    initial_val: NotRequired[dict[str, float]]


def read_history(run_directory: RunDirectory, options: TrainOptions) -> History:
    """Reads the latest checkpoint's history. Its copy, `history.json`, may lag behind."""
    path = run_directory.latest
    history: History = checkpoint.read_metadata(path)
    for record in validate_content(history, list[_StoredRecord], path, "a list of epochs"):
        names = record["val"].keys() & record.get("initial_val", record["val"]).keys()
        if missing_names := sorted(set(options.monitored_metrics) - names):
            raise InputError(f"{path} has no {missing_names[0]} for epoch {record['epoch']}.")
    return history


def compute_validation_score(options: TrainOptions, record: EpochRecord) -> float:
    return fmean(record["val"][name] for name in options.monitored_metrics)


def get_initial_record(history: History) -> EpochRecord | None:
    """Returns the record of epoch 0, with `epoch` and `val`. None without `validate_initial`."""
    if history and "initial_val" in history[0]:
        return {"epoch": 0, "val": history[0]["initial_val"]}
    return None


def read_best_record(run_directory: RunDirectory) -> EpochRecord:
    """Returns the record of the best checkpoint. Its `epoch` is 0 for the initial weights."""
    return checkpoint.read_metadata(run_directory.best)


class TrainingProgressCallback(keras.callbacks.Callback):
    """Sets each epoch's learning rate and monitors its loss, on every worker.

    Attributes:
        record: the `epoch`, `loss` and `lr` of the most recent epoch.
        start_time: the value of `time.perf_counter` when that epoch began.
    """

    def __init__(self, options: TrainOptions, history: History, devices: Devices) -> None:
        super().__init__()
        self.history = history
        self._options = options
        self._devices = devices

    def on_epoch_begin(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        options, optimizer = self._options, self.model.optimizer
        if options.lr_schedule == "plateau":
            # Not every model has a validation loss. The negated validation score then replaces it.
            validation_losses = [
                record["val"].get("loss", -compute_validation_score(options, record))
                for record in self.history
            ]
            learning_rate = compute_plateau_learning_rate(
                options.learning_rate, options.patience, options.lr_reduce_rate, validation_losses
            )
            optimizer.learning_rate.assign(self._devices.broadcast_from_chief(learning_rate))
        learning_rate = float(keras.ops.convert_to_numpy(optimizer.learning_rate))
        self.record: EpochRecord = {"epoch": epoch + 1, "loss": None, "lr": learning_rate}
        self.start_time = time.perf_counter()
        self.label = f"Epoch {epoch + 1}/{options.epochs}"
        self._losses: list[float] = []
        self._progress_bar = tqdm(None, self.label, self.params["steps"], leave=False, disable=None)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not math.isfinite(logs["loss"]):
            self._raise_divergence_error(f"The loss is {logs['loss']} at step {batch + 1}")
        self._losses.append(logs["loss"])
        self._progress_bar.set_postfix_str(f"loss {fmean(self._losses[-100:]):.4f}", refresh=False)
        self._progress_bar.update()

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self._progress_bar.close()
        if not all(np.isfinite(tf.reduce_sum(weight)) for weight in self.model.trainable_weights):
            self._raise_divergence_error("A weight is not finite at the end")
        self.record["loss"] = fmean(self._losses)

    def _raise_divergence_error(self, description: str) -> None:
        self._progress_bar.close()
        raise InputError(
            f"{description} of {self.label.lower()}. The checkpoints of earlier epochs remain in "
            f"{self._options.save_dir}. Try a lower --lr."
        )


class ValidationCheckpointCallback(keras.callbacks.Callback):
    """Validates and saves checkpoints on the chief.

    Its only state is the history, which it saves with `variables` in the latest checkpoint.
    """

    def __init__(
        self,
        definition: ModelDefinition[Any],
        run: Run[Any],
        val_split: Store,
        run_directory: RunDirectory,
        variables: checkpoint.Variables,
        progress_callback: TrainingProgressCallback,
        writers: SummaryWriters,
    ) -> None:
        super().__init__()
        self._definition = definition
        self._run = run
        self._options = run.options
        self._val_split = val_split
        self._run_directory = run_directory
        self._variables = variables
        self._progress_callback = progress_callback
        self._history = progress_callback.history
        self._baseline: dict[str, float] = {}
        self._initial_fields: EpochRecord = {}
        self._writers = writers

    @functools.cached_property
    def _evaluator(self) -> Evaluator[Any]:
        """Created on first use, because it fills the feature cache and only the chief needs it."""
        return self._definition.create_evaluator(self._run, self._val_split, is_validation=True)

    @functools.cached_property
    def _validation_loss(self) -> ValidationLoss:
        return ValidationLoss(self._definition, self._run, self._val_split)

    def _compute_validation_loss(self, metrics: dict[str, float]) -> float | None:
        if "loss" in metrics and not get_variant(self._options).losses:
            return metrics["loss"]
        return self._validation_loss.compute_loss()

    def _compute_validation_metrics(self) -> dict[str, float]:
        report = run_evaluation_loop(self._evaluator, self._val_split)
        self._evaluator.needs_baseline = False
        self._baseline |= report.baseline
        return report.metrics

    def _save_best_checkpoint(self, record: EpochRecord) -> None:
        weights = checkpoint.get_model_variables(self._run.model)
        checkpoint.save_checkpoint(self._run_directory.best, weights, record)

    def on_train_begin(self, logs: dict[str, float] | None = None) -> None:
        # A run that is resumed before its first epoch ends has the same weights, and repeats this.
        if self._options.validate_initial and not self._history:
            record = {"epoch": 0, "val": self._compute_validation_metrics()}
            self._initial_fields = {"initial_val": record["val"]}
            self._save_best_checkpoint(record)
            print(f"Before training  {self._format_monitored_metrics(record)}", flush=True)

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        record = self._progress_callback.record
        record["val"] = self._compute_validation_metrics()
        if self._options.log_val_loss:
            record["val_loss"] = self._compute_validation_loss(record["val"])
        if not self._history:
            record |= self._initial_fields
        record["seconds"] = time.perf_counter() - self._progress_callback.start_time
        self._history.append(record)
        is_best = self._find_best_record() is record
        # `best` is saved first: a run that is killed between the two saves repeats this epoch,
        # and saves it again.
        if is_best:
            self._save_best_checkpoint(record)
        checkpoint.save_checkpoint(self._run_directory.latest, self._variables, self._history)
        write_json(self._run_directory.history, self._history)
        self._write_summaries(record)
        if logs is not None:  # A variant's callbacks, such as EarlyStopping, read them next.
            logs.clear()
            logs["loss"] = record["loss"]
            logs |= {
                f"val_{name}": value for name, value in _get_validation_scalars(record).items()
            }
        print(
            f"{self._progress_callback.label}  loss {record['loss']:.4f}  "
            f"{self._format_monitored_metrics(record)}  "
            f"{record['seconds']:.0f} s{'  (best)' if is_best else ''}",
            flush=True,
        )

    def finalize_run(self) -> None:
        """Writes the history and prints the best epoch."""
        write_json(self._run_directory.history, self._history)
        best_record = self._find_best_record()
        label = f"epoch {best_record['epoch']}" if best_record["epoch"] else "the initial weights"
        print(
            f"Best: {label}, {self._format_monitored_metrics(best_record)}, "
            f"in {self._run_directory.best}"
        )

    def _find_best_record(self) -> EpochRecord:
        """Returns the latest epoch with the highest validation score.

        Without held-out images, only the last epoch is a candidate. Validated initial weights
        win a tie.
        """
        is_held_out = self._val_split.split != MONITORED_SPLIT
        candidates = self._history[::-1] if is_held_out else self._history[-1:]
        if initial_record := get_initial_record(self._history):
            candidates.insert(0, initial_record)
        return max(candidates, key=functools.partial(compute_validation_score, self._options))

    def _format_monitored_metrics(self, record: EpochRecord) -> str:
        return "val " + "  ".join(
            f"{name} {record['val'][name]:.4f}"
            + (f" (baseline {self._baseline[name]:.4f})" if name in self._baseline else "")
            for name in self._options.monitored_metrics
        )

    def _write_summaries(self, record: EpochRecord) -> None:
        epoch, best_metrics = record["epoch"], self._find_best_record()["val"]
        self._writers.write_scalars(
            "train", epoch, {name: record[name] for name in ("loss", "lr", "seconds")}
        )
        # The HParams table shows the last value of a scalar, which would not be the best epoch's.
        best_scalars = {
            f"best/{name}": best_metrics[name] for name in self._options.monitored_metrics
        }
        self._writers.write_scalars("val", epoch, _get_validation_scalars(record) | best_scalars)
        if self._options.log_images:
            images = self._definition.draw_sample_predictions(self._run, self._val_split)
            self._writers.write_images(epoch, images)


def _get_validation_scalars(record: EpochRecord) -> dict[str, float]:
    loss = record.get("val_loss")
    return record["val"] | ({} if loss is None else {"loss": loss})
