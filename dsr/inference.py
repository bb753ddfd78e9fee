"""Scores the box pairs of one image in a TensorFlow graph, for every command and for export."""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from data.sequence import Arrays
from dsr.config import Options
from dsr.priors import compute_predicate_prior, compute_relationship_scores, get_triplet_counts
from visrel.inference import tracing
from visrel.inference.tracing import call_unbatched, get_image_size, trace_function
from visrel.layers.core import Tensor
from visrel.layers.pairs import map_pairs_in_chunks
from visrel.layers.resizing import compute_resize_scale, resize_image
from visrel.model_definition import Run

_PAIRS_PER_CHUNK = 512


def resize_input_image(pixels: Tensor, options: Options) -> Tensor:
    """Resizes `(height, width, 3)` pixels to the backbone's float32 input."""
    scale = compute_resize_scale(tf.shape(pixels)[:2], options.short_side, options.long_side)
    return resize_image(pixels, scale)


class AppearanceFeatures:
    """Runs the backbone on one image, and pools features for any of its boxes and pairs."""

    def __init__(self, run: Run[Options], pixels: Tensor) -> None:
        self._regions = run.get_submodel("regions")
        self._appearance = run.get_submodel("appearance")
        self._image_size = get_image_size(pixels)
        image = resize_input_image(pixels, run.options)
        self._backbone_outputs = call_unbatched(run.backbone, {"image": image})

    def __call__(self, boxes: Tensor, pairs: Tensor) -> dict[str, Tensor]:
        """Returns `box_features` of shape `(num_boxes, dim)` and `union_features` per pair."""
        regions = self._regions(boxes[None], pairs[None], self._image_size[None])
        # Equal regions, such as the unions of (i, j) and (j, i), pass through fc6 only once.
        unique_regions, indices = tf.raw_ops.UniqueV2(x=tf.concat(regions, axis=1)[0], axis=[0])
        inputs = self._backbone_outputs | {"boxes": tf.ensure_shape(unique_regions, (None, 4))}
        features = tf.gather(call_unbatched(self._appearance, inputs)["features"], indices)
        box_count = tf.shape(boxes)[0]
        return {"box_features": features[:box_count], "union_features": features[box_count:]}


def join_outputs(outputs: dict[str, Tensor]) -> Tensor:
    """Returns `(..., num_predicates + 1)`: the scores, and the log probability of any relation."""
    scores, logits = outputs["scores"], outputs.get("relatedness")
    relatedness = tf.zeros_like(scores[..., :1]) if logits is None else tf.math.log_sigmoid(logits)
    return tf.concat([scores, relatedness], axis=-1)


def compute_raw_scores(
    run: Run[Options],
    pixels: Tensor,
    image_size: Tensor,
    boxes: Tensor,
    class_vectors: Tensor,
    pairs: Tensor,
) -> Tensor:
    """Returns the result of `join_outputs` for `pairs`. `image_size` is width and height."""
    appearance = AppearanceFeatures(run, pixels) if run.options.pixels else None

    def score_chunk(chunk: Tensor) -> Tensor:
        # Restricting the inputs to the chunk's own boxes bounds its cost.
        box_indices, local_indices = tf.unique(tf.reshape(chunk, (-1,)))
        inputs = {
            "size": image_size,
            "boxes": tf.gather(boxes, box_indices),
            "vectors": tf.gather(class_vectors, box_indices),
            "pairs": tf.reshape(local_indices, (-1, 2)),
            "sources": tf.fill(tf.shape(chunk)[:1], -1),
        }
        inputs["candidate_pairs"] = inputs["pairs"]
        if appearance:
            inputs |= appearance(inputs["boxes"], inputs["pairs"])
        return join_outputs(call_unbatched(run.head, inputs))

    return map_pairs_in_chunks(score_chunk, pairs, _PAIRS_PER_CHUNK, run.options.num_predicates + 1)


def compute_ranking_scores(
    run: Run[Options], raw_scores: Tensor, labels: Tensor, pairs: Tensor, confidences: Tensor
) -> Tensor:
    """Returns log-domain scores that are comparable across pairs. Label -1 has no prior."""
    prior = None
    if run.options.loss == "ranking":
        table = compute_predicate_prior(get_triplet_counts(run.priors), run.options.prior_smoothing)
        rows = np.pad(table.rows, [(1, 0), (0, 0)]).astype(np.float32)
        row_indices = tf.gather_nd(np.pad(table.index + 1, (1, 0)), tf.gather(labels, pairs) + 1)
        prior = tf.gather(rows, row_indices)
    scores, relatedness = raw_scores[:, :-1], raw_scores[:, -1:]
    return compute_relationship_scores(scores, prior, pairs, confidences) + relatedness


class PairScorer:
    """The functions of this module for NumPy arrays. Each is traced once, on first use."""

    def __init__(self, run: Run[Options]) -> None:
        vectors_spec = tf.TensorSpec((None, run.options.vector_dim))
        scores_spec = tf.TensorSpec((None, run.options.num_predicates + 1))
        self.compute_raw_scores = trace_function(
            functools.partial(compute_raw_scores, run),
            *(tracing.PIXELS, tracing.SIZE, tracing.BOXES, vectors_spec, tracing.PAIRS),
        )
        self.compute_ranking_scores = trace_function(
            functools.partial(compute_ranking_scores, run),
            *(scores_spec, tracing.LABELS, tracing.PAIRS, tracing.SCORES),
        )
        self.compute_appearance_features = trace_function(
            lambda pixels, boxes, pairs: AppearanceFeatures(run, pixels)(boxes, pairs),
            *(tracing.PIXELS, tracing.BOXES, tracing.PAIRS),
        )
        self.call_head: Callable[[Arrays], Arrays] = tracing.trace_model(run.head)
