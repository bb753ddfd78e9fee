"""Restricts the process to the selected GPUs, and diagnoses GPUs that TensorFlow cannot use."""

import importlib.metadata
import os
import shutil
from collections.abc import Collection
from pathlib import Path

import tensorflow as tf

from data.errors import InputError

_DRIVER_VERSION_PATH = Path("/proc/driver/nvidia/version")


def get_device_name(device: tf.config.PhysicalDevice | tf.config.LogicalDevice) -> str:
    """Returns the name as `--devices` accepts it, such as `GPU:1`."""
    return device.name.partition(":")[2]


def describe_gpu(gpu: tf.config.PhysicalDevice) -> str:
    product_name = tf.config.experimental.get_device_details(gpu).get("device_name")
    return get_device_name(gpu) + (f" ({product_name})" if product_name else "")


def restrict_visible_gpus(device_names: Collection[str]) -> None:
    """Hides the GPUs that are not in `device_names`, so that no operation can run on them.

    TensorFlow then numbers the remaining GPUs from 0 as logical devices.
    """
    gpus = tf.config.list_physical_devices("GPU")
    selected_gpus = [gpu for gpu in gpus if get_device_name(gpu) in device_names]
    try:
        tf.config.set_visible_devices(selected_gpus, "GPU")
    except RuntimeError as error:
        visible_names = map(get_device_name, tf.config.get_visible_devices("GPU"))
        raise InputError(
            f"--devices {' '.join(device_names)}: TensorFlow is already initialized with "
            f"{', '.join(visible_names) or 'no GPU'}, which cannot change. Train in a new process."
        ) from error


def diagnose_unusable_gpu() -> str | None:
    """Returns the likely cause if there is an NVIDIA driver but TensorFlow finds no GPU."""
    # WSL has no entry in /proc, and a container may have no nvidia-smi.
    has_driver = _DRIVER_VERSION_PATH.exists() or shutil.which("nvidia-smi")
    if not has_driver or tf.config.list_physical_devices("GPU"):
        return None
    if (visible_ids := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        cause = f"CUDA_VISIBLE_DEVICES={visible_ids!r} hides every GPU"
    elif not tf.test.is_built_with_cuda():
        cause = "this build of TensorFlow does not support CUDA"
    elif not _is_cudnn_package_installed():
        cause = (
            "the CUDA packages are missing. Install visrel's `gpu` extra, which adds "
            "tensorflow[and-cuda]"
        )
    else:
        cause = "CUDA failed to initialize. Set TF_CPP_MIN_LOG_LEVEL=0 to see TensorFlow's log"
    return f"An NVIDIA driver is installed, but TensorFlow finds no GPU: {cause}."


def _is_cudnn_package_installed() -> bool:
    packages = importlib.metadata.distributions()
    return any((package.name or "").startswith("nvidia-cudnn") for package in packages)
