"""Builds the network, which fuses three cues for a pair of boxes into predicate scores."""

from typing import NamedTuple

import keras
from keras import layers, ops

from dsr.config import Options
from dsr.layers import RowConcatenation, RowSplit, ScaledRegions, SpatialCue
from dsr.relatedness import apply_relatedness_network
from visrel.backbones import find_feature_layer
from visrel.backbones.build import build_selected_backbone
from visrel.backbones.vgg import VGGDense
from visrel.layers.core import PaddedEmbedding, Tensor, apply_dropout
from visrel.layers.fast_ops import Conv
from visrel.layers.pairs import Pack, PairEndpoints, Unpack
from visrel.layers.precision import get_compute_dtype
from visrel.layers.roi_pool import RoiMaxPool, WindowMaxima
from visrel.variants import apply_variant


class LayerWidths(NamedTuple):
    """The output dimension of each layer, by layer name."""

    fc8: int
    pair: int
    location: int
    semantic: int
    fusion: int
    fc6: int = 4096
    fc7: int = 4096
    conv1: int = 96
    conv2: int = 128
    conv3: int = 64


def build_model(args: Options, widths: LayerWidths | None = None) -> keras.Model:
    """Builds the model. `visrel.hub.load_pretrained` then loads the backbone, fc6 and fc7.

    Inputs, of which a model has only those that its cues require:
        image: `(batch_size, height, width, 3)` float32 RGB, resized by
            `visrel.layers.resizing.resize_image`.
        size: `(batch_size, 2)` float32 width and height before resizing.
        boxes: `(batch_size, num_boxes, 4)` in the original pixels; zeros mark padding.
        vectors: `(batch_size, num_boxes, vector_dim)` class vectors.
        pairs: `(batch_size, num_pairs, 2)` int32 subject and object indices; -1 marks padding.
        candidate_pairs: like `pairs`, for the `relatedness` output.
        sources: `(batch_size, num_pairs)` int32 index of the extra split whose annotations to
            predict, or -1 for the training split.

    Outputs:
        scores: `(batch_size, num_pairs, num_predicates)`.
        relatedness: `(batch_size, num_candidates, 1)` logits, with `args.relatedness`.

    With `args.pixels`, the model contains the submodels `backbone`, `appearance` and `head`. Unless
    `args.trains_backbone`, the first two are frozen and have no dropout, so training caches their
    output and fits only the head.
    """
    widths = widths or LayerWidths(*[args.hidden_dim] * 5)
    if not args.pixels:
        return apply_variant(args, build_head(args, widths, None))
    image = keras.Input((None, None, 3), name="image")
    stride = find_feature_layer(args.cnn).stride
    feature_maps = build_selected_backbone(args, None, args.trains_backbone)(image)
    maxima = WindowMaxima(args.long_side // stride, dtype=get_compute_dtype(args.precision))(
        feature_maps
    )
    backbone = keras.Model({"image": image}, {"maxima": maxima}, name="backbone")
    appearance = build_appearance(args, widths, maxima)
    head = apply_variant(args, build_head(args, widths, appearance.output["features"].shape[-1]))

    inputs = _create_inputs(args) | {"image": keras.Input((None, None, 3), name="image")}
    backbone_outputs = backbone({"image": inputs["image"]})
    regions = ScaledRegions(args.short_side, args.long_side, name="regions")(
        inputs["boxes"], inputs["pairs"], inputs["size"]
    )
    features = {
        name: appearance(backbone_outputs | {"boxes": boxes})["features"]
        for name, boxes in zip(("box_features", "union_features"), regions, strict=True)
    }
    outputs = head({name: (inputs | features)[name] for name in head.input})
    return keras.Model(inputs, outputs, name="dsr")


def _create_inputs(args: Options) -> dict[str, Tensor]:
    inputs = {"pairs": keras.Input((None, 2), dtype="int32", name="pairs")}
    if args.relatedness:
        inputs["candidate_pairs"] = keras.Input((None, 2), dtype="int32", name="candidate_pairs")
    if args.pixels or args.loc_type or args.relatedness:
        inputs["boxes"] = keras.Input((None, 4), name="boxes")
        inputs["size"] = keras.Input((2,), name="size")
    if args.use_obj:
        inputs["vectors"] = keras.Input((None, args.vector_dim), name="vectors")
    return inputs


def build_appearance(args: Options, widths: LayerWidths, maxima_spec: Tensor) -> keras.Model:
    """Builds RoI pooling followed by VGG's fc6. Other backbones have no fc6, and average the bins.

    `maxima_spec` supplies the shape and dtype of the `maxima` input.
    """
    maxima = keras.Input(maxima_spec.shape[1:], dtype=maxima_spec.dtype, name="maxima")
    boxes = keras.Input((None, 4), name="boxes")
    pooled = RoiMaxPool(
        find_feature_layer(args.cnn).stride, dtype=get_compute_dtype(args.precision)
    )(maxima, boxes)
    if args.cnn == "vgg":
        fc6 = VGGDense(
            "fc6", widths.fc6, name="fc6", trainable=False, dtype=get_compute_dtype(args.precision)
        )
        features = ops.relu(fc6(pooled))
    else:
        features = ops.mean(ops.cast(pooled, "float32"), axis=(2, 3))
    return keras.Model(
        {"maxima": maxima, "boxes": boxes}, {"features": features}, name="appearance"
    )


def build_head(args: Options, widths: LayerWidths, feature_dim: int | None) -> keras.Model:
    """Builds the trainable head, which takes `box_features` and `union_features`, not `image`."""
    inputs = _create_inputs(args)
    if not (args.loc_type or args.relatedness):
        inputs = {name: tensor for name, tensor in inputs.items() if name not in ("boxes", "size")}
    pairs = inputs["pairs"]
    valid_mask = pairs[:, :, 0] >= 0
    cues = []
    if args.pixels:
        names = ["union_features", "box_features"][: 1 + args.use_so]
        inputs |= {name: keras.Input((None, feature_dim), name=name) for name in names}
        union_features = Pack()(inputs["union_features"], valid_mask)
        if args.use_so:
            # A single pass over the unions and the boxes reads fc7's 64 MB kernel only once.
            rows = RowConcatenation()(union_features, inputs["box_features"])
            rows = _encode_appearance(args, widths, rows)
            union_embeddings, box_embeddings = RowSplit()(rows, inputs["box_features"])
            pair_embeddings = PairEndpoints()(box_embeddings, pairs)
            cues += [union_embeddings, _apply_dense(pair_embeddings, widths.pair, "pair")]
        else:
            cues.append(_encode_appearance(args, widths, union_features))
    if args.loc_type:
        spatial_features = SpatialCue(args.loc_type)(inputs["boxes"], pairs, inputs["size"])
        if args.loc_type == 2:
            spatial_features = _encode_masks(spatial_features, widths)
        cues.append(_apply_dense(spatial_features, widths.location, "location"))
    if args.use_obj:
        pair_vectors = PairEndpoints()(inputs["vectors"], pairs)
        cues.append(_apply_dense(pair_vectors, widths.semantic, "semantic"))

    fused = ops.concatenate(cues, axis=1)
    if args.extra_splits:
        # Data sets annotate different fractions of what is true, so each extra one has an offset.
        inputs["sources"] = keras.Input((None,), dtype="int32", name="sources")
        embedding = PaddedEmbedding(args.extra_splits, fused.shape[-1], name="source_offset")
        fused += Pack()(embedding(inputs["sources"]), valid_mask)
    for name in ["fusion", *(f"fusion{index + 1}" for index in range(1, args.fusion_layers))]:
        fused = _apply_dense(apply_dropout(fused, args.fusion_dropout), widths.fusion, name)
    fused = apply_dropout(fused, args.fusion_dropout)
    initializers = _create_initializers(fused.shape[-1], args.initial_score)
    scores = layers.Dense(args.num_predicates, name="score", **initializers)(fused)
    outputs = {"scores": Unpack()(scores, valid_mask)}
    if args.relatedness:
        outputs["relatedness"] = apply_relatedness_network(inputs)
    return keras.Model(inputs, outputs, name="head")


def _encode_appearance(args: Options, widths: LayerWidths, features: Tensor) -> Tensor:
    """Maps the output of the `appearance` submodel to `(num_rows, widths.fc8)` embeddings."""
    features = apply_dropout(features, args.dropout)
    if args.cnn == "vgg":
        fc7 = VGGDense(
            "fc7", widths.fc7, name="fc7", trainable=False, dtype=get_compute_dtype(args.precision)
        )
        features = apply_dropout(ops.relu(fc7(features)), args.dropout)
    return _apply_dense(features, widths.fc8, "fc8")


def _create_initializers(fan_in: int, mean_bias: float = 0.0) -> dict[str, keras.Initializer]:
    """Returns the kernel and bias initializers of the released code."""
    limit = fan_in**-0.5
    return {
        "kernel_initializer": keras.initializers.RandomNormal(stddev=0.01),
        "bias_initializer": keras.initializers.RandomUniform(mean_bias - limit, mean_bias + limit),
    }


def _apply_dense(inputs: Tensor, units: int, name: str) -> Tensor:
    initializers = _create_initializers(inputs.shape[-1])
    return layers.Dense(units, "relu", name=name, **initializers)(inputs)


def _encode_masks(masks: Tensor, widths: LayerWidths) -> Tensor:
    """Maps `(num_pairs, 32, 32, 2)` dual masks to `(num_pairs, widths.conv3)` features."""
    feature_maps = masks
    for name in ("conv1", "conv2"):
        initializers = _create_initializers(25 * feature_maps.shape[-1])
        settings = {"strides": 2, "padding": "valid", "activation": "relu", "name": name}
        conv = Conv(getattr(widths, name), 5, **settings, **initializers)
        feature_maps = conv(layers.ZeroPadding2D(2)(feature_maps))
    # The third kernel covers the entire 8x8 feature map, so it is equivalent to a dense layer.
    return _apply_dense(layers.Flatten()(feature_maps), widths.conv3, "conv3")
