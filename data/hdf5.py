"""Opens HDF5 files that other code may also have open."""

from pathlib import Path

import h5py

from data.errors import InputError


def open_hdf5_file(path: Path) -> h5py.File:
    """Opens `path` for reading. Raises `OSError` if it is not a valid HDF5 file."""
    # HDF5 requires all handles of a file in one process to have the same locking mode, so h5py's
    # default comes first. It fails if the file system has no locks or another process holds one.
    try:
        return h5py.File(path, "r")
    except OSError:
        pass
    try:
        return h5py.File(path, "r", locking=False)
    except PermissionError as error:
        raise InputError(f"{path} cannot be read: permission denied.") from error
    except OSError as error:
        if "locking flag" in str(error) or "already open" in str(error):
            raise InputError(
                f"{path} is already open with other HDF5 access flags. Close that handle first."
            ) from error
        raise
