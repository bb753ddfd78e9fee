"""The flags and the result of `dsr.finetune`. This module does not import TensorFlow."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field, PositiveFloat, PositiveInt

from data.common.flags import REQUIRED, Flags, flag
from visrel.options import PRETRAINED, ProperFraction


@dataclass(frozen=True, kw_only=True)
class FinetuneOptions(Flags):
    data_dir: Path = flag(REQUIRED, "a prepared data set of images, with train and optionally val")
    save_dir: Path = flag(REQUIRED, "the run directory; repeating the command resumes the run")
    model_checkpoint: Path = flag(Path(PRETRAINED), "the open-vocabulary DSR run to start from")
    from_scratch: bool = flag(
        False, "use only the architecture of --model-checkpoint, to measure what its weights add"
    )
    overwrite: bool = flag(False, "delete the existing run in --save-dir")
    val_percent: ProperFraction = flag(
        0.2, "the fraction of train held out if there is no val split; 0 scores the training images"
    )
    detector_epochs: PositiveInt = flag(2, "the number of epochs for the detector's adapter")
    detector_lr: PositiveFloat = flag(1e-3, "the learning rate of the detector's adapter")
    epochs: PositiveInt = flag(8, "the number of epochs for the predicate network")
    lr: PositiveFloat = flag(
        2e-4, "the learning rate of the predicate network divided by 10, as in train"
    )
    batch_size: PositiveInt = flag(4, "the number of images per step, over all devices")
    seed: Annotated[int, Field(ge=0, lt=2**32)] = flag(
        1234, "the random seed for data order and dropout"
    )
    devices: tuple[str, ...] = flag(
        (), "the devices to train on, such as GPU:0 GPU:1 (default: all GPUs)"
    )
    cache: bool = flag(True, "cache the encoded images on disk, so that each is encoded once")
    cache_dir: Path | None = flag(None, "the cache directory (default: inside the split)")


class FinetuneResult(NamedTuple):
    """Relationship R@50 with one predicate per pair, from pixels, on the validation images.

    Attributes:
        before: the score of the starting weights.
        after: the score of the best checkpoint. It equals `before` only for the starting weights.
    """

    before: float
    after: float
