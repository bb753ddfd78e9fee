"""Selects the distribution strategy for the devices and workers that a run trains on."""

import functools
import math
import os
from typing import Any

import numpy as np
import tensorflow as tf

from data.errors import InputError, format_truncated_list
from visrel.training import gpus


class _MultiWorkerStrategy(tf.distribute.MultiWorkerMirroredStrategy):
    """Supports the call to `reduce` with which Keras's `fit` fails under the base class."""

    def reduce(self, reduce_op: tf.distribute.ReduceOp | str, value: Any, axis: int | None) -> Any:
        if not tf.nest.is_nested(value):
            return super().reduce(reduce_op, value, axis)
        # `fit` reduces a nested batch only to infer its shapes, which any replica's shard provides.
        return tf.nest.map_structure(
            lambda per_replica: self.experimental_local_results(per_replica)[0], value
        )


class _MirroredStrategy(tf.distribute.MirroredStrategy):
    """Can be used in the same process as a `MirroredStrategy` of the user's.

    Every instance of the base class numbers its all-reduce operations from the same key, and
    TensorFlow aborts when two operations with one key have different shapes.
    """

    _collective_key_base = 10_000


@functools.cache
def _get_multi_worker_strategy() -> _MultiWorkerStrategy:
    """A process can join its cluster only once, and only before it has run any operation."""
    try:
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        # TensorFlow makes an evaluator the chief of its own cluster, so it would train alone.
        if resolver.task_type not in (None, "chief", "worker"):
            raise ValueError(f"the task type is {resolver.task_type}, but must be chief or worker.")
        # The default is a ring all-reduce through host memory, even between GPUs.
        implementation = "NCCL" if tf.config.get_visible_devices("GPU") else "AUTO"
        communication = tf.distribute.experimental.CommunicationOptions(
            implementation=tf.distribute.experimental.CommunicationImplementation[implementation]
        )
        return _MultiWorkerStrategy(resolver, communication)
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(f"The cluster in TF_CONFIG cannot be joined: {error}") from error


class Devices:
    """Mirrors the local devices in `device_names`, or all devices of the cluster in TF_CONFIG.

    GPUs that are not in a nonempty `device_names` become invisible to the whole process.

    Attributes:
        is_chief: whether this process is the worker that validates and writes files.
    """

    def __init__(self, device_names: tuple[str, ...]) -> None:
        self._is_cluster = bool(os.environ.get("TF_CONFIG", "").strip("{} "))
        if self._is_cluster and device_names:
            raise InputError("With TF_CONFIG set, every GPU is used. Omit --devices.")
        self._device_names = tuple(dict.fromkeys(name.upper() for name in device_names))
        self.strategy = (
            _get_multi_worker_strategy()
            if self._is_cluster
            else _get_mirrored_strategy(_select_logical_devices(self._device_names))
        )
        self.is_chief = not self._is_cluster or self.strategy.extended.should_checkpoint

    @property
    def description(self) -> str:
        """The devices that have a replica, such as `GPU:1 (NVIDIA A100), GPU:3 (NVIDIA A100)`."""
        names = [name for name in self._device_names if name.startswith("CPU")]
        names += map(gpus.describe_gpu, tf.config.get_visible_devices("GPU"))
        local_names = ", ".join(names) or "CPU:0"
        if not self._is_cluster:
            return local_names
        return f"{local_names} of a cluster with {self.strategy.num_replicas_in_sync} devices"

    def print_unused_device_notices(self, batch_size: int) -> None:
        """Reports a GPU that TensorFlow cannot use, and replicas that receive only padding."""
        if not self._device_names and (diagnosis := gpus.diagnose_unusable_gpu()):
            print(diagnosis)
        replica_count = self.strategy.num_replicas_in_sync
        shard_size = math.ceil(batch_size / replica_count)
        if (used_count := math.ceil(batch_size / shard_size)) < replica_count:
            print(
                f"--batch-size {batch_size} uses only {used_count} of {replica_count} devices; the "
                f"others receive padding. --batch-size {shard_size * replica_count} would use all."
            )

    def broadcast_from_chief(self, value: float) -> float:
        """Returns the chief's `value` on every worker. The call is also a barrier."""
        if not self._is_cluster:
            return value
        contribution = np.array([value, 1.0]) * self.is_chief
        per_replica = self.strategy.run(lambda: tf.identity(contribution))
        total, chief_replica_count = np.asarray(self.strategy.reduce("SUM", per_replica, None))
        return float(total / chief_replica_count)


def _select_logical_devices(device_names: tuple[str, ...]) -> tuple[str, ...]:
    """Hides the GPUs that `device_names` excludes, and returns the replicas' logical devices."""
    if device_names:
        _validate_device_names(device_names)
        gpus.restrict_visible_gpus(device_names)
    cpu_names = [name for name in device_names if name.startswith("CPU")]
    gpu_names = map(gpus.get_device_name, tf.config.list_logical_devices("GPU"))
    return (*cpu_names, *gpu_names) or ("CPU:0",)


def _validate_device_names(device_names: tuple[str, ...]) -> None:
    # Listing the logical devices would initialize TensorFlow, after which no GPU can be hidden.
    cpu = tf.config.list_physical_devices("CPU")[0]
    cpu_count = len(tf.config.get_logical_device_configuration(cpu) or [cpu])
    available_names = [f"CPU:{index}" for index in range(cpu_count)]
    available_names += map(gpus.get_device_name, tf.config.list_physical_devices("GPU"))
    if unknown_names := [name for name in device_names if name not in available_names]:
        raise InputError(
            f"--devices {format_truncated_list(unknown_names)}: the available devices are "
            f"{', '.join(available_names)}. {gpus.diagnose_unusable_gpu() or ''}".rstrip()
        )


@functools.cache
def _get_mirrored_strategy(logical_names: tuple[str, ...]) -> tf.distribute.Strategy:
    """Cached, because a second strategy on the same devices would reuse the collective keys."""
    return _MirroredStrategy(list(logical_names))
