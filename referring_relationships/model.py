"""The network and its loss."""

import keras
import numpy as np
from keras import ops

from data.sequence import Arrays
from referring_relationships.box_pairs import build_box_pair_model
from referring_relationships.config import Options
from referring_relationships.layers import AttentionShifts, QueryAttention, WeightedIterationSum
from referring_relationships.priors import STATISTICAL_SHIFT_SIZE
from referring_relationships.refiner import build_refined_logits
from referring_relationships.released.backbone import ReleasedBackbone
from visrel.backbones.build import build_selected_backbone
from visrel.layers.core import PaddedEmbedding, Tensor, apply_dropout
from visrel.variants import apply_variant

ROLES = ("subject", "object")
QUERY_FIELDS = ("subject", "predicate", "object")
_BASELINES = ("vrd", "co-occurrence")
_EPSILON = 1e-7


def build_model(args: Options, priors: Arrays | None = None) -> keras.Model:
    """Builds the model with random weights; `visrel.hub.load_pretrained` loads the backbone's.

    The `statistical-shift` and `refined` models need the `priors` from `count_priors` to make
    useful predictions.

    Inputs:
        image: `(batch_size, input_dim, input_dim, 3)` uint8 RGB.
        subject, predicate, object: `(batch_size, num_queries)` int32 ids; -1 is padding. With
            `args.discovery`, the id `num_objects` denotes an unknown entity.

    Outputs:
        subject, object: `(batch_size, num_queries, size * size)` row-major heatmaps in [0, 1].

    The submodels `backbone` and `head` can be called separately, so that the backbone runs once
    per image for any number of queries. For `--model box-pairs`, see `build_box_pair_model`.
    """
    if args.open_vocabulary:
        return apply_variant(args, build_box_pair_model(args))
    pixels = keras.Input((args.input_dim, args.input_dim, 3), dtype="uint8", name="image")
    if args.released_backbone:
        features = ReleasedBackbone.from_options(args)(pixels)
    else:
        trainable = args.trains_backbone
        features = build_selected_backbone(args, args.feat_map_layer, trainable)(pixels)
    if args.feature_pool > 1:
        features = keras.layers.AveragePooling2D(args.feature_pool)(features)
    backbone = keras.Model({"image": pixels}, {"features": features}, name="backbone")
    head = apply_variant(args, build_head(args, features.shape[1:], priors))

    image = keras.Input(pixels.shape[1:], dtype="uint8", name="image")
    queries = {field: ids for field, ids in _create_query_inputs().items() if field in head.input}
    heatmaps = head(backbone({"image": image}) | queries)
    return keras.Model({"image": image} | queries, heatmaps, name="referring_relationships")


def _create_query_inputs() -> dict[str, Tensor]:
    return {field: keras.Input((None,), dtype="int32", name=field) for field in QUERY_FIELDS}


def build_head(
    args: Options, features_shape: tuple[int, int, int], priors: Arrays | None = None
) -> keras.Model:
    """Builds the layers after the backbone. The input `features` replaces `image`."""
    inputs = {"features": keras.Input(features_shape, name="features")} | _create_query_inputs()
    features = apply_dropout(inputs["features"], args.dropout)
    for index in range(args.nb_conv_im_map):
        conv = keras.layers.Conv2D(
            args.hidden_dim,
            args.conv_im_kernel,
            padding="same",
            activation="relu",
            name=f"image_conv{index}",
        )
        features = apply_dropout(conv(features), args.dropout)

    flatten = keras.layers.Reshape((-1, features_shape[0] * features_shape[1]))
    if args.model == "refined":
        role_logits = build_refined_logits(args, features, inputs, priors)
        heatmaps = [ops.sigmoid(logits) for logits in role_logits]
    else:
        attention = []
        for role, embeddings in zip(ROLES, _embed_queries(args, inputs), strict=True):
            dense = keras.layers.Dense(args.hidden_dim, activation="relu", name=f"{role}_dense")
            query = apply_dropout(dense(embeddings), args.dropout)
            attention.append(QueryAttention(name=f"{role}_attention")(features, query))
        if args.has_shifts:
            attention = _shift_attention(args, attention, inputs["predicate"], priors)
        heatmaps = [ops.tanh(role_attention) for role_attention in attention]
    if args.model in _BASELINES:
        inputs = {name: inputs[name] for name in ("features", *args.baseline_query_fields)}
    return keras.Model(inputs, dict(zip(ROLES, map(flatten, heatmaps), strict=True)), name="head")


def _embed_queries(args: Options, ids: dict[str, Tensor]) -> list[Tensor]:
    """Returns the query embeddings for the subject's attention and for the object's."""

    def create_embedding(name: str, is_predicate: bool = False) -> PaddedEmbedding:
        label_count = args.num_predicates if is_predicate else args.num_objects
        return PaddedEmbedding(
            label_count, args.embedding_dim, args.discovery and not is_predicate, name=name
        )

    if args.model not in _BASELINES:
        shared_embedding = create_embedding("embedding")
        return [shared_embedding(ids[role]) for role in ROLES]
    field_embeddings = [
        create_embedding(f"{field}_embedding", field == "predicate")(ids[field])
        for field in args.baseline_query_fields
    ]
    concatenated = ops.concatenate(field_embeddings, axis=2)
    return [apply_dropout(apply_dropout(concatenated, args.dropout), args.dropout)] * 2


def _shift_attention(
    args: Options, attention: list[Tensor], predicate_ids: Tensor, priors: Arrays | None
) -> list[Tensor]:
    """Returns each role's attention: that of the last iteration, or a weighted sum of all."""
    is_statistical = args.model == "statistical-shift"
    conv_settings = args.nb_conv_att_map, args.conv_predicate_kernel, args.conv_predicate_channels
    shifts = AttentionShifts(
        args.num_predicates,
        args.iterations,
        *((1, STATISTICAL_SHIFT_SIZE, 1) if is_statistical else conv_settings),
        trainable=not is_statistical,
        name="shifts",
    )
    iteration_attention, _ = shifts(*attention, predicate_ids)
    if is_statistical and priors:
        # The table is indexed by target offset and a kernel by source offset, so both axes flip.
        shifts.kernels[0].assign(priors["shifts"][:, :, None, ::-1, ::-1, None])
    term_count = args.iterations + 1
    if args.use_internal_loss:
        weights = args.internal_loss_weight ** np.arange(term_count)
        # The released code divides by the number of terms as well as by the sum of the weights.
        weights = weights / weights.sum() / term_count
    else:
        weights = np.eye(term_count)[-1]
    weighted_sum = WeightedIterationSum(weights.tolist(), name="blend")(iteration_attention)
    return [weighted_sum[:, :, 0], weighted_sum[:, :, 1]]


def compute_heatmap_loss(masks: Tensor, heatmaps: Tensor, positive_weight: float) -> Tensor:
    """Averages binary cross-entropy over the last axis, with `positive_weight` on mask cells."""
    heatmaps = ops.clip(heatmaps, _EPSILON, 1 - _EPSILON)
    positive_terms = positive_weight * masks * ops.log(heatmaps)
    return -ops.mean(positive_terms + (1 - masks) * ops.log(1 - heatmaps), axis=-1)


@keras.saving.register_keras_serializable(package="referring_relationships")
def compute_query_loss(args: Options, masks: Tensor, heatmaps: Tensor) -> Tensor:
    """Computes the loss that `--loss-func` selects, for each `(..., num_cells)` heatmap."""
    loss = compute_heatmap_loss(masks, heatmaps, args.w1 if args.loss_func == "weighted" else 1.0)
    if args.loss_func != "iou":
        return loss
    intersection = ops.sum(masks * heatmaps, axis=-1)
    return loss + 1 - intersection / (ops.sum(masks + heatmaps, axis=-1) - intersection + _EPSILON)
