"""The `refined` model, which jointly refines appearance similarity and position priors.

SSAS learns two stacks of convolutions per predicate, which a small dataset cannot train. Here all
predicates share one small network, and the position priors are computed from annotations only.
"""

import keras
from keras import layers, ops

from data.sequence import Arrays
from referring_relationships.config import Options
from referring_relationships.priors import compute_position_tables
from visrel.layers.core import ConstantTable, PaddedEmbedding, Tensor, apply_dropout
from visrel.layers.fast_ops import Conv
from visrel.layers.pairs import Pack, Unpack

_register = keras.saving.register_keras_serializable(package="referring_relationships")
_BLOCK_COUNT = 3


@_register
class QuerySimilarity(layers.Layer):
    """Scores each cell against the query, and against a prototype of the best-scoring cells.

    The second score extends the response from those cells to the entire object.

    Call arguments:
        features: `(batch_size, size, size, channels)`, standardized.
        queries: `(batch_size, num_queries, channels)`.

    Returns:
        `(batch_size, num_queries, size, size, 3)`: the score, the score minus its maximum, and the
        scaled cosine similarity to the prototype.
    """

    def call(self, features: Tensor, queries: Tensor) -> Tensor:
        _, size, _, channels = features.shape
        cells = ops.reshape(features, (-1, size * size, channels))
        scores = ops.einsum("iqc,inc->iqn", queries, cells) * channels**-0.5
        prototypes = ops.normalize(ops.matmul(ops.softmax(2 * scores), cells))
        cosine = ops.einsum("iqc,inc->iqn", prototypes, cells) * channels**-0.5
        relative_scores = scores - ops.max(scores, axis=2, keepdims=True)
        outputs = ops.stack([scores, relative_scores, 3 * cosine], axis=3)
        return ops.reshape(outputs, (ops.shape(outputs)[0], -1, size, size, 3))


@_register
class PositionLookup(layers.Layer):
    """Gathers `(batch_size, num_queries, size, size, 6)` log odds from the position tables."""

    def call(
        self, by_class: Tensor, by_predicate: Tensor, by_both: Tensor, ids: dict[str, Tensor]
    ) -> Tensor:
        predicate_ids = ops.maximum(ids["predicate"], 0)
        log_odds = []
        for index, role in enumerate(("subject", "object")):
            class_ids = ops.maximum(ids[role], 0)
            joint_table = ops.reshape(by_both[index], (-1, *by_both.shape[3:]))
            log_odds += [
                ops.take(by_class[index], class_ids, axis=0),
                ops.take(by_predicate[index], predicate_ids, axis=0),
                ops.take(joint_table, class_ids * by_both.shape[2] + predicate_ids, axis=0),
            ]
        return ops.stack(log_odds, axis=-1)


def build_refined_logits(
    args: Options, features: Tensor, inputs: dict[str, Tensor], priors: Arrays | None
) -> list[Tensor]:
    """Returns `(batch_size, num_queries, size, size)` heatmap logits for subject and object."""
    ids = {field: inputs[field] for field in ("subject", "predicate", "object")}
    valid_mask, channels = ids["predicate"] >= 0, args.refiner_dim
    features = layers.LayerNormalization(center=False, scale=False)(features)
    appearance_embedding = PaddedEmbedding(
        args.num_objects, features.shape[-1], args.discovery, name="looks"
    )
    input_maps = [
        QuerySimilarity()(features, 10 * appearance_embedding(ids[role]))
        for role in ("subject", "object")
    ]
    tables = [
        ConstantTable.from_array(table, name)(valid_mask)
        for name, table in compute_position_tables(args, priors).items()
    ]
    input_maps.append(PositionLookup()(*tables, ids))
    feature_maps = layers.Dense(channels, name="evidence")(
        Pack()(ops.concatenate(input_maps, axis=4), valid_mask)
    )

    predicate_embedding = PaddedEmbedding(args.num_predicates, channels, name="predicate_embedding")
    embeddings = [predicate_embedding(ids["predicate"])]
    for role in ("subject", "object"):
        class_embedding = PaddedEmbedding(
            args.num_objects, channels, args.discovery, name=f"{role}_embedding"
        )
        embeddings.append(class_embedding(ids[role]))
    query = apply_dropout(Pack()(ops.concatenate(embeddings, axis=2), valid_mask), args.dropout)
    for number in range(1, _BLOCK_COUNT + 1):
        query_bias = layers.Dense(channels, name=f"query{number}")(query)[:, None, None]
        hidden = ops.relu(Conv(channels, 3, name=f"mix{number}")(feature_maps) + query_bias)
        # Ground-truth masks are unions of boxes, so each cell receives its row and column maxima.
        row_context, column_context = (
            layers.Dense(channels, name=f"{name}{number}")(
                ops.max(hidden, axis=axis, keepdims=True)
            )
            for name, axis in (("rows", 2), ("columns", 1))
        )
        feature_maps += layers.Dense(channels, name=f"join{number}")(
            ops.relu(hidden + row_context + column_context)
        )
    logits = Unpack()(
        layers.Dense(2, kernel_initializer="zeros", name="heat")(feature_maps), valid_mask
    )
    return [logits[:, :, :, :, 0], logits[:, :, :, :, 1]]
