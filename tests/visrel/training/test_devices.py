"""Device selection and its messages, with a mock of TensorFlow's GPU configuration."""

import json
from unittest.mock import Mock

import pytest
import tensorflow as tf

from data.errors import InputError
from dsr.train import train
from visrel.training import devices, gpus
from visrel.training.devices import Devices


class MockGpuConfig:
    """Like `tf.config`, renumbers the visible GPUs, and freezes them once they are listed."""

    def __init__(self, gpu_count):
        self.physical_gpus = [
            tf.config.PhysicalDevice(f"/physical_device:GPU:{index}", "GPU")
            for index in range(gpu_count)
        ]
        self.visible_gpus = self.physical_gpus
        self.is_initialized = False
        self._cpus = tf.config.list_physical_devices("CPU")

    def list_physical_devices(self, device_type):
        return self.physical_gpus if device_type == "GPU" else self._cpus

    def get_visible_devices(self, device_type):
        return self.visible_gpus

    def set_visible_devices(self, selected_gpus, device_type):
        if self.is_initialized and selected_gpus != self.visible_gpus:
            raise RuntimeError("Visible devices cannot be modified after being initialized")
        self.visible_gpus = selected_gpus

    def list_logical_devices(self, device_type):
        self.is_initialized = True
        indices = range(len(self.visible_gpus))
        return [tf.config.LogicalDevice(f"/device:GPU:{index}", "GPU") for index in indices]


@pytest.fixture
def gpu_config(monkeypatch):
    config = MockGpuConfig(4)
    for name in filter(lambda name: name.endswith("_devices"), dir(config)):
        monkeypatch.setattr(tf.config, name, getattr(config, name))
    monkeypatch.setattr(
        tf.config.experimental, "get_device_details", lambda _: {"device_name": "A100"}
    )
    monkeypatch.setattr(
        devices,
        "_get_mirrored_strategy",
        lambda names: Mock(logical_names=names, num_replicas_in_sync=len(names)),
    )
    return config


@pytest.mark.parametrize(
    ("device_names", "visible_indices", "logical_names", "description"),
    [
        (("gpu:3", "GPU:1", "GPU:3"), [1, 3], ("GPU:0", "GPU:1"), "GPU:1 (A100), GPU:3 (A100)"),
        (("GPU:2",), [2], ("GPU:0",), "GPU:2 (A100)"),
        (("CPU:0", "CPU:1"), [], ("CPU:0", "CPU:1"), "CPU:0, CPU:1"),
    ],
)
def test_unselected_gpus_are_hidden(
    gpu_config, device_names, visible_indices, logical_names, description
):
    # Each stage of a run selects the devices again, after TensorFlow is initialized.
    for selection in (Devices(device_names), Devices(device_names)):
        assert selection.strategy.logical_names == logical_names
        assert selection.description == description
    assert gpu_config.visible_gpus == [gpu_config.physical_gpus[index] for index in visible_indices]


def test_selection_cannot_change_after_initialization(gpu_config):
    assert Devices(()).strategy.num_replicas_in_sync == 4
    with pytest.raises(InputError, match="already initialized with GPU:0, GPU:1, GPU:2, GPU:3"):
        Devices(("GPU:1",))


def test_unknown_device_hides_no_gpu(gpu_config):
    with pytest.raises(InputError, match=r"GPU:4: the available devices are CPU:0, .* GPU:3\.$"):
        Devices(("GPU:0", "GPU:4"))
    assert Devices(("GPU:3",)).description == "GPU:3 (A100)"


@pytest.mark.parametrize(
    ("batch_size", "used_count", "suggested_size"), [(1, 1, 4), (2, 2, 4), (6, 3, 8)]
)
def test_idle_replicas_are_reported(gpu_config, capsys, batch_size, used_count, suggested_size):
    Devices(()).print_unused_device_notices(batch_size)
    [line] = capsys.readouterr().out.splitlines()
    assert f"only {used_count} of 4 devices" in line
    assert f"--batch-size {suggested_size} would" in line
    Devices(()).print_unused_device_notices(suggested_size)
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("visible_ids", "is_cuda_build", "package_name", "expected"),
    [
        ("", True, "nvidia-cudnn-cu12", "CUDA_VISIBLE_DEVICES='' hides"),
        ("0", False, "nvidia-cudnn-cu12", "does not support CUDA"),
        ("0", True, "numpy", "`gpu` extra"),
        ("0", True, "nvidia-cudnn-cu12", "TF_CPP_MIN_LOG_LEVEL=0"),
    ],
)
def test_driver_without_usable_gpu_is_diagnosed_in_one_line(
    gpu_config, monkeypatch, tmp_path, capsys, visible_ids, is_cuda_build, package_name, expected
):
    gpu_config.physical_gpus = gpu_config.visible_gpus = []
    package = Mock()
    package.name = package_name
    monkeypatch.setattr("importlib.metadata.distributions", lambda: [package])
    monkeypatch.setattr(tf.test, "is_built_with_cuda", lambda: is_cuda_build)
    monkeypatch.setattr(gpus, "_DRIVER_VERSION_PATH", tmp_path / "version")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_ids)
    assert gpus.diagnose_unusable_gpu() is None

    (tmp_path / "version").touch()
    for device_names in ((), ("CPU:0",)):
        Devices(device_names).print_unused_device_notices(1)
    [line] = capsys.readouterr().out.splitlines()
    assert expected in line
    with pytest.raises(InputError, match=expected):
        Devices(("GPU:0",))


def set_cluster_task(monkeypatch, task_type):
    cluster = {"worker": ["127.0.0.1:0"], task_type: ["127.0.0.1:0"]}
    task = {"type": task_type, "index": 0}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": task}))
    create_strategy = Mock()
    monkeypatch.setattr(devices, "_MultiWorkerStrategy", create_strategy)
    uncached_function = devices._get_multi_worker_strategy.__wrapped__
    monkeypatch.setattr(devices, "_get_multi_worker_strategy", uncached_function)
    return create_strategy


@pytest.mark.parametrize(("gpu_count", "expected"), [(0, "AUTO"), (2, "NCCL")])
def test_workers_with_gpus_use_nccl(gpu_config, monkeypatch, gpu_count, expected):
    gpu_config.visible_gpus = gpu_config.physical_gpus[:gpu_count]
    create_strategy = set_cluster_task(monkeypatch, "chief")
    Devices(())
    _, communication = create_strategy.call_args.args
    assert communication.implementation.name == expected


@pytest.mark.parametrize("task_type", ["evaluator", "ps"])
def test_task_that_is_not_a_worker_is_rejected(shapes, tmp_path, monkeypatch, task_type):
    set_cluster_task(monkeypatch, task_type)
    with pytest.raises(InputError, match=f"task type is {task_type}"):
        train(recipe="shapes", data_dir=shapes, save_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
