import os
from pathlib import Path

import pytest

import visrel  # noqa: F401  Must be imported first: it sets TensorFlow's environment variables.

# isort: split
import tensorflow as tf

from data.prepare import prepare
from tests.tracing_overhead import reduce_tracing_overhead

reduce_tracing_overhead()

# Many tests compare runs exactly, and GPU kernels are not deterministic. Subprocesses inherit this.
if not os.environ.get("VISREL_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """The directory of a synthetic data set with 21 training, 2 validation and 4 test scenes."""
    directory = tmp_path_factory.mktemp("shapes")
    prepare(format="shapes", save_dir=directory, num_images=21)
    return directory


@pytest.fixture(scope="session")
def datasets():
    """The directory of third-party annotations and images, which cannot be redistributed."""
    return get_external_directory("VISREL_DATASETS", "datasets")


def get_external_directory(variable, name):
    directory = Path(os.environ.get(variable, Path(__file__).parents[2] / "shared" / name))
    if not directory.is_dir():
        reason = f"needs data that cannot be redistributed; set {variable} to its directory"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return directory
