"""Loads and compares the golden arrays that were recorded from each paper's released code."""

import os
from pathlib import Path

import numpy as np

from tests.conftest import get_external_directory

GOLDEN_DIRECTORY = Path(os.environ.get("VISREL_GOLDEN", Path(__file__).parents[1] / "golden"))


def list_golden_names(pattern):
    paths = GOLDEN_DIRECTORY.glob(pattern)
    names = sorted(path.relative_to(GOLDEN_DIRECTORY).as_posix() for path in paths)
    assert names, f"No file in {GOLDEN_DIRECTORY} matches {pattern}"
    return names


def get_golden_path(name):
    """Falls back to the external directory: files with VRD's boxes are not in the repository."""
    path = GOLDEN_DIRECTORY / name
    return path if path.exists() else get_external_directory("VISREL_GOLDEN", "golden") / name


def load_golden(name):
    with np.load(get_golden_path(name)) as file:
        return dict(file)


def assert_close(actual, expected, name=""):
    """The absolute tolerance is 1e-4 times the maximum magnitude in `expected`."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, (
        f"{name}: shape is {actual.shape}, expected {expected.shape}"
    )
    tolerance = 1e-4 * np.nanmax(np.abs(expected), initial=0) + 1e-9
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=name)
