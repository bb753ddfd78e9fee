"""The network: a backbone that extracts region features, and a head that classifies them."""

import keras
from keras import layers, ops

from data.sequence import Arrays
from reasoning.config import Options
from reasoning.knowledge import create_edgeless_priors
from reasoning.layers import CropRegions, Reasoner
from reasoning.module import create_normal_initializer
from reasoning.open_model import build_open_model
from visrel.backbones.build import build_selected_backbone, get_backbone_dtype_policy
from visrel.backbones.resnet import ResNet50, ResNetTop
from visrel.layers.core import apply_dropout, get_dtype_policy
from visrel.layers.pairs import Pack, Unpack
from visrel.variants import apply_variant


def build_model(args: Options, priors: Arrays | None = None) -> keras.Model:
    """Builds the model. Without `priors` from `reasoning.knowledge`, the classes have no edges.

    Inputs:
        image: `(batch_size, height, width, 3)` float32 RGB, resized by
            `visrel.layers.resizing.resize_image`.
        grid: `(batch_size, 2)` int32 height and width of each feature map, without its padding.
        boxes: `(batch_size, num_boxes, 4)` in the resized image's pixels.
        real: `(batch_size, num_boxes)` int32; 1 for a valid box, and -1 for padding.

    Outputs, in which class 0 is the background:
        logits: `(batch_size, num_boxes, num_predictions, 1 + num_classes)`, in the order of
            `Options.prediction_names`.
        attention: `(batch_size, num_boxes, num_predictions)` weights in the fused prediction.
        fused: `(batch_size, num_boxes, 1 + num_classes)` logits.

    The submodels are `backbone` and `head`. Training caches the output of a frozen backbone.
    """
    if args.open_vocabulary:
        return apply_variant(args, build_open_model(args, priors))
    backbone = build_region_backbone(args)
    channels = {name: output.shape[-1] for name, output in backbone.output.items()}
    head = apply_variant(args, build_head(args, channels["pooled"], channels["crops"], priors))
    inputs = create_region_inputs() | {"image": keras.Input((None, None, 3), name="image")}
    tensors = inputs | backbone(inputs)
    return keras.Model(inputs, head({name: tensors[name] for name in head.input}), name="reasoning")


def create_region_inputs() -> dict[str, keras.KerasTensor]:
    return {
        "grid": keras.Input((2,), dtype="int32", name="grid"),
        "boxes": keras.Input((None, 4), name="boxes"),
        "real": keras.Input((None,), dtype="int32", name="real"),
    }


def build_region_backbone(options: Options) -> keras.Model:
    """Builds the submodel that outputs each box's feature map `crops` and `pooled` features."""
    inputs = create_region_inputs() | {"image": keras.Input((None, None, 3), name="image")}
    trainable = options.trains_backbone
    network = build_selected_backbone(options, None, trainable)
    feature_maps = network(inputs["image"])
    valid_mask = inputs["real"] > 0
    crops = CropRegions(options)(feature_maps, inputs["boxes"], valid_mask, inputs["grid"])
    region_features = crops
    if isinstance(network, ResNet50):
        network.freeze_first_stage()
        dtype = get_backbone_dtype_policy(options.precision, trainable)
        region_features = ResNetTop(name="resnet_top", trainable=trainable, dtype=dtype)(crops)
    outputs = {"crops": crops, "pooled": ops.mean(region_features, axis=(1, 2))}
    outputs = {name: Unpack()(rows, valid_mask) for name, rows in outputs.items()}
    return keras.Model(inputs, outputs, name="backbone")


def build_head(
    options: Options, pooled_dim: int, crop_channels: int, priors: Arrays | None = None
) -> keras.Model:
    """Builds the submodel that takes `pooled`, and `crops` for a local module, not `image`."""
    inputs = create_region_inputs() | {"pooled": keras.Input((None, pooled_dim), name="pooled")}
    valid_mask = inputs["real"] > 0
    pooled = apply_dropout(Pack()(inputs["pooled"], valid_mask), options.dropout)
    classifier = layers.Dense(
        options.num_objects + 1, None, True, create_normal_initializer(), name="base"
    )
    base_logits = classifier(pooled)
    if options.module_names:
        local_inputs = {}
        if "local" in options.module_names:
            shape = None, options.crop_size, options.crop_size, crop_channels
            inputs["crops"] = keras.Input(shape, name="crops")
            local_inputs["crops"] = Pack()(inputs["crops"], valid_mask)
        priors = priors or create_edgeless_priors(options)
        reasoner = Reasoner(
            options,
            pooled_dim,
            crop_channels,
            priors,
            name="reasoner",
            dtype=get_dtype_policy(options.precision),
        )
        packed_outputs = reasoner(
            base_logits, pooled, inputs["boxes"], valid_mask, inputs["grid"], **local_inputs
        )
    else:
        inputs = {name: inputs[name] for name in ("pooled", "real")}
        packed_outputs = base_logits[:, None], ops.ones_like(base_logits[:, :1]), base_logits
    outputs = {
        name: Unpack()(rows, valid_mask)
        for name, rows in zip(("logits", "attention", "fused"), packed_outputs, strict=True)
    }
    return keras.Model(inputs, outputs, name="head")
