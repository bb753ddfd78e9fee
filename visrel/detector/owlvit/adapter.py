"""The adapter, which turns OWL-ViT's logits into the odds that an annotator would mark a box.

OWL-ViT scores every visible object, and its scores differ in scale between names and images. The
adapter has no weights for any one class, so it applies to any names. A name's logits do not depend
on the other names in the list.
"""

from collections.abc import Sequence

import keras
import tensorflow as tf
from keras import layers, ops

from visrel.detector.geometry import compute_pairwise_iou
from visrel.detector.owlvit.network import BASE
from visrel.detector.owlvit.tokens import TOKEN_SPECS
from visrel.layers.core import Tensor, apply_dropout

CONTEXT_LAYER_NAMES = "from_context", "to_context", "context_offset"

_CONTEXT_DIM = 16
_register = keras.saving.register_keras_serializable(package="visrel")


def compute_class_logits(tokens: dict[str, Tensor], text_embeddings: Tensor) -> Tensor:
    """Returns OWL-ViT's own `(..., num_tokens, num_classes)` logits."""
    embeddings = tf.cast(tokens["embeddings"], tf.float32)
    return tf.matmul(embeddings, text_embeddings, transpose_b=True) + tokens["biases"][..., None]


def _measure_boxes(token_boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the clipped `(batch_size, num_tokens, 4)` boxes, their extents and their areas."""
    boxes = tf.clip_by_value(token_boxes, 0, 1)
    extents = tf.maximum(boxes[..., 2:] - boxes[..., :2], 1e-3)
    return boxes, extents, tf.reduce_prod(extents, axis=2, keepdims=True)


def compute_context(logits: Tensor, token_boxes: Tensor, biases: Tensor) -> Tensor:
    """Compares each token's `compute_class_logits` with those of the image's other tokens.

    Returns `(batch_size, num_tokens, num_classes, 7)` features, scaled to a range of about 1.
    """
    boxes, _, areas = _measure_boxes(token_boxes)
    scaled_boxes = boxes * BASE.input_size
    is_overlapping = compute_pairwise_iou(scaled_boxes, scaled_boxes) > 0.4
    is_overlapping &= ~tf.eye(boxes.shape[1], dtype=tf.bool)
    is_larger = tf.transpose(areas, (0, 2, 1)) > areas
    probabilities = tf.sigmoid(logits)
    overlapping_sum, larger_sum = (
        tf.matmul(tf.cast(mask, tf.float32), probabilities) for mask in (is_overlapping, is_larger)
    )
    total = tf.reduce_sum(probabilities, axis=1, keepdims=True)
    max_logits = tf.reduce_max(logits, axis=1, keepdims=True)
    columns = [
        logits + 4,
        max_logits + 2,
        logits - max_logits,
        tf.math.log(overlapping_sum + 1e-4) + 5,
        tf.math.log(total + 1e-4) + 1,
        tf.math.log(larger_sum + 1e-4) + 3,
        biases[..., None] / 2,
    ]
    return tf.stack([tf.broadcast_to(column, tf.shape(logits)) for column in columns], -1) / 2


def compute_context_offsets(
    context: Tensor, hidden: Tensor, dense_layers: Sequence[layers.Dense]
) -> Tensor:
    """Returns the `(batch_size, num_tokens, num_classes)` offsets that `context` adds to logits.

    `hidden` is the adapter's hidden layer, and `dense_layers` are named by `CONTEXT_LAYER_NAMES`.
    """
    from_context, to_context, context_offset = dense_layers
    return context_offset(ops.relu(from_context(context) + to_context(hidden)[:, :, None]))[..., 0]


@_register
class TokenStatistics(layers.Layer):
    """Describes each token's box, and compares its logits with those of the other tokens.

    Returns:
        logits: `(batch_size, num_tokens, num_classes)`, from `compute_class_logits`.
        geometry: `(batch_size, num_tokens, 7)` corners, log extents and size.
        context: `(batch_size, num_tokens, num_classes, 7)`, from `compute_context`.
    """

    def call(self, tokens: dict[str, Tensor], text_embeddings: Tensor) -> tuple[Tensor, ...]:
        logits = compute_class_logits(tokens, text_embeddings)
        boxes, extents, areas = _measure_boxes(tokens["boxes"])
        geometry = tf.concat([4 * boxes - 2, tf.math.log(extents) + 2, 4 * tf.sqrt(areas)], axis=2)
        return logits, geometry, compute_context(logits, tokens["boxes"], tokens["biases"])

    def compute_output_spec(
        self, tokens: dict[str, Tensor], text_embeddings: Tensor
    ) -> tuple[keras.KerasTensor, ...]:
        rows, class_count = tokens["biases"].shape, text_embeddings.shape[1]
        shapes = (*rows, class_count), (*rows, 7), (*rows, class_count, 7)
        return tuple(map(keras.KerasTensor, shapes))


def build_adapter(hidden_dim: int, dropout_rate: float = 0.0) -> keras.Model:
    """Builds an adapter that initially returns OWL-ViT's logits unchanged.

    Inputs:
        The entries of `TOKEN_SPECS`, with a batch axis.
        text_embeddings: `(batch_size, num_classes, 512)`.

    Outputs:
        logits: `(batch_size, num_tokens, num_classes)`.
    """
    tokens = {
        name: keras.Input(tuple(spec.shape), dtype=spec.dtype.name, name=name)
        for name, spec in TOKEN_SPECS.items()
    }
    text_embeddings = keras.Input((None, BASE.text_width), name="text_embeddings")
    logits, geometry, context = TokenStatistics()(tokens, text_embeddings)
    features = apply_dropout(ops.cast(tokens["features"], "float32"), dropout_rate)
    hidden = layers.Dense(hidden_dim, name="from_features")(features)
    hidden += layers.Dense(hidden_dim, name="from_geometry")(geometry)
    hidden = apply_dropout(ops.relu(hidden), dropout_rate)

    def create_output_layer(units: int, name: str) -> layers.Dense:
        return layers.Dense(units, kernel_initializer="zeros", name=name)

    offsets = create_output_layer(BASE.text_width, "embedding_offset")(hidden)
    logits += ops.einsum("btd,bcd->btc", offsets, text_embeddings)
    logits += create_output_layer(1, "objectness")(hidden)
    *hidden_names, output_name = CONTEXT_LAYER_NAMES
    context_layers = [layers.Dense(_CONTEXT_DIM, name=name) for name in hidden_names]
    context_layers.append(create_output_layer(1, output_name))
    logits += compute_context_offsets(context, hidden, context_layers)
    return keras.Model(
        tokens | {"text_embeddings": text_embeddings}, {"logits": logits}, name="head"
    )
