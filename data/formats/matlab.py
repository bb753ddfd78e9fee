"""Reads the cell arrays of VRD's MATLAB tools, which contain one cell per image."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np

from data.common.files import read_bytes
from data.errors import InputError

# SciPy's parser can crash the interpreter on a corrupt file, so it runs in a child process.
_LOADER_PROGRAM = """
import io, pickle, sys, scipy.io
pickle.dump(scipy.io.loadmat(io.BytesIO(sys.stdin.buffer.read())), sys.stdout.buffer)
"""


def read_cells(path: Path, *keys: str) -> list[list[np.ndarray]]:
    """Returns one list of cells per key. All lists have the same length."""
    process = subprocess.run(
        [sys.executable, "-P", "-c", _LOADER_PROGRAM], input=read_bytes(path), capture_output=True
    )
    if process.returncode:
        last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        reason = last_line if process.returncode == 1 else "it is corrupt."
        raise InputError(f"{path} cannot be read as a MATLAB file up to v7: {reason}")
    content = pickle.loads(process.stdout)
    for key in keys:
        if key not in content or content[key].dtype != object:
            raise InputError(f"{path} has no cell array {key}.")
    cells_per_key = [list(content[key].ravel()) for key in keys]
    if len(set(map(len, cells_per_key))) > 1:
        raise InputError(f"{path}: {', '.join(keys)} differ in length.")
    return cells_per_key
