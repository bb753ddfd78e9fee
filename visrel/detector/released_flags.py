"""The flags of KERN's released code, whose detector and relation scripts share one parser."""

import itertools
from collections.abc import Sequence
from typing import ClassVar

from data.common.flags import Flags, format_flag_name
from data.errors import InputError

GRAPH_FLAGS = tuple(
    name.format(graph)
    for graph in ("obj", "rel")
    for name in (
        *("use_ggnn_{}", "use_{}_knowledge"),
        *("ggnn_{}_time_step_num", "ggnn_{}_hidden_dim", "ggnn_{}_output_dim"),
    )
)
GRAPH_ALIASES = {"-m": "--mode"} | {f"-{name}": format_flag_name(name) for name in GRAPH_FLAGS}
SHARED_ALIASES = {
    "-b": "--batch-size",
    "-clip": "--clip",
    "-pooling_dim": "--pooling-dim",
    "-resnet": "--cnn=resnet",
}
TRAINING_ALIASES = {
    "-ckpt": "--init-from",
    "-save_dir": "--save-dir",
    "-nepoch": "--epochs",
    "-lr": "--lr",
    "-adam": "--opt=adam",
    "-l2": "--sgd-weight-decay",
    "-adamwd": "--adam-weight-decay",
}


class KernReleaseFlags(Flags):
    """The base of the options of every command that replaces one of those scripts."""

    rejected_flags: ClassVar = {
        "-ngpu": "train uses all GPUs, or --devices, and -b is the total over them",
        "-nwork": "remove it, because threads load the data",
        "-p": "remove it, because a progress bar shows every step",
        "-val_size": "pass --val-size to data.prepare --format vg-sgg",
        "-tb_log_dir": "point TensorBoard at the run directory",
        "-proposals": "pass another system's boxes to kern.evaluate as --detections",
        "-test": "pass the test split to evaluate as --data-dir",
        "-cache": "kern.predict saves predictions, and visrel.recall scores them",
        "-save_rel_recall": "pass --output FILE.json or --chart FILE.png to kern.evaluate",
    } | dict.fromkeys(
        ("-obj_knowledge", "-rel_knowledge"),
        "kern.train counts the table from the training split, or from --knowledge-dir",
    )

    @classmethod
    def translate_released_arguments(cls, arguments: Sequence[str]) -> list[str]:
        translated_arguments = super().translate_released_arguments(arguments)
        for name, value in itertools.pairwise(arguments):
            if name == "-ckpt" and value.endswith(".tar"):
                raise InputError(
                    f"-ckpt {value} names a PyTorch checkpoint, which cannot be loaded. Pass the "
                    "--save-dir of a run of kern.train or visrel.detector.train."
                )
        return translated_arguments
