"""The feature cache, with corrupt files and a full disk."""

import resource
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest

from data.common.parallel import map_with_prefetch
from data.store import Store
from visrel.cache import FeatureCache

CORRUPTIONS = {
    "none": lambda content: content,
    "empty": lambda _: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed end": lambda content: content[: len(content) // 2].ljust(len(content), b"\0"),
    "zeroed values": lambda content: content[:200_000] + bytes(100) + content[200_100:],
}
FULL_DISK_PROGRAM = """
import resource, sys
from pathlib import Path
from data.errors import InputError
from data.store import Store
from tests.visrel.test_cache import FeatureCache, compute_features

store, directory = Store(sys.argv[1]), Path(sys.argv[2])
FeatureCache(directory).get_or_compute_features(store, "complete", compute_features)
[path] = directory.glob("*.h5")
size = path.stat().st_size
path.unlink()
for limit in (0, 1000, 100_000, size // 2, size - 1):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, int(sys.argv[3])))
    try:
        FeatureCache(directory).get_or_compute_features(store, "partial", compute_features)
    except InputError as error:
        print(error)
"""


def compute_features():
    rng = np.random.default_rng(0)
    return [{"map": rng.random((index % 3, 6000), np.float32)} for index in range(21)]


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_cache_is_rebuilt_once(shapes, tmp_path, corruption):
    store, cache = Store(shapes / "train"), FeatureCache(tmp_path)
    cache.get_or_compute_features(store, "key", compute_features)
    [path] = tmp_path.glob("*.h5")
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    recompute_features = Mock(side_effect=compute_features)
    features = cache.get_or_compute_features(store, "key", recompute_features)
    actual = list(map_with_prefetch(features.read_arrays, range(len(store))))
    np.testing.assert_equal(actual, compute_features())
    assert recompute_features.call_count == (corruption != "none")


def test_full_disk_is_reported_and_leaves_no_partial_file(shapes, tmp_path):
    hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    command = [sys.executable, "-c", FULL_DISK_PROGRAM, shapes / "train", tmp_path, str(hard_limit)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count(f"cannot be cached in {tmp_path} (File too large)") == 5
    assert {path.suffix for path in tmp_path.iterdir()} <= {".lock"}
