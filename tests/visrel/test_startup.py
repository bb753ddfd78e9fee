"""The oneDNN setting, and the errors of a broken TensorFlow installation."""

import json
import os
import subprocess
import sys

import pytest

import kern
from data.errors import InputError
from tests.models import TINY_FLAGS
from tests.test_released_formats import VERSION_1
from visrel import startup


@pytest.mark.parametrize(
    ("cpu_features", "user_setting", "expected"),
    [
        ({"X86_V2", "X86_V3"}, None, "0"),
        ({"X86_V2", "X86_V3", "X86_V4"}, None, "1"),
        ({"NEON", "ASIMD"}, None, None),
        ({"X86_V2", "X86_V3"}, "1", "1"),
        ({"X86_V2", "X86_V3", "X86_V4"}, "0", "0"),
    ],
)
def test_onednn_follows_cpu_features_unless_set(cpu_features, user_setting, expected, monkeypatch):
    environment = {"TF_ENABLE_ONEDNN_OPTS": user_setting} if user_setting else {}
    monkeypatch.setattr(startup, "get_cpu_features", lambda: cpu_features)
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", environment)
        startup.configure_environment()
    assert environment.get("TF_ENABLE_ONEDNN_OPTS") == expected


def test_gpu_memory_grows_and_autotuning_is_disabled_unless_set(monkeypatch):
    default_environment, user_environment = {}, {"TF_CUDNN_USE_AUTOTUNE": "1"}
    for environment in (default_environment, user_environment):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", environment)
            startup.configure_environment()
    assert default_environment["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
    assert default_environment["TF_CUDNN_USE_AUTOTUNE"] == "0"
    assert user_environment["TF_CUDNN_USE_AUTOTUNE"] == "1"


def test_cpu_features_agree_with_kernel_flags():
    try:
        with open("/proc/cpuinfo") as file:  # noqa: PTH123
            kernel_flags = file.read().split()
    except FileNotFoundError:
        pytest.skip("requires Linux")
    cpu_features = startup.get_cpu_features()
    assert ("X86_V3" in cpu_features) == ("avx2" in kernel_flags)
    assert ("X86_V4" in cpu_features) == ("avx512vl" in kernel_flags)


def run_with_tensorflow_stub(source, directory):
    (directory / "tensorflow.py").write_text(source)
    command = [sys.executable, "-m", "dsr.train", "--data-dir", "data", "--save-dir", "run"]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=60)


def test_import_exception_is_reported_in_one_line(tmp_path):
    result = run_with_tensorflow_stub("raise AttributeError('no _tf_api_names')", tmp_path)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert "TensorFlow cannot be imported" in line
    assert "AttributeError: no _tf_api_names" in line


def test_native_message_survives_process_exit_during_import(tmp_path):
    source = "import os; os.write(2, b'compiled to use AVX instructions'); os._exit(134)"
    result = run_with_tensorflow_stub(source, tmp_path)
    assert "compiled to use AVX instructions" in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [["-m", "visrel"], *(["-m", f"{name}.train"] for name in TINY_FLAGS), ["-c", "import kern"]],
)
def test_module_that_hides_the_data_package_is_named(tmp_path, arguments):
    (tmp_path / "data.py").write_text("raise SystemExit('executed')")
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert f"{tmp_path / 'data.py'} hides visrel's package" in result.stderr.splitlines()[-1]
    assert ("Traceback" in result.stderr) == (arguments[0] == "-c")


def test_command_overrides_keras_json(tmp_path):
    (tmp_path / "keras.json").write_text('{"image_data_format": "channels_first"}')
    flags = ["--model-checkpoint", VERSION_1 / "detector", "--data-dir", VERSION_1 / "split"]
    command = [sys.executable, "-m", "visrel.detector.evaluate", *flags]
    environment = os.environ | {"KERAS_HOME": str(tmp_path)}
    output = subprocess.check_output(command, env=environment, text=True, timeout=120)
    expected = json.loads((VERSION_1 / "detector/scores.json").read_text())["metrics"]["mAP@0.5"]
    assert f"{expected:.4f}" in output


def test_library_call_reports_channels_first(monkeypatch):
    monkeypatch.setattr("keras.config.image_data_format", lambda: "channels_first")
    with pytest.raises(InputError, match=r"Keras has channels_first .* keras\.json"):
        kern.load_predictor(VERSION_1 / "kern")


def test_onnx_runtime_stores_no_device_identifier(tmp_path):
    environment = os.environ | {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    del environment["ORT_DISABLE_TELEMETRY"]
    program = (
        "import os, visrel.inference.onnx.sessions; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"1\n"
    assert not list(tmp_path.rglob("deviceid"))
