"""`python -m experiments.pretrain --datasets DIRECTORY`"""

import importlib
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data.common.flags import REQUIRED, Flags, flag
from experiments.datasets import prepare_dataset
from experiments.pretraining_data import (
    EXTRA_SPLITS,
    prepare_pretraining_data,
    prepare_pretraining_images,
)
from visrel.metrics.report import Report
from visrel.options import PRETRAINED
from visrel.startup import run_model_command

_ADAPTER = "visrel.detector.owlvit"
_SHIPPED_FILES = "run.json", "priors.npz", "image_keys.npz", "best.safetensors"


@dataclass(frozen=True, kw_only=True)
class PretrainOptions(Flags):
    datasets: Path = flag(REQUIRED, "the directory of source data; see docs/results.md")
    work_dir: Path = flag(Path("runs/reproduce"), "the output directory for prepared data and runs")
    install: bool = flag(False, "replace the pretrained runs in the packages with the new ones")


def pretrain(**flags: Any) -> dict[str, Report]:
    """Trains the adapter and the four pretrained runs, and evaluates them on VRD photos.

    Takes the fields of `PretrainOptions`. Finished runs are reused. Returns the reports by package.
    """
    options = PretrainOptions.of(**flags)
    annotations = prepare_pretraining_data(options.datasets, options.work_dir)
    images = prepare_pretraining_images(options.datasets, options.work_dir)
    test_split = prepare_dataset("vrd-photos", options.datasets, options.work_dir) / "test"
    runs = options.work_dir / PRETRAINED
    training_flags: dict[str, dict[str, object]] = {
        _ADAPTER: {"data_dir": images},
        "dsr": {
            "data_dir": annotations,
            "extra_data_dirs": [annotations / split for split in EXTRA_SPLITS],
        },
        "kern": {"data_dir": annotations},
        "referring_relationships": {"data_dir": images, "frozen_from": runs / "dsr"},
        "reasoning": {"data_dir": images, "knowledge_dir": annotations / "train"},
    }
    reports = {}
    for package, package_flags in training_flags.items():
        train, evaluate = (
            getattr(importlib.import_module(f"{package}.{name}"), name)
            for name in ("train", "evaluate")
        )
        adapter = {} if package == _ADAPTER else {"adapter": runs / _ADAPTER}
        train(recipe=PRETRAINED, save_dir=runs / package, **package_flags, **adapter)
        reports[package] = evaluate(
            model_checkpoint=runs / package, data_dir=test_split, cache=True
        )
        if options.install:
            destination = Path(importlib.import_module(package).__path__[0], PRETRAINED)
            destination.mkdir(exist_ok=True)
            for name in _SHIPPED_FILES:
                shutil.copyfile(runs / package / name, destination / name)
    return reports


if __name__ == "__main__":
    run_model_command(pretrain, PretrainOptions)
