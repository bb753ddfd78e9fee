"""Image decoding, input validation and name lookup as TensorFlow operations, for exports.

Each function returns the same result as its counterpart in `data`, without Pillow or Python.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

import tensorflow as tf

from data import boxes as geometry
from data.scene import MAX_BOXES
from data.vocabulary import LabelMap, canonicalize_name
from visrel.inference import image_headers
from visrel.layers.core import Tensor

IMAGE = tf.TensorSpec((), tf.string, "image")
BOXES = tf.TensorSpec((None, 4), tf.float32, "boxes")
LABELS = tf.TensorSpec((None,), tf.int32, "labels")

CLASS_ID_KEYS = "labels", "round_labels", "subject", "object"
PREDICATE_ID_KEYS = "predicate", "predicates"
"""The inputs and outputs of a `Signature` that contain ids, which a SavedModel has as names."""

type Conditions = dict[str, Tensor]
"""Scalar booleans that valid inputs satisfy, keyed by their error messages."""

_MAX_METADATA_BYTES = 1 << 17


def decode_upright(encoded: Tensor) -> Tensor:
    """Decodes JPEG, PNG, GIF, BMP or WebP bytes to `(height, width, 3)` uint8 RGB.

    Asserts that the file is not a variant that TensorFlow would decode differently from Pillow.
    """
    pixels, orientation = tf.cond(
        tf.io.is_jpeg(encoded), lambda: _decode_jpeg(encoded), lambda: _decode_other(encoded)
    )

    def apply_transform(
        orientations: list[int], transform: Callable[[Tensor], Tensor], image: Tensor
    ) -> Tensor:
        is_required = tf.reduce_any(orientation == orientations)
        return tf.cond(is_required, lambda: transform(image), lambda: image)

    pixels = apply_transform([5, 6, 7, 8], lambda image: tf.transpose(image, (1, 0, 2)), pixels)
    pixels = apply_transform([2, 3, 6, 7], lambda image: image[:, ::-1], pixels)
    return apply_transform([3, 4, 7, 8], lambda image: image[::-1], pixels)


def _decode_jpeg(encoded: Tensor) -> tuple[Tensor, Tensor]:
    pixels = tf.io.decode_jpeg(encoded, channels=3, dct_method="INTEGER_ACCURATE")
    header = tf.strings.substr(encoded, 0, _MAX_METADATA_BYTES)
    return pixels, image_headers.read_orientation(header)


def _decode_other(encoded: Tensor) -> tuple[Tensor, Tensor]:
    # Metadata precedes or follows the pixels, and searching those would take longer than decoding.
    tail_start = tf.maximum(tf.strings.length(encoded) - _MAX_METADATA_BYTES, 0)
    metadata = tf.strings.reduce_join(
        tf.strings.substr(encoded, [0, tail_start], [_MAX_METADATA_BYTES] * 2)
    )
    orientation = image_headers.read_orientation(metadata)
    variants = image_headers.find_unsupported_variants(metadata, orientation)
    conditions = {
        f"A SavedModel cannot decode {variant}. Convert it to JPEG or RGB PNG.": ~is_variant
        for variant, is_variant in variants.items()
    }
    with assert_conditions(conditions):
        decoded = tf.io.decode_image(encoded, expand_animations=False)
    pixels = tf.cond(
        image_headers.has_signature(encoded, b"BM"),
        lambda: image_headers.correct_bmp_channels(encoded, decoded),
        lambda: decoded,
    )
    rgb = tf.cond(tf.shape(pixels)[2] == 3, lambda: pixels, lambda: _blend_with_white(pixels))
    return tf.ensure_shape(rgb, (None, None, 3)), orientation


def assert_conditions(conditions: Conditions) -> AbstractContextManager[None]:
    """Makes the operations of a block depend on assertions of `conditions`."""
    return tf.control_dependencies(
        [tf.debugging.Assert(condition, [message]) for message, condition in conditions.items()]
    )


def _blend_with_white(pixels: Tensor) -> Tensor:
    """Converts uint8 pixels with 1, 2 or 4 channels to RGB."""
    pixels = tf.cast(pixels, tf.float32)
    channels = tf.shape(pixels)[2]
    color = tf.gather(pixels, tf.where(channels < 3, 0, tf.range(3)), axis=2)
    opacity = tf.where(channels % 2 == 0, pixels[..., -1:] / 255, 1.0)
    blended = tf.round(color * opacity + 255 * (1 - opacity))
    return tf.cast(blended, tf.uint8)


def lookup_label_ids(names: Tensor, label_map: LabelMap) -> Tensor:
    """Converts `(num_names,)` strings to int32 ids, ignoring case. Asserts that all are known."""
    normalized_names = tf.strings.regex_replace(tf.strings.strip(names), r"\s+", " ")
    matches = tf.strings.lower(normalized_names, "utf-8")[:, None] == [
        canonicalize_name(name) for name in label_map
    ]
    unknown_names = tf.boolean_mask(names, ~tf.reduce_any(matches, axis=1))
    assertion = tf.debugging.Assert(
        tf.size(unknown_names) == 0, [f"Unknown {label_map.label_type}:", unknown_names]
    )
    with tf.control_dependencies([assertion]):
        return tf.argmax(matches, axis=1, output_type=tf.int32)


def _compute_box_conditions(boxes: Tensor, clipped: Tensor, image_size: Tensor) -> Conditions:
    max_coordinate = tf.reduce_max(tf.abs(boxes))
    has_fractional_scale = (
        (tf.reduce_max(image_size) >= geometry.MIN_IMAGE_SIZE_FOR_FRACTION_CHECK)
        & (max_coordinate > 0)
        & (max_coordinate <= geometry.MAX_FRACTIONAL_COORDINATE)
    )
    max_coordinates = geometry.MAX_COORDINATE_TO_SIZE_RATIO * tf.tile(image_size, [2])
    has_excessive_scale = tf.reduce_any(boxes > max_coordinates)
    return {
        "boxes contains a value that is not finite.": tf.reduce_all(tf.math.is_finite(boxes)),
        "The boxes look like fractions of the image size. Give pixels.": ~has_fractional_scale,
        "The boxes extend far beyond the image. Give them in its pixels.": ~has_excessive_scale,
        "A box is empty, inverted or outside.": tf.reduce_all(clipped[:, 2:] > clipped[:, :2]),
        f"There are more than {MAX_BOXES} boxes.": tf.shape(boxes)[0] <= MAX_BOXES,
    }


def prepare_inputs(
    inputs: dict[str, Tensor], image_size: Tensor
) -> tuple[dict[str, Tensor], Conditions]:
    """Clips any `boxes` to `image_size` (width, height). Every input has a row per box or query."""
    conditions = {}
    if len(inputs) > 1:
        lengths = tf.stack([tf.shape(values)[0] for values in inputs.values()])
        description = "The boxes and their classes" if "boxes" in inputs else "The query's inputs"
        conditions[f"{description} have different lengths."] = tf.reduce_all(lengths == lengths[0])
    if "boxes" not in inputs:
        return inputs, conditions
    clipped = tf.minimum(tf.maximum(inputs["boxes"], 0), tf.tile(image_size, [2]))
    conditions |= _compute_box_conditions(inputs["boxes"], clipped, image_size)
    return inputs | {"boxes": clipped}, conditions


def rank_relationships(pairs: Tensor, scores: Tensor) -> dict[str, Tensor]:
    """Sorts the pairs by the score of their top predicate, in descending order.

    `pairs` is `(num_pairs, 2)`, and `scores` is `(num_pairs, num_predicates)`.
    """
    top_scores = tf.reduce_max(scores, axis=1)
    order = tf.argsort(top_scores, direction="DESCENDING", stable=True)
    outputs = {
        "pairs": pairs,
        "predicates": tf.argmax(scores, axis=1, output_type=tf.int32),
        "scores": top_scores,
        "predicate_scores": scores,
    }
    return {name: tf.gather(values, order) for name, values in outputs.items()}
