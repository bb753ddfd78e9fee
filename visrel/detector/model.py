"""Faster R-CNN's submodels, and the model that trains them jointly."""

import keras
import tensorflow as tf
from keras import layers, ops

from visrel.backbones.build import build_selected_backbone
from visrel.backbones.vgg import VGGDense
from visrel.detector.config import Options, RegionOptions
from visrel.detector.geometry import generate_anchors
from visrel.detector.losses import ProposalLoss, RegionLoss, RegionSampler
from visrel.layers.core import Tensor, apply_dropout, get_dtype_policy
from visrel.layers.fast_ops import Conv, WideDense
from visrel.layers.pairs import Unpack
from visrel.layers.roi_align import RoiAlign
from visrel.variants import apply_variant

LOSS_NAMES = ("proposal_loss", "region_loss")


def build_model(args: Options) -> keras.Model:
    """Builds the training model, with the submodels `backbone`, `proposer` and `classifier`.

    Inputs:
        image: `(batch_size, image_size, image_size, 3)` float32 RGB from `resize_and_pad_image`.
        size: `(batch_size, 2)` width and height of the resized image, without its padding.
        boxes, labels: the ground truth, as `visrel.detector.losses` describes it.
        noise: `(batch_size, noise_size)` uniform random numbers between 0 and 1, at least one for
            each anchor and for each candidate region.

    Outputs:
        proposal_loss, region_loss: `(batch_size, 1)`.
    """
    backbone = build_square_backbone(args, args.trains_backbone)
    features = keras.Input(backbone.output["features"].shape[1:], name="features")
    loss_inputs = _create_loss_inputs()
    image_sizes, boxes, labels, noise = loss_inputs.values()
    anchors = generate_anchors(args, features.shape[1])
    rpn_outputs = apply_variant(args, build_proposer(args, features))({"features": features})
    objectness, anchor_deltas = rpn_outputs["objectness"], rpn_outputs["anchor_offsets"]
    sampler = RegionSampler(anchors, args.proposals, args.regions)
    regions, matched_boxes, matched_labels = sampler(
        objectness, anchor_deltas, image_sizes, boxes, labels, noise
    )
    classifier = apply_variant(args, build_classifier(args, features))
    predictions = classifier({"features": features, "boxes": regions})
    logits, class_deltas = predictions["detector_logits"], predictions["class_offsets"]
    losses = (
        ProposalLoss(anchors)(objectness, anchor_deltas, boxes, labels, noise),
        RegionLoss()(logits, class_deltas, regions, matched_boxes, matched_labels),
    )
    outputs = dict(zip(LOSS_NAMES, losses, strict=True))
    head = keras.Model({"features": features} | loss_inputs, outputs, name="head")

    image_inputs = {"image": keras.Input(backbone.input["image"].shape[1:], name="image")}
    loss_inputs = _create_loss_inputs()
    outputs = head(backbone(image_inputs) | loss_inputs)
    return keras.Model(image_inputs | loss_inputs, outputs, name="detector")


def _create_loss_inputs() -> dict[str, Tensor]:
    return {
        "size": keras.Input((2,), name="size"),
        "boxes": keras.Input((None, 4), name="boxes"),
        "labels": keras.Input((None,), dtype="int32", name="labels"),
        "noise": keras.Input((None,), name="noise"),
    }


def build_square_backbone(
    args: RegionOptions, trainable: bool, is_fine_tuned: bool = False
) -> keras.Model:
    """Builds the submodel from `image` to `features`.

    With `is_fine_tuned`, its weights are loaded from a detector run and not from the hub.
    """
    image = keras.Input((args.image_size, args.image_size, 3), name="image")
    network = build_selected_backbone(args, None, trainable or is_fine_tuned)
    features = network(image)
    network.has_hub_weights = not is_fine_tuned
    if not trainable:
        network.trainable = False
    return keras.Model({"image": image}, {"features": features}, name="backbone")


def build_proposer(args: RegionOptions, backbone_features: Tensor) -> keras.Model:
    """Builds the region proposal network, whose `features` have the shape of `backbone_features`.

    Outputs:
        objectness: `(batch_size, num_anchors)` logits.
        anchor_offsets: `(batch_size, num_anchors, 4)` box deltas.
    """
    features = keras.Input(backbone_features.shape[1:], name="features")
    anchors_per_cell = len(args.anchor_sizes) * len(args.anchor_ratios)
    filters = min(args.pooling_dim, 512)
    hidden = Conv(
        filters, 3, activation="relu6", dtype=get_dtype_policy(args.precision), name="rpn_conv"
    )(features)
    predictions = layers.Conv2D(
        5 * anchors_per_cell, 1, kernel_initializer=_create_normal_initializer(0.01), name="rpn_out"
    )(hidden)
    predictions = layers.Reshape((-1, 5))(predictions)
    outputs = {"objectness": predictions[:, :, 0], "anchor_offsets": predictions[:, :, 1:]}
    return keras.Model({"features": features}, outputs, name="proposer")


def build_classifier(
    args: RegionOptions, backbone_features: Tensor, has_transferred_weights: bool = False
) -> keras.Model:
    """Builds the box head, from `features` and `boxes`.

    See `apply_fc_layers` for `has_transferred_weights`.

    Outputs:
        detector_logits: `(batch_size, num_boxes, 1 + num_classes)`, background first.
        class_offsets: `(batch_size, num_boxes, 1 + num_classes, 4)` box deltas.
    """
    inputs = {
        "features": keras.Input(backbone_features.shape[1:], name="features"),
        "boxes": keras.Input((None, 4), name="boxes"),
    }
    box_mask = compute_box_mask(inputs["boxes"])
    pooled = RoiAlign(args.feature_layer.stride)(inputs["features"], inputs["boxes"], box_mask)
    box_features = apply_dropout(
        ops.relu(apply_fc_layers(args, pooled, "", has_transferred_weights)), args.dropout
    )
    class_count = args.num_objects + 1
    logits = layers.Dense(
        class_count, kernel_initializer=_create_normal_initializer(0.01), name="class_scores"
    )(box_features)
    deltas = layers.EinsumDense(
        "nc,ckd->nkd",
        (class_count, 4),
        bias_axes="kd",
        kernel_initializer=_create_normal_initializer(0.001),
        name="class_offsets",
    )(box_features)
    outputs = {
        "detector_logits": Unpack()(logits, box_mask),
        "class_offsets": Unpack()(deltas, box_mask),
    }
    return keras.Model(inputs, outputs, name="classifier")


def compute_box_mask(boxes: Tensor) -> Tensor:
    """Returns a `(batch_size, num_boxes)` mask that is false for padding, which is all zeros."""
    return ops.any(ops.not_equal(boxes, 0), axis=2)


def apply_fc_layers(
    args: RegionOptions, pooled: Tensor, name_prefix: str, has_transferred_weights: bool
) -> Tensor:
    """Applies fc6, ReLU, dropout and fc7 to `(num_boxes, 7, 7, channels)` features.

    With `--cnn vgg` the layers start from VGG16's weights, unless `has_transferred_weights`
    specifies that their weights are copied from another run.
    """
    features = pooled
    for fc_name in ("fc6", "fc7"):
        layer_kwargs = {"name": name_prefix + fc_name, "dtype": get_dtype_policy(args.precision)}
        if fc_name == "fc7":
            features = apply_dropout(ops.relu(features), args.dropout)
        if args.cnn == "vgg" and not has_transferred_weights:
            features = VGGDense(fc_name, args.pooling_dim, **layer_kwargs)(features)
        else:
            flattened = layers.Flatten(autocast=False)(features)
            dense = WideDense(args.pooling_dim, kernel_initializer=_GlorotInPlace(), **layer_kwargs)
            features = dense(flattened)
    return ops.cast(features, "float32")


@keras.saving.register_keras_serializable(package="visrel")
class _GlorotInPlace(keras.initializers.GlorotUniform):
    """Runs as a graph, which reuses one buffer. Eager execution allocates three copies of fc6."""

    def __call__(self, shape: tuple[int, ...], dtype: str | None = None) -> Tensor:
        initialize = super().__call__
        return tf.function(lambda: initialize(shape, dtype), autograph=False)()


def _create_normal_initializer(stddev: float) -> keras.Initializer:
    return keras.initializers.RandomNormal(stddev=stddev)
