"""The parts of an export that are specific to open-vocabulary runs."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from data.errors import InputError
from data.vocabulary import LabelMap
from visrel.detector.owlvit.detector import OwlVit, create_class_list, get_default_classes
from visrel.detector.owlvit.scorer import get_token_scorer
from visrel.inference.inputs import read_class_flag
from visrel.inference.options import ClassExportOptions, GraphExportOptions, SelectionOptions
from visrel.inference.readable import Objects
from visrel.inference.selection import SceneGraphBuilder
from visrel.layers.core import Tensor
from visrel.model_definition import Run, Signature, Signatures

type ObjectPairScoring = Callable[[Tensor, Objects], tuple[Tensor, Tensor]]
"""Like `visrel.inference.selection.PairScoring`, with the image's pixels as the first argument."""


def select_output_classes(run: Run[Any], options: ClassExportOptions) -> LabelMap:
    """Returns the classes that a signature chooses among: those that `predict` would use."""
    if options.classes is None:
        return get_default_classes(run)
    if not run.options.is_open_vocabulary:
        raise InputError("--classes requires an open-vocabulary run, such as a pretrained one.")
    return create_class_list(read_class_flag(options.classes))


def select_input_classes(run: Run[Any], options: ClassExportOptions) -> LabelMap:
    """Returns the classes that a signature accepts. By default, they include the run's own."""
    classes = select_output_classes(run, options)
    if options.classes is not None:
        return classes
    own_classes = run.vocabulary.objects
    other_names = (name for name in classes if own_classes.find_id(name) is None)
    return LabelMap([*own_classes, *other_names], "class")


def list_graph_signatures(
    run: Run[Any],
    options: GraphExportOptions,
    create_pair_scoring: Callable[[LabelMap], ObjectPairScoring],
) -> Signatures:
    """Returns `scene_graph`, which is `predict` from pixels to triplets, if `run` has OWL-ViT."""
    is_selected = not options.signatures or "scene_graph" in options.signatures
    has_flags = options.selection != SelectionOptions().selection
    if (has_flags or options.detector_threshold is not None) and not (
        run.options.is_open_vocabulary and is_selected
    ):
        raise InputError(
            "--k, --top, --min-score, --one-way, --readable and --detector-threshold apply only "
            "to the signature scene_graph of an open-vocabulary run."
        )

    def build_signature() -> Signature:
        classes = select_output_classes(run, options)
        threshold, precision = options.detector_threshold, run.encoder_precision
        detector = OwlVit(get_token_scorer(run), classes, threshold, precision)
        detector.load_weights()
        builder = SceneGraphBuilder(run, options, is_detected=True)
        score_pairs = create_pair_scoring(classes)

        def compute_graph(pixels: Tensor) -> dict[str, Tensor]:
            objects = detector.detect_in_pixels(pixels)
            has_area = tf.reduce_all(objects.boxes[:, 2:] > objects.boxes[:, :2], axis=1)
            return builder.compute_graph(
                objects.select(has_area), functools.partial(score_pairs, pixels)
            )

        return Signature(compute_graph, [], classes)

    return {"scene_graph": build_signature} if run.options.is_open_vocabulary else {}
