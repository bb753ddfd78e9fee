"""Builds the network from submodels that training, evaluation and export call separately.

`feature_spec` supplies the shape of the backbone's output. It is None for a model without pixels.
"""

import keras
import numpy as np
from keras import layers, ops

from data.errors import InputError
from data.sequence import Arrays
from kern.config import Options
from kern.knowledge import compute_routing_tables
from kern.layers import ObjectGraph, PriorLookup, RelationGraph, create_pytorch_initializers
from kern.union_features import PairGeometry, apply_mask_branch
from visrel.detector.model import (
    apply_fc_layers,
    build_classifier,
    build_proposer,
    build_square_backbone,
    compute_box_mask,
)
from visrel.knowledge.pair_table import PairTable
from visrel.layers.core import ConstantTable, Tensor, apply_dropout, get_dtype_policy
from visrel.layers.pair_geometry import ExtendedGeometry
from visrel.layers.pairs import Unpack
from visrel.layers.roi_align import RoiAlign
from visrel.variants import apply_variant, get_variant


def build_model(args: Options, priors: Arrays | None = None) -> keras.Model:
    """Builds the model. Without `priors` from `kern.knowledge`, both routing tables are uniform.

    Inputs, of which a model has only those that it requires:
        image: `(batch_size, image_size, image_size, 3)`, from
            `visrel.detector.preprocessing.resize_and_pad_image`.
        boxes: `(batch_size, num_boxes, 4)` in the pixels of `image`; zeros mark padding.
        labels: `(batch_size, num_boxes)` int32 class ids from 1, which select each pair's prior.
        vectors: `(batch_size, num_boxes, vector_dim)` class vectors, for a model without pixels.
        size: `(batch_size, 2)` width and height in the pixels of `boxes`, with `args.geometry`.
        pairs: `(batch_size, num_pairs, 2)` int32 subject and object indices; -1 marks padding.

    Outputs, in which class 0 is the background:
        predicate_logits: `(batch_size, num_pairs, 1 + num_predicates)`.
        object_logits: `(batch_size, num_boxes, 1 + num_objects)`, if there is an object graph.
        With a detector, also the outputs of its `proposer` and `classifier` submodels.
    """
    if not args.pixels:
        return build_head(args, priors, None)
    if args.detector and get_variant(args).backbone:
        raise InputError(f"--variant {args.variant} cannot replace the backbone of a --detector.")
    is_finetuned = bool(args.detector) and (args.finetune_cnn or args.cnn == "small")
    backbone = build_square_backbone(args, args.trains_backbone, is_finetuned)
    feature_spec = backbone.output["features"]
    submodels = [build_head(args, priors, feature_spec)]
    if args.detector:
        submodels += [
            build_proposer(args, feature_spec),
            build_classifier(args, feature_spec, has_transferred_weights=True),
        ]
        for submodel in submodels[1:]:
            submodel.trainable = False
    inputs = _create_inputs(args, None, "boxes", "labels", "pairs")
    inputs["image"] = keras.Input(backbone.input["image"].shape[1:], name="image")
    tensors = inputs | backbone({"image": inputs["image"]})
    outputs: dict[str, Tensor] = {}
    for submodel in submodels:
        outputs |= _call_submodel(submodel, tensors)
    return keras.Model(inputs, outputs, name="kern")


def _create_inputs(args: Options, feature_spec: Tensor | None, *names: str) -> dict[str, Tensor]:
    """Creates the inputs in `names`, but omits `features` if `feature_spec` is None."""
    specs = {
        "boxes": ((None, 4), "float32"),
        "labels": ((None,), "int32"),
        "pairs": ((None, 2), "int32"),
        "size": ((2,), "float32"),
        "vectors": ((None, args.vector_dim), "float32"),
    }
    if feature_spec is not None:
        specs["features"] = feature_spec.shape[1:], "float32"
    return {
        name: keras.Input(specs[name][0], dtype=specs[name][1], name=name)
        for name in names
        if name in specs
    }


def _call_submodel(submodel: keras.Model, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return submodel({name: tensors[name] for name in submodel.input})


def build_head(args: Options, priors: Arrays | None, feature_spec: Tensor | None) -> keras.Model:
    """Builds the trainable head, which contains the submodels `objects`, `unions`, `relations`."""
    cooccurrence, prior = compute_routing_tables(args, priors)
    submodels = [apply_variant(args, build_union_model(args, feature_spec))]
    if args.use_ggnn_rel or args.has_object_graph:
        submodels.append(apply_variant(args, build_object_model(args, feature_spec, cooccurrence)))
    feature_dims = {
        name: tensor.shape[-1] for submodel in submodels for name, tensor in submodel.output.items()
    }
    submodels.append(apply_variant(args, build_relation_model(args, feature_dims, prior)))

    input_names = {name for submodel in submodels for name in submodel.input}
    inputs = _create_inputs(args, feature_spec, *sorted(input_names))
    tensors = dict(inputs)
    for submodel in submodels:
        tensors |= _call_submodel(submodel, tensors)
    outputs = {name: tensor for name, tensor in tensors.items() if name.endswith("_logits")}
    return keras.Model(inputs, outputs, name="head")


def build_object_model(
    args: Options, feature_spec: Tensor | None, cooccurrence: np.ndarray
) -> keras.Model:
    """Builds the submodel for `object_features` and, with an object graph, `object_logits`."""
    if not args.pixels:
        inputs = _create_inputs(args, feature_spec, "vectors")
        # Class vectors have unit norm, which is small relative to the union features.
        features = apply_dropout(
            layers.LayerNormalization(name="vector_norm")(inputs["vectors"]), args.dropout
        )
        return keras.Model(inputs, {"object_features": features}, name="objects")
    inputs = _create_inputs(args, feature_spec, "features", "boxes")
    valid_mask = compute_box_mask(inputs["boxes"])
    pooled = RoiAlign(args.feature_layer.stride)(inputs["features"], inputs["boxes"], valid_mask)
    features = ops.relu(apply_fc_layers(args, pooled, "object_", bool(args.detector)))
    outputs = {"object_features": Unpack()(apply_dropout(features, args.dropout), valid_mask)}
    if args.has_object_graph:
        graph = ObjectGraph(
            args.ggnn_obj_hidden_dim,
            args.ggnn_obj_output_dim,
            args.ggnn_obj_time_step_num,
            args.untied_reset,
            name="object_graph",
            dtype=get_dtype_policy(args.precision),
        )
        table = ConstantTable.from_array(cooccurrence, "cooccurrence")(valid_mask)
        outputs["object_logits"] = graph(outputs["object_features"], valid_mask, table)
    return keras.Model(inputs, outputs, name="objects")


def build_union_model(args: Options, feature_spec: Tensor | None) -> keras.Model:
    """Builds the submodel for `union_features`."""
    inputs = _create_inputs(args, feature_spec, "features", "boxes", "pairs")
    valid_mask = inputs["pairs"][:, :, 0] >= 0
    if args.geometry:
        inputs |= _create_inputs(args, None, "size")
        feature_maps = ExtendedGeometry()(inputs["boxes"], inputs["pairs"], inputs["size"])
    else:
        feature_maps = compute_union_feature_maps(args, inputs, valid_mask)
    features = apply_fc_layers(args, feature_maps, "union_", bool(args.detector) or not args.pixels)
    return keras.Model(inputs, {"union_features": Unpack()(features, valid_mask)}, name="unions")


def compute_union_feature_maps(
    args: Options, inputs: dict[str, Tensor], valid_mask: Tensor
) -> Tensor:
    """Returns `(num_valid_pairs, 7, 7, channels)`: RoI-aligned unions plus the mask branch."""
    union_boxes, masks = PairGeometry()(inputs["boxes"], inputs["pairs"])
    if not args.pixels:
        return apply_mask_branch(masks, args.mask_dim, get_dtype_policy(args.precision))
    pooled = RoiAlign(args.feature_layer.stride)(inputs["features"], union_boxes, valid_mask)
    mask_features = apply_mask_branch(masks, pooled.shape[-1], get_dtype_policy(args.precision))
    return ops.cast(pooled, mask_features.dtype) + mask_features


def build_relation_model(
    args: Options, feature_dims: dict[str, int], prior: PairTable
) -> keras.Model:
    """Builds the submodel for `predicate_logits`."""
    names = ["union_features", "object_features"][: 1 + args.use_ggnn_rel]
    inputs = {name: keras.Input((None, feature_dims[name]), name=name) for name in names}
    if not args.use_ggnn_rel:
        initializers = create_pytorch_initializers(feature_dims["union_features"])
        dense = layers.Dense(prior.rows.shape[-1], name="predicate_scores", **initializers)
        logits = dense(inputs["union_features"])
    else:
        inputs |= _create_inputs(args, None, "labels", "pairs")
        graph = RelationGraph(
            args.ggnn_rel_hidden_dim,
            args.ggnn_rel_output_dim,
            args.ggnn_rel_time_step_num,
            args.untied_reset,
            name="relation_graph",
            dtype=get_dtype_policy(args.precision),
        )
        tables = (
            ConstantTable.from_array(array, name)(inputs["pairs"])
            for name, array in {"prior_index": prior.index, "prior": prior.rows}.items()
        )
        pair_priors = PriorLookup()(inputs["labels"], inputs["pairs"], *tables)
        logits = graph(
            inputs["object_features"], inputs["union_features"], inputs["pairs"], pair_priors
        )
    return keras.Model(inputs, {"predicate_logits": logits}, name="relations")
