"""The training flags that all model packages share. This module does not import TensorFlow."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from data.common.flags import Flags, flag
from data.errors import InputError

Fraction = Annotated[float, Field(ge=0, le=1)]
ProperFraction = Annotated[float, Field(ge=0, lt=1)]
Optimizer = Literal["rms", "adam", "adagrad", "adadelta", "sgd"]
Schedule = Literal["constant", "plateau", "cosine", "steps"]
Precision = Literal["float32", "tf32", "bfloat16"]
InferencePrecision = Literal[Precision, "int8"]
"""int8 applies to OWL-ViT's image encoder alone."""

PRETRAINED = "pretrained"
"""The name of the run that a package ships, which is accepted wherever a run is."""

STORED_PATH = "<path>"
"""Replaces the path of an input in a run's stored options."""

ADAPTER_PACKAGE_DIRECTORY = Path(__file__).parent / "detector" / "owlvit"


def is_pretrained(run_path: Path | str | None) -> bool:
    """Returns whether `run_path` denotes a shipped run. A user's run of that name has priority."""
    return run_path is None or (
        str(run_path) == PRETRAINED and not Path(run_path, "run.json").exists()
    )


def resolve_run_path(run_path: Path | str | None, package_directory: Path) -> Path:
    """Returns `run_path`, or the package's own run directory if it denotes that."""
    if run_path is not None and not is_pretrained(run_path):
        return Path(run_path)
    if not (package_directory / PRETRAINED).is_dir():
        raise InputError("This model has no pretrained run. Give the path of a run directory.")
    return package_directory / PRETRAINED


@dataclass(frozen=True, kw_only=True)
class TrainOptions(Flags):
    """Each model package adds its own flags, and may override these defaults."""

    predicts_relationships: ClassVar[bool] = True
    removed_flags: ClassVar[frozenset[str]] = frozenset()

    data_dir: Path | None = flag(
        None, "a prepared dataset, with train and optionally val", local=True
    )
    train_data_dir: Path | None = flag(
        None, "a prepared split, to use instead of train", local=True
    )
    val_data_dir: Path | None = flag(None, "a prepared split, to use instead of val", local=True)
    save_dir: Path | None = flag(
        None, "the run directory; repeating the command resumes the run", local=True
    )
    overwrite: bool = flag(False, "delete the existing run in --save-dir", local=True)
    devices: tuple[str, ...] = flag(
        (), "the devices to train on, such as GPU:0 GPU:1 (default: all GPUs)", local=True
    )
    cache: bool = flag(True, "cache the outputs of frozen layers on disk", local=True)
    cache_dir: Path | None = flag(
        None, "the cache directory (default: inside the split)", local=True
    )
    log_images: bool = flag(
        False, "log validation images with their predictions for TensorBoard", local=True
    )
    log_steps: PositiveInt = flag(
        50, "the number of steps between losses and speeds in TensorBoard", local=True
    )
    log_val_loss: bool = flag(True, "compute the loss on the validation split", local=True)
    init_from: Path | None = flag(
        None, "a run to initialize the weights from; its vocabulary may differ", local=True
    )
    frozen_from: Path | None = flag(
        None, "a run to load the frozen weights from instead, such as a detector", local=True
    )

    variant: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")] | None = flag(
        None, "your own changes to the model, from a module in $VISREL_MODULES", legacy_value=None
    )
    val_percent: ProperFraction = flag(
        0.1, "the fraction of train held out if there is no val split; 0 selects the last epoch"
    )
    validate_initial: bool = flag(
        False,
        "validate the initial weights, and keep them as the best unless an epoch scores higher",
        legacy_value=False,
    )
    epochs: PositiveInt = flag(10, "passes over the training split")
    batch_size: PositiveInt = flag(1, "images per step, summed over all devices")
    opt: Optimizer = flag("adam", "the optimizer")
    lr: PositiveFloat = flag(1e-3, "the learning rate")
    adam_epsilon: PositiveFloat = flag(1e-8, "added to the square root of Adam's second moment")
    weight_decay: NonNegativeFloat = flag(
        0.0, "the multiple of each weight that is added to its gradient"
    )
    decoupled_decay: NonNegativeFloat = flag(
        0.0, "shrink each weight by this multiple of the learning rate, as AdamW", legacy_value=0.0
    )
    lr_schedule: Schedule = flag("constant", "the learning rate schedule")
    patience: NonNegativeInt = flag(
        0, "plateau: epochs without a lower validation loss to allow before a reduction"
    )
    lr_reduce_rate: Fraction = flag(
        0.1, "plateau and steps: the factor of each learning rate reduction"
    )
    lr_cuts: tuple[Fraction, ...] = flag(
        (0.875,), "steps: when to reduce the learning rate, as fractions of all steps"
    )
    seed: Annotated[int, Field(ge=0, lt=2**32)] = flag(
        1234, "the random seed for initial weights, data order and dropout"
    )
    precision: Precision = flag(
        "float32",
        "the dtype of the large layers; tf32 and bfloat16 are inexact, and faster on some hardware",
    )
    num_objects: PositiveInt = flag(
        100, "the number of classes for build_model; train reads it from the data"
    )
    num_predicates: NonNegativeInt = flag(
        70, "the number of predicates for build_model; train reads it from the data"
    )

    @classmethod
    def resolve_run_path(cls, run_path: Path | str | None) -> Path:
        assert cls.recipe_directory
        return resolve_run_path(run_path, cls.recipe_directory.parent)

    @property
    def has_data(self) -> bool:
        return bool(self.data_dir or self.train_data_dir)

    @property
    def is_open_vocabulary(self) -> bool:
        """Whether the run has an OWL-ViT detector, and accepts any class names."""
        return False

    @property
    def monitored_metrics(self) -> tuple[str, ...]:
        """The validation metrics whose mean selects the best epoch."""
        raise NotImplementedError

    @property
    def learning_rate(self) -> float:
        """The initial learning rate. Some original implementations scale `lr`."""
        return self.lr

    @property
    def clip_norm(self) -> float | None:
        """The maximum global gradient norm, or None for no clipping."""
        return None

    def has_weight_decay(self, weight_name: str) -> bool:
        """Returns whether `weight_decay` applies to the weight."""
        return True

    def get_learning_rate_factor(self, weight_name: str) -> float:
        """Returns the multiplier of the learning rate for the weight."""
        return 1.0

    def get_source_weight_names(self, weight_name: str) -> list[str]:
        """Returns the names to look up in the `init_from` checkpoint, in order of preference."""
        return [weight_name]

    @property
    def extra_input_splits(self) -> tuple[Path, ...]:
        """Additional prepared splits that the result depends on."""
        return ()

    @property
    def extra_input_runs(self) -> tuple[Path, ...]:
        """Runs that the result depends on, apart from `init_from` and `frozen_from`."""
        return ()

    @property
    def source_runs(self) -> list[Path]:
        """All runs that this one takes weights from."""
        return list(filter(None, (self.init_from, self.frozen_from, *self.extra_input_runs)))

    @property
    def extra_input_files(self) -> tuple[Path | str, ...]:
        """Flag values that may be paths of files whose content the result depends on."""
        return ()


@dataclass(frozen=True, kw_only=True)
class CountingOptions(TrainOptions):
    """Options of models whose priors are counted from annotations."""

    knowledge_dir: Path | None = flag(
        None,
        "a prepared split to count priors from; it needs no images (default: train)",
        local=True,
    )
    adapter: Path | None = flag(
        None, "the adapter run for --open-vocabulary (default: pretrained)", local=True
    )
    open_vocabulary: bool = flag(
        False, "include the OWL-ViT detector, and accept any class names", legacy_value=False
    )

    @property
    def is_open_vocabulary(self) -> bool:
        return self.open_vocabulary

    @property
    def adapter_path(self) -> Path:
        return resolve_run_path(self.adapter, ADAPTER_PACKAGE_DIRECTORY)

    @property
    def extra_input_runs(self) -> tuple[Path, ...]:
        return (self.adapter_path,) if self.open_vocabulary else ()

    @property
    def extra_input_splits(self) -> tuple[Path, ...]:
        return (self.knowledge_dir,) if self.knowledge_dir else ()


@dataclass(frozen=True, kw_only=True)
class KnowledgeOptions(CountingOptions):
    """Options of models that also use embeddings of the class names."""

    class_vectors: str = flag(
        "minilm", "minilm, random, a word2vec or fastText text file, or DSR's params_emb.pkl"
    )
    vector_dim: PositiveInt = flag(
        384, "the dimension of the class vectors; shorter ones are zero-padded"
    )

    def _validate_class_vectors(self) -> None:
        if self.open_vocabulary and self.class_vectors != "minilm":
            raise InputError("--open-vocabulary requires --class-vectors minilm.")

    @property
    def extra_input_files(self) -> tuple[Path | str, ...]:
        return (self.class_vectors,)
