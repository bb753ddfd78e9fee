"""The training, inference and evaluation code and the layers that the model packages share."""

import importlib.util
import sys
from pathlib import Path


def _require_own_data_package() -> None:
    """Reports a user's `data` module that hides this project's package, without executing it."""
    spec = importlib.util.find_spec("data")
    if spec and spec.origin and not Path(spec.origin).with_name("image_keys.py").exists():
        message = (
            f"{spec.origin} hides visrel's package `data`. Rename it, or use the `visrel` command "
            "or `python -P`, which do not import from the working directory."
        )
        if sys.argv[:1] == ["-m"]:  # Python is still locating the module of `python -m`.
            sys.exit(f"error: {message}")
        raise ImportError(message, name="data")


_require_own_data_package()

from visrel.startup import configure_environment  # noqa: E402

configure_environment()
