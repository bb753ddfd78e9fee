"""The local module as released: one feature map per pasted region, and no merged layers."""

import keras
import tensorflow as tf
from keras import layers, ops

from reasoning.config import Options
from visrel.layers.core import Tensor


class ReferenceLocalModule(keras.Model):
    """Computes the scalar loss of one image.

    Call arguments:
        feature_map, boxes: `(height, width, channels)`, and `(num_boxes, 4)` in pixels.
        base_logits, labels: `(num_boxes, 1 + num_classes)` and `(num_boxes,)`.
    """

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options = options
        dim = options.memory_dim
        memory_shape = options.init_height, options.init_width, dim
        self.memory_init = self.add_weight(memory_shape, "zeros", name="memory_init")
        conv_filters = dict.fromkeys(["context1", "context2", "context3", "input2"], dim)
        for suffix in "xs":
            conv_filters |= {
                f"reset_{suffix}": 1,
                f"update_{suffix}": 1,
                f"candidate_{suffix}": dim,
            }
        self.sublayers = {
            name: layers.Conv2D(filters, 3, padding="same", use_bias=name[-2:] != "_s", name=name)
            for name, filters in conv_filters.items()
        } | {
            "fuse_features": layers.Conv2D(dim, 1, name="fuse_features"),
            "fuse_logits": layers.Dense(dim, use_bias=False, name="fuse_logits"),
            "fc1": layers.Dense(options.fc_dim, "relu", name="fc1"),
            "fc2": layers.Dense(options.fc_dim, "relu", name="fc2"),
            "classifier": layers.Dense(options.num_objects + 1, name="classifier"),
            "confidence": layers.Dense(1, use_bias=False, name="confidence"),
        }

    def call(
        self, feature_map: Tensor, boxes: Tensor, base_logits: Tensor, labels: Tensor
    ) -> Tensor:
        sublayers, map_size = self.sublayers, tf.shape(feature_map)[:2]
        max_coordinates = tf.cast(tf.tile(map_size - 1, [2]), tf.float32)
        cell_boxes = tf.gather(boxes, [1, 0, 3, 2], axis=1) / 16
        extents = tf.tile(tf.maximum(cell_boxes[:, 2:] - cell_boxes[:, :2], 1e-14), (1, 2))
        inverse_boxes = (
            max_coordinates * [0, 0, 1, 1] - tf.tile(cell_boxes[:, :2], (1, 2))
        ) / extents

        def paste_patches(patches: Tensor) -> Tensor:
            patch_indices = tf.range(tf.shape(boxes)[0])
            pasted = tf.image.crop_and_resize(patches, inverse_boxes, patch_indices, map_size)
            return ops.sum(pasted, axis=0, keepdims=True)

        crops = ops.stop_gradient(crop_reference_regions(feature_map[None], boxes))
        coverage = ops.maximum(paste_patches(ops.ones_like(crops[..., :1])), 1e-14)
        memory = tf.compat.v1.image.resize_bilinear(self.memory_init[None], map_size)
        logits, confidences = [], []
        iteration_count = self.options.rounds or 0
        for iteration in range(iteration_count + 1):
            context = sublayers["context1"](memory)
            context += sublayers["context3"](ops.relu(sublayers["context2"](ops.relu(context))))
            context_crops = crop_reference_regions(context, boxes)
            flat_crops = ops.reshape(context_crops, (-1, 49 * context.shape[-1]))
            features = sublayers["fc2"](sublayers["fc1"](flat_crops))
            logits.append(sublayers["classifier"](features) if iteration else base_logits)
            confidences.append(sublayers["confidence"](features))
            if iteration < iteration_count:
                feedback = sublayers["fuse_logits"](ops.stop_gradient(logits[-1]))[:, None, None]
                inputs = ops.relu(sublayers["fuse_features"](crops) + feedback)
                inputs = ops.relu(sublayers["input2"](inputs))
                delta = self._compute_state_delta(inputs, crop_reference_regions(memory, boxes))
                memory += paste_patches(delta) / coverage
        attention = ops.softmax(ops.stack(confidences), axis=0)
        return self._compute_total_loss(ops.stack(logits), attention, labels)

    def _compute_state_delta(self, inputs: Tensor, state: Tensor) -> Tensor:
        sublayers = self.sublayers
        reset, update = (
            ops.sigmoid(sublayers[f"{gate}_x"](inputs) + sublayers[f"{gate}_s"](state))
            for gate in ("reset", "update")
        )
        candidate = sublayers["candidate_x"](inputs) + sublayers["candidate_s"](reset * state)
        return update * (ops.relu(candidate) - state)

    def _compute_total_loss(self, logits: Tensor, attention: Tensor, labels: Tensor) -> Tensor:
        fused = ops.sum(attention * ops.stop_gradient(logits), axis=0, keepdims=True)
        targets = ops.one_hot(labels, logits.shape[-1])
        losses = -ops.sum(targets * ops.log_softmax(ops.concatenate([logits, fused])), axis=2)
        weights = ops.stop_gradient(ops.maximum(1 - ops.exp(-losses[:-2]), self.options.beta))
        iteration_losses = ops.sum(weights * losses[1:-1], axis=1) / ops.sum(weights, axis=1)
        return ops.mean(losses[0]) + ops.mean(iteration_losses) + ops.mean(losses[-1])


def crop_reference_regions(feature_maps: Tensor, boxes: Tensor) -> Tensor:
    """Returns `(num_boxes, 7, 7, channels)` crops of `(1, height, width, channels)`."""
    max_coordinates = tf.cast(tf.tile(tf.shape(feature_maps)[1:3] - 1, [2]), tf.float32)
    normalized_boxes = tf.gather(boxes, [1, 0, 3, 2], axis=1) / 16 / max_coordinates
    image_indices = tf.zeros_like(boxes[:, 0], tf.int32)
    return tf.image.crop_and_resize(feature_maps, normalized_boxes, image_indices, (7, 7))


def build_reference_base(class_count: int) -> tuple[keras.Model, keras.Model]:
    """Returns ResNet-50 up to stage 4, and the model from its crops to logits, both untrained."""
    resnet = keras.applications.ResNet50(include_top=False, weights=None, pooling="avg")
    for layer in resnet.layers:
        is_early_stage = layer.name.startswith(("conv1", "conv2"))
        layer.trainable = not is_early_stage and not isinstance(layer, layers.BatchNormalization)
        if layer.name in ("conv5_block1_0_conv", "conv5_block1_1_conv"):
            layer.strides = 1, 1
    feature_maps = resnet.get_layer("conv4_block6_out").output
    backbone = keras.Model(resnet.input, feature_maps)
    return backbone, keras.Model(feature_maps, layers.Dense(class_count)(resnet.output))
