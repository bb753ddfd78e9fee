"""Translates the command lines of the released code, whose settings are `--set KEY VALUE` pairs."""

import itertools
from collections.abc import Iterator, Sequence

from data.errors import InputError

_NET_ARGUMENTS = {
    "res50": ["--cnn=resnet", "--form=baseline"],
    "res50_local": ["--cnn=resnet", "--form=local"],
}
_SETTING_FLAGS = {
    "MEM.C": "--memory-dim",
    "MEM.INIT_H": "--init-height",
    "MEM.INIT_W": "--init-width",
    "MEM.CROP_SIZE": "--crop-size",
    "MEM.CONV": "--gate-kernel",
    "MEM.CT_L": "--context-layers",
    "MEM.CT_FCONV": "--context-first-kernel",
    "MEM.CT_CONV": "--context-kernel",
    "MEM.FC_L": "--fc-layers",
    "MEM.FC_C": "--fc-dim",
    "MEM.IN_L": "--input-layers",
    "MEM.IN_CONV": "--input-kernel",
    "MEM.BETA": "--beta",
    "MEM.WEIGHT": "--memory-weight",
    "MEM.WEIGHT_FINAL": "--fused-weight",
    "TRAIN.RATE": "--lr",
    "TRAIN.GAMMA": "--lr-reduce-rate",
    "TRAIN.WEIGHT_DECAY": "--weight-decay",
    "TRAIN.IMS_PER_BATCH": "--batch-size",
    "TRAIN.MAX_SIZE": "--long-side",
    "RNG_SEED": "--seed",
}
REJECTED_TRAINING_FLAGS = {
    "--cfg": "pass its settings after --set, or as flags in a --recipe file",
    "--weight": "remove it, because ImageNet weights are downloaded, or pass a run as --init-from",
    "--imdb": "convert the data with data.prepare, and pass it as --data-dir",
    "--imdbval": "pass a prepared split as --val-data-dir",
    "--iters": "divide it by the number of steps per epoch, and pass that as --epochs",
    "--tag": "name the run with --save-dir",
    "TRAIN.STEPSIZE": "divide each step by --iters, and pass those fractions as --lr-cuts",
}
REJECTED_EVALUATION_FLAGS = {
    "--imdb": "pass a prepared split as --data-dir",
    "--tag": "name the report with --output",
    "--visualize": "run reasoning.predict with --output-dir",
} | dict.fromkeys(("--cfg", "--net", "--set"), "remove it, because the run stores its settings")


def expand_training_arguments(arguments: Sequence[str]) -> list[str]:
    """Replaces `--net` and `--set`, with the values up to the next flag, by our own flags."""
    groups: list[list[str]] = [[]]
    for argument in arguments:
        if argument.startswith("--"):
            groups.append([])
        is_assignment = argument.startswith(("--net=", "--set="))
        groups[-1] += argument.split("=", 1) if is_assignment else [argument]
    return list(itertools.chain.from_iterable(map(_expand_flag, groups)))


def _expand_flag(arguments: list[str]) -> Iterator[str]:
    match arguments:
        case ["--net", name] if name in _NET_ARGUMENTS:
            yield from _NET_ARGUMENTS[name]
        case ["--net", *_]:
            raise InputError(
                f"{' '.join(arguments)} is not supported: pass {' or '.join(_NET_ARGUMENTS)}, or "
                "select the model with --cnn and --form."
            )
        case ["--set", *values] if len(values) % 2:
            raise InputError(f"--set needs KEY VALUE pairs, but has {' '.join(values)}.")
        case ["--set", *values]:
            yield from itertools.starmap(
                _translate_setting, itertools.batched(values, 2, strict=True)
            )
        case _:
            yield from arguments


def _translate_setting(key: str, value: str) -> str:
    if key in _SETTING_FLAGS:
        return f"{_SETTING_FLAGS[key]}={value}"
    if key in REJECTED_TRAINING_FLAGS:
        return key  # Reported in one error with the other rejected flags.
    match key:
        case "MEM.ITER" if value.isdecimal():
            return f"--rounds={int(value) - 1}"  # ITER counts the base prediction.
        case "TRAIN.SCALES":
            return f"--short-side={value.strip('()[], ')}"
        case "TRAIN.USE_FLIPPED" if value in ("True", "False"):
            return "--mirror" if value == "True" else "--no-mirror"
    raise InputError(f"--set {key} {value} is not supported: remove it, or see --help for a flag.")
