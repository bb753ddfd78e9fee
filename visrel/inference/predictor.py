"""The base class of the predictors, and the interface of the detectors that supply their boxes."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import keras
from numpy.typing import ArrayLike

from data.detections import Detections
from data.errors import InputError
from data.store import Store
from data.vocabulary import LabelMap
from visrel.cache import FeatureCache
from visrel.inference.inputs import convert_names, convert_to_detections, validate_boxes_in_image
from visrel.model_definition import Run
from visrel.options import TrainOptions
from visrel.results import InputImage


class Detector(ABC):
    """A source of named boxes.

    Attributes:
        class_names: every name that its detections can have.
        description: its name, threshold and NMS, for the protocol of a report.
        is_user_input: whether the boxes come from the user's file and not from a network. A
            predictor then rejects an invalid box or name instead of dropping it.
    """

    class_names: LabelMap
    description: str
    is_user_input = False

    @abstractmethod
    def detect(self, image: InputImage) -> Detections:
        """Returns the detections in the pixel coordinates of `image`."""

    def has_image(self, image_name: str | None) -> bool:
        """Returns False if the detections come from a file that does not list the image."""
        return True

    def load_weights(self) -> None:  # noqa: B027  Most detectors load them on construction.
        """Loads any weights that would otherwise be loaded by the first call of `detect`."""

    def with_classes(self, class_names: Sequence[str]) -> Detector:
        """Returns a detector for other class names that shares this one's network."""
        raise InputError("classes requires an OWL-ViT detector, such as that of a pretrained run.")

    def create_split_loader(
        self, store: Store, cache: FeatureCache | None
    ) -> Callable[[int], Detections]:
        """Returns a function from a scene's index to its detections, for prefetching threads."""
        lock = threading.Lock()

        def load_detections(index: int) -> Detections:
            image = InputImage(store.read_image(index), store[index].name)
            with lock:
                return self.detect(image)

        return load_detections


class Predictor[OptionsT: TrainOptions]:
    """A loaded model. It validates its inputs, prints nothing, and may be shared by threads.

    Args:
        detector: supplies the boxes when a call passes none.
    """

    def __init__(self, run: Run[OptionsT], detector: Detector | None = None) -> None:
        self._run = run
        self._detector = detector

    @property
    def model(self) -> keras.Model:
        return self._run.model

    @property
    def _has_user_detector(self) -> bool:
        return self._detector is not None and self._detector.is_user_input

    def _get_detections(
        self,
        image: InputImage,
        boxes: Detections | ArrayLike | None,
        names: Sequence[str] | None = None,
        scores: ArrayLike | None = None,
        classes: Sequence[str] | None = None,
    ) -> Detections:
        """Returns the validated `boxes` of the caller, or else those of the detector."""
        if isinstance(boxes, Detections):
            boxes, names, scores = boxes
        if boxes is not None and classes is not None:
            raise InputError("classes selects what to detect, so it cannot be used with boxes.")
        if boxes is not None:
            return validate_boxes_in_image(convert_to_detections(boxes, names, scores), image)
        if names is not None or scores is not None:
            raise InputError("names and scores require boxes.")
        detector = self._detector
        if detector is None:
            raise InputError(NO_DETECTOR_MESSAGE)
        if classes is not None:
            detector = detector.with_classes(convert_names(classes, "classes"))
        if not detector.has_image(image.name):
            raise InputError(f"No boxes are listed for {image.name}.")
        detections = detector.detect(image)
        if detector.is_user_input:
            return validate_boxes_in_image(detections, image)
        return self._adapt_detections(detections.clip_to_image(*image.content.size))

    def _adapt_detections(self, detections: Detections) -> Detections:
        """Reconciles the class names of a detection network with the model's vocabulary."""
        return detections


NO_DETECTOR_MESSAGE = "This run has no detector. Give --boxes or --detector, or boxes= in Python."
