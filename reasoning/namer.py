"""The reasoning predictor, its TensorBoard samples, and its exported signature."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike
from PIL import Image

from data.detections import Detections
from data.errors import InputError
from data.store import Store
from data.vocabulary import LabelMap
from reasoning.config import Options, PredictOptions
from reasoning.inference import RegionClassifier, classify_boxes
from reasoning.results import ClassifiedRegions
from reasoning.token_matching import OpenClassifier
from visrel.detector.box_sources import create_detector, get_own_detector, iterate_sample_images
from visrel.detector.owlvit.detector import OwlVit, create_class_list, get_default_classes
from visrel.detector.owlvit.signatures import select_output_classes
from visrel.inference import serving
from visrel.inference.inputs import ImageLike, convert_names, load_input_image, read_class_flag
from visrel.inference.options import ClassExportOptions, DetectorOptions
from visrel.inference.predictor import NO_DETECTOR_MESSAGE, Detector, Predictor
from visrel.inference.selection import select_confident_objects, select_distinct_objects
from visrel.inference.tracing import get_image_size
from visrel.layers.core import Tensor
from visrel.model_definition import Run, Signature, Signatures


class Namer(Predictor[Options]):
    """Classifies the boxes of an image from their appearance and context.

    Args:
        classes: the default candidates of an open-vocabulary run.
    """

    def __init__(
        self,
        run: Run[Options],
        detector: Detector | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        super().__init__(run, detector or get_own_detector(run, classes))
        self._classifier = run.get_or_create_resource(RegionClassifier)
        self._open_classifier = None
        self._classes = get_default_classes(run)
        if run.options.open_vocabulary:
            self._open_classifier = run.get_or_create_resource(OpenClassifier)
        self._classes = self._select_classes(classes)

    def load_weights(self) -> None:
        """Loads the weights that the first call would otherwise load."""
        if self._open_classifier:
            self._open_classifier.encoder.load_weights()

    def __call__(
        self,
        image: ImageLike,
        boxes: Detections | ArrayLike | None = None,
        *,
        classes: Sequence[str] | None = None,
    ) -> ClassifiedRegions:
        """Classifies the `(num_boxes, 4)` boxes, or else those of the detector.

        An open-vocabulary run chooses among `classes`, which may be any names.
        """
        class_names, image = self._select_classes(classes), load_input_image(image)
        is_own_detector = isinstance(self._detector, OwlVit) and boxes is None
        objects = self._get_detections(image, boxes, classes=classes if is_own_detector else None)
        if is_own_detector:
            objects = select_confident_objects(select_distinct_objects(objects))
        if classifier := self._open_classifier:
            probabilities = classifier.classify_boxes(image.content, objects.boxes, class_names)
        else:
            pixels = np.asarray(image.content)
            probabilities = self._classifier.classify_boxes(pixels, objects.boxes)
        return ClassifiedRegions.from_probabilities(
            image, objects.boxes, probabilities, class_names, self._run.options.prediction_names
        )

    def _select_classes(self, classes: Sequence[str] | None) -> LabelMap:
        if classes is None:
            return self._classes
        if not self._open_classifier:
            raise InputError("classes requires an open-vocabulary run, such as the pretrained one.")
        return create_class_list(convert_names(classes, "classes"))


def create_namer(run: Run[Options], options: DetectorOptions, image_names: list[str]) -> Namer:
    """`--classes` selects the candidates for the boxes, and also what OWL-ViT detects."""
    classes = None if options.classes is None else read_class_flag(options.classes)
    detector = create_detector(
        options, run, image_names, None if classes is None else create_class_list(classes)
    )
    namer = Namer(run, detector, classes)
    namer.load_weights()
    return namer


def build_predictor(run: Run[Options], options: PredictOptions, image_names: list[str]) -> Namer:
    if not (options.has_boxes or run.options.open_vocabulary):
        raise InputError(NO_DETECTOR_MESSAGE)
    return create_namer(run, options, image_names)


def draw_sample_predictions(run: Run[Options], store: Store) -> list[Image.Image]:
    namer = Namer(run)
    samples = iterate_sample_images(store, pixels=True)
    return [namer(image, objects).to_image() for image, objects in samples]


def build_signatures(run: Run[Options], options: ClassExportOptions) -> Signatures:
    class_names = select_output_classes(run, options)
    if run.options.open_vocabulary:
        classifier = run.get_or_create_resource(OpenClassifier)
        classifier.encoder.load_weights()
        classes = classifier.encode_classes(class_names)

    def name_boxes(pixels: Tensor, boxes: Tensor) -> dict[str, Tensor]:
        if run.options.open_vocabulary:
            tokens = classifier.encoder.encode_pixels(pixels)
            probabilities = classifier.classify_tokens(
                tokens, get_image_size(pixels), boxes, *map(tf.constant, classes)
            )
        else:
            probabilities = classify_boxes(run, pixels, boxes)
        labels = tf.argmax(probabilities, axis=2, output_type=tf.int32)
        return {
            "labels": labels[:, -1],
            "scores": tf.reduce_max(probabilities[:, -1], axis=1),
            "probabilities": probabilities[:, -1],
            "round_labels": labels[:, :-1],
        }

    return {"name_boxes": lambda: Signature(name_boxes, [serving.BOXES], class_names)}
