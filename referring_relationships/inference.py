"""Locates queries in one image in a TensorFlow graph, for every command and for export."""

import functools
from collections.abc import Callable

import keras
import tensorflow as tf

from data.sequence import Arrays
from referring_relationships.config import Options
from referring_relationships.model import QUERY_FIELDS, ROLES
from referring_relationships.regions import convert_heatmaps_to_boxes
from visrel.inference.tracing import SIZE, call_unbatched, trace_function, trace_model
from visrel.layers.core import Tensor
from visrel.model_definition import Run


def locate_queries(
    run: Run[Options], pixels: Tensor, image_size: Tensor, triplets: Tensor, threshold: Tensor
) -> dict[str, Tensor]:
    """Returns `{role}_heatmap`, `{role}_boxes` and `{role}_scores` for subject and object.

    Args:
        pixels: the `(input_dim, input_dim, 3)` uint8 resized image.
        image_size: the width and height before resizing, which the boxes refer to.
        triplets: `(num_queries, 3)` subject, predicate and object ids.
    """
    heatmap_size = run.options.heatmap_size
    inputs = {field: triplets[:, index] for index, field in enumerate(QUERY_FIELDS)}
    outputs = call_unbatched(run.model, {"image": pixels} | inputs)
    results = {}
    for role in ROLES:
        heatmaps = tf.reshape(outputs[role], (-1, heatmap_size, heatmap_size))
        boxes, scores = convert_heatmaps_to_boxes(heatmaps, threshold)
        results[f"{role}_heatmap"] = heatmaps
        results[f"{role}_boxes"] = boxes * tf.tile(image_size, [2])
        results[f"{role}_scores"] = scores
    return results


class HeatmapModel:
    """The model and its submodels for NumPy arrays. Each is traced once, on first use."""

    def __init__(self, run: Run[Options]) -> None:
        self._run = run
        input_dim = run.options.input_dim
        self.locate_queries = trace_function(
            functools.partial(locate_queries, run),
            tf.TensorSpec((input_dim, input_dim, 3), tf.uint8),
            *(SIZE, tf.TensorSpec((None, 3), tf.int32), tf.TensorSpec(())),
        )
        self.call_head = trace_model(run.head)

    @functools.cached_property
    def call_backbone(self) -> Callable[[Arrays], Arrays]:
        return trace_model(self._run.backbone)

    @functools.cached_property
    def call_shift_layer(self) -> Callable[[Arrays], Arrays]:
        """Maps the head's inputs to the `attention` and `shifts` outputs of `AttentionShifts`."""
        attention, shifts = self._run.get_submodel("shifts").output
        outputs = {"attention": attention, "shifts": shifts}
        return trace_model(keras.Model(self._run.head.input, outputs))
