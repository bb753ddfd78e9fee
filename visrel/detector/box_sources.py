"""Creates the detector that the flags select, and applies it to the scenes of a split."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from data.box_validation import BoxValidator
from data.detections import Detections
from data.errors import InputError
from data.formats.detection_files import read_detections
from data.scene import Scene
from data.source_ids import SourceIds
from data.store import Store
from data.vocabulary import LabelMap
from visrel.cache import FeatureCache
from visrel.detector.detr import Detr
from visrel.detector.inference import FasterRcnn
from visrel.detector.owlvit.detector import OwlVit
from visrel.detector.owlvit.paper import PAPER as ADAPTER
from visrel.detector.owlvit.scorer import TokenScorer, get_token_scorer
from visrel.detector.paper import PAPER
from visrel.inference.inputs import read_class_flag
from visrel.inference.options import BoxOptions, DetectorOptions
from visrel.inference.predictor import NO_DETECTOR_MESSAGE, Detector
from visrel.layers.precision import should_quantize
from visrel.model_definition import Run
from visrel.options import is_pretrained
from visrel.results import InputImage
from visrel.run_folder import find_checkpoint, load_run

NO_DETECTIONS_NOTICE = "No detection passed the threshold, so every score on detected boxes is 0. "

_SAMPLE_IMAGE_COUNT = 2
_MAX_BOXES_PER_SAMPLE = 10


class FileDetector(Detector):
    """Looks up detections by image name. See `read_detections` for the arguments."""

    description = "from a file, with no threshold or NMS"
    is_user_input = True

    def __init__(
        self,
        path: Path,
        image_names: list[str],
        classes: LabelMap,
        index_path: Path | None,
        source_ids: SourceIds | None = None,
    ) -> None:
        self._path = path
        self._detections = read_detections(path, image_names, classes, index_path, source_ids)
        names = (name for detections in self._detections.values() for name in detections.names)
        self.class_names = LabelMap.from_distinct(names, "class")

    def has_image(self, image_name: str | None) -> bool:
        return image_name in self._detections

    def validate_boxes(self, store: Store) -> None:
        """Raises `InputError` if the boxes are not in pixels of the images of `store`."""
        validator = BoxValidator(self._path)
        for scene in store:
            if scene.width:
                validator.add_boxes(self._get_detections(scene.name).boxes, scene.size, scene.name)
        validator.validate_totals()

    def detect(self, image: InputImage) -> Detections:
        return self._get_detections(image.name)

    def create_split_loader(
        self, store: Store, cache: FeatureCache | None
    ) -> Callable[[int], Detections]:
        return lambda index: self._get_detections(store[index].name)

    def _get_detections(self, image_name: str | None) -> Detections:
        return self._detections.get(image_name or "") or Detections.from_rows()


def get_own_detector(
    run: Run[Any], class_names: Sequence[str] | None = None, threshold: float | None = None
) -> OwlVit | None:
    """Returns the detector that an open-vocabulary run contains, or None for any other run."""
    if not run.options.is_open_vocabulary:
        return None
    scorer = get_token_scorer(run)
    class_names = scorer.default_classes if class_names is None else class_names
    return OwlVit(scorer, class_names, threshold, run.encoder_precision)


def create_detector(
    options: BoxOptions,
    run: Run[Any],
    image_names: list[str],
    classes: LabelMap | None = None,
    source_ids: SourceIds | None = None,
) -> Detector | None:
    """Returns the detector of `--detections` or `--detector`, or else `get_own_detector`.

    `classes` names the class ids in a pickle, and selects what OWL-ViT detects. `source_ids`
    defines the ids in COCO results.
    """
    threshold, name = options.detector_threshold, options.detector
    if not options.has_boxes and run.options.is_open_vocabulary:
        return get_own_detector(run, classes, threshold)
    if threshold is not None and not name:
        raise InputError("--detector-threshold needs --detector.")
    classes = classes or run.vocabulary.objects
    if options.detections:
        return FileDetector(
            options.detections, image_names, classes, options.detections_index, source_ids
        )
    if not name:
        return None
    precision = "float32" if options.precision in (None, "int8") else options.precision
    if name == "detr":
        return Detr(precision, threshold)
    if name == "owlvit":
        is_quantized = should_quantize(options.precision)
        return OwlVit(TokenScorer(), classes, threshold, "int8" if is_quantized else precision)
    if is_pretrained(name) or find_checkpoint(name)[1].paper == ADAPTER.name:
        return get_own_detector(load_run(ADAPTER, name, options.precision), classes, threshold)
    return FasterRcnn(load_run(PAPER, name, options.precision), threshold)


def create_prediction_detector(
    options: DetectorOptions, run: Run[Any], image_names: list[str]
) -> Detector | None:
    """Like `create_detector`, with `--classes` applied and the weights loaded."""
    detector = create_detector(options, run, image_names)
    if options.classes is not None:
        if not detector:
            raise InputError(NO_DETECTOR_MESSAGE)
        detector = detector.with_classes(read_class_flag(options.classes))
    if detector:
        detector.load_weights()
    return detector


class SplitDetector:
    """Applies a detector during evaluation, and counts the detections that cannot be used."""

    def __init__(self, detector: Detector, store: Store, cache: FeatureCache | None) -> None:
        self.detector = detector
        self.load_detections = detector.create_split_loader(store, cache)
        self._classes = store.vocabulary.objects
        self._total_count = self._usable_count = self._unlisted_image_count = 0

    @classmethod
    def from_options(cls, options: BoxOptions, run: Run[Any], store: Store) -> SplitDetector | None:
        """A split without pixels is evaluated without the run's own detector."""
        if not (options.has_boxes or store.has_images):
            return None
        image_names = [scene.name for scene in store]
        source_ids = store.read_source_ids() if options.detections else None
        detector = create_detector(options, run, image_names, store.vocabulary.objects, source_ids)
        if isinstance(detector, FileDetector):
            detector.validate_boxes(store)
        return cls(detector, store, run.cache) if detector else None

    def select_usable(
        self, detections: Detections, scene: Scene, allow_unnamed: bool = False
    ) -> Detections:
        """Drops the boxes that are outside the image or whose class the split does not have."""
        usable = detections.filter_by_class(self._classes, allow_unnamed)
        usable = usable.clip_to_image(scene.width, scene.height)
        self._unlisted_image_count += not self.detector.has_image(scene.name)
        self._total_count += len(detections.names)
        self._usable_count += len(usable.names)
        return usable

    def extend_protocol(self, protocol: str) -> str:
        """Adds the detector to a report's protocol. Raises `InputError` if no box was usable."""
        if self._total_count and not self._usable_count:
            raise InputError("No detection has a box inside its image and one of the run's names.")
        return (
            f"{'' if self._total_count else NO_DETECTIONS_NOTICE}{protocol} "
            f"Detections ({self.detector.description}): {self._usable_count:,} of "
            f"{self._total_count:,} are usable and of a known class; "
            f"{self._unlisted_image_count:,} scored images are not listed."
        )


def iterate_sample_images(store: Store, pixels: bool) -> Iterator[tuple[InputImage, Detections]]:
    """Yields the first images that have several boxes, each with its first ground-truth boxes."""
    indices = (index for index, scene in enumerate(store) if len(scene.boxes) > 1)
    for index in itertools.islice(indices, _SAMPLE_IMAGE_COUNT):
        objects = Detections.from_scene(store[index], store.vocabulary.objects)
        image = store.read_image(index) if pixels else store.read_image_or_blank(index)
        keep_mask = np.arange(len(objects.names)) < _MAX_BOXES_PER_SAMPLE
        yield InputImage(image, store[index].name), objects.select(keep_mask)
