"""The interface between a model package and the shared training and inference code."""

import copy
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from data.sequence import Arrays, EpochBatches, Example
from data.store import Store
from data.vocabulary import LabelMap, Vocabulary
from visrel.cache import FeatureCache
from visrel.layers.core import Tensor, iterate_nested_layers
from visrel.metrics.evaluator import Evaluator
from visrel.options import InferencePrecision, TrainOptions
from visrel.results import InputImage, Prediction


class Signature(NamedTuple):
    """An exported function of one image. It is numeric, so that every format can trace it.

    Attributes:
        compute: maps `(height, width, 3)` uint8 pixels and the other inputs to named outputs.
            `visrel.inference.serving` lists the inputs and outputs that contain ids.
        input_specs: the named inputs besides the pixels.
        classes: the names of the class ids.
        special_labels: further class names that the inputs accept, with their ids.
    """

    compute: Callable[..., dict[str, Tensor]]
    input_specs: Sequence[tf.TensorSpec]
    classes: LabelMap
    special_labels: Mapping[str, int] = {}

    @property
    def class_ids(self) -> list[int]:
        """The id of each name in `classes`, and then of each in `special_labels`."""
        return [*range(len(self.classes)), *self.special_labels.values()]


type Signatures = dict[str, Callable[[], Signature]]
"""Builds each signature on demand, because some load large weights. The first is the default."""


@dataclass(frozen=True)
class Run[OptionsT: TrainOptions]:
    """A model with the options, vocabulary and priors that it was built from.

    Attributes:
        priors: the result of `ModelDefinition.count_priors` for the training split.
        cache: stores the outputs of frozen layers. None if each image is processed only once.
        checkpoint_path: the file that the weights were loaded from. None during training.
        is_end_to_end: whether training fits the entire model even if its backbone is frozen.
        is_quantized: whether OWL-ViT's image encoder computes in int8.
    """

    options: OptionsT
    vocabulary: Vocabulary
    priors: Arrays
    model: keras.Model
    cache: FeatureCache | None = None
    checkpoint_path: Path | None = None
    is_end_to_end: bool = False
    is_quantized: bool = False
    _resources: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)
    _lock: threading.RLock = field(default_factory=threading.RLock, init=False, repr=False)

    @property
    def backbone(self) -> keras.Model:
        """The submodel that computes features from pixels."""
        return self.get_submodel("backbone")

    @property
    def head(self) -> keras.Model:
        """The submodel that follows the backbone."""
        return self.get_submodel("head")

    @property
    def encoder_precision(self) -> InferencePrecision:
        """The precision of OWL-ViT's image encoder."""
        return "int8" if self.is_quantized else self.options.precision

    @property
    def is_fitted_on_pixels(self) -> bool:
        """Whether a training batch contains images, and not the backbone's features."""
        return self.is_end_to_end or self.options.trains_backbone  # type: ignore[attr-defined]

    @property
    def fitted_model(self) -> keras.Model:
        return self.model if self.is_fitted_on_pixels else self.head

    def with_options(self, options: OptionsT) -> Run[OptionsT]:
        """Returns a copy that shares the resources, which must not depend on what differs."""
        run = copy.copy(self)
        object.__setattr__(run, "options", options)
        return run

    def get_submodel(self, name: str) -> keras.Model:
        """Returns the model or layer called `name`, at any nesting depth."""
        return next(layer for layer in iterate_nested_layers(self.model) if layer.name == name)

    def get_or_create_resource[T](self, create: Callable[[Run[OptionsT]], T]) -> T:
        """Returns `create(self)`, which is computed once per run.

        Training, validation and sample images share one set of traced functions this way.
        """
        with self._lock:
            if create not in self._resources:
                self._resources[create] = create(self)
        return self._resources[create]


class TrainingTask(NamedTuple):
    """The arguments of `compile` and `fit`.

    Attributes:
        model: the run's model, or its head if the backbone's features are cached.
        losses: for each trained output, a function from targets and predictions to the
            `(batch_size, num_rows)` losses.
        sample_batches, load_example: see `data.sequence.BatchSequence`.
    """

    model: keras.Model
    losses: dict[str, Callable[[Tensor, Tensor], Tensor]]
    sample_batches: Callable[[np.random.Generator], EpochBatches]
    load_example: Callable[[Any, np.random.Generator], Example]


class EvaluatorFactory[OptionsT: TrainOptions](Protocol):
    """Creates an evaluator. `options` are the package's evaluation flags, which have defaults.

    With `is_validation`, it may omit the metrics that do not select a checkpoint.
    """

    def __call__(
        self, run: Run[OptionsT], store: Store, options: Any = ..., *, is_validation: bool
    ) -> Evaluator[Any]: ...


@dataclass(frozen=True, kw_only=True)
class ModelDefinition[OptionsT: TrainOptions]:
    """The functions that train, evaluate, predict and export need from a model package.

    Attributes:
        name: identifies the package in `run.json`.
        build_model: builds the model from the options and the priors.
        count_priors: computes the arrays that are stored with a run from the training split.
        draw_sample_predictions: visualizes predictions on a few scenes, for TensorBoard.
        build_predictor: binds the predictor to the flags of `predict` and to all image names.
        build_signatures: binds the exported functions to the flags of `export`.
        validation_overrides: option values that disable augmentation, for validation batches.
    """

    name: str
    options: type[OptionsT]
    build_model: Callable[[OptionsT, Arrays | None], keras.Model]
    count_priors: Callable[[OptionsT, Store], Arrays]
    build_training_task: Callable[[Run[OptionsT], Store], TrainingTask]
    create_evaluator: EvaluatorFactory[OptionsT]
    draw_sample_predictions: Callable[[Run[OptionsT], Store], list[Image.Image]]
    build_predictor: Callable[[Run[OptionsT], Any, list[str]], Callable[[InputImage], Prediction]]
    build_signatures: Callable[[Run[OptionsT], Any], Signatures]
    validation_overrides: Mapping[str, Any] = field(default_factory=dict)
