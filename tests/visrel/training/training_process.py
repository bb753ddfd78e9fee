"""Trains several runs in one process, so that the tests import TensorFlow only once for them.

Usage: python -m tests.visrel.training.training_process finish|kill FLAGS_BY_PACKAGE_AS_JSON
"""

import json
import os
import signal
import sys
import threading
from pathlib import Path

import visrel  # noqa: F401  Must be imported first: it sets TensorFlow's environment variables.

# isort: split
from tests.models import get_command
from tests.tracing_overhead import reduce_tracing_overhead


def train_until_sigkill(flags_by_package):
    """Suspends each run just before it commits its second epoch, and then kills the process."""
    inactive_runs = threading.Semaphore(0)

    def suspend_before_commit(event, arguments):
        if event != "os.rename":
            return
        target = Path(arguments[1])
        if target.name == "latest.safetensors" and target.with_name("history.json").exists():
            inactive_runs.release()
            threading.Event().wait()

    def train_run(package, flags):
        try:
            get_command(package, "train")(**flags)
        finally:
            inactive_runs.release()

    sys.addaudithook(suspend_before_commit)
    for package, flags in flags_by_package.items():
        threading.Thread(target=train_run, args=(package, flags)).start()
        inactive_runs.acquire()
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    reduce_tracing_overhead()
    mode, flags_by_package = sys.argv[1], json.loads(sys.argv[2])
    if mode == "kill":
        train_until_sigkill(flags_by_package)
    else:
        for package, flags in flags_by_package.items():
            get_command(package, "train")(**flags)
