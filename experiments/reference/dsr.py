"""A reference implementation of Deep Structural Ranking that follows the released code.

It runs VGG16, fc6 and fc7 at every step, and computes the hinge loss for all pairs of entries.
"""

import keras
import tensorflow as tf
from keras import layers, ops

from dsr.config import Options
from dsr.layers import ScaledRegions, SpatialCue
from visrel.layers.core import Tensor
from visrel.layers.roi_pool import RoiMaxPool, WindowMaxima


def build_reference_vgg() -> keras.Model:
    """Builds VGG16's convolutional layers, frozen and with random weights."""
    vgg = keras.applications.VGG16(include_top=False, weights=None)
    model = keras.Model(vgg.input, vgg.get_layer("block5_conv3").output)
    model.trainable = False
    return model


def build_reference_dense(
    units: int = 4096, trainable: bool = True, output_activation: str | None = "relu"
) -> keras.Model:
    """Builds fc6 and fc7."""
    fc_layers = [
        layers.Flatten(),
        layers.Dense(units, "relu"),
        layers.Dropout(0.5),
        layers.Dense(units, output_activation),
    ]
    model = keras.Sequential(fc_layers + [layers.Dropout(0.5)] * bool(output_activation))
    model.trainable = trainable
    return model


class ReferenceDsr(keras.Model):
    """Scores the pairs of one image. `RoiMaxPool` replaces the released code's CUDA kernel."""

    def __init__(self, args: Options) -> None:
        super().__init__()
        self.vgg, self.fc = build_reference_vgg(), build_reference_dense(trainable=False)
        self.regions, self.masks = ScaledRegions(args.short_side, args.long_side), SpatialCue(2)
        self.maxima, self.pool = WindowMaxima(args.long_side // 16), RoiMaxPool(16)
        self.fc8, self.pair, self.semantic, self.fusion = (
            layers.Dense(256, "relu") for _ in range(4)
        )
        self.location = keras.Sequential(
            [
                layers.ZeroPadding2D(2),
                layers.Conv2D(96, 5, 2, activation="relu"),
                layers.ZeroPadding2D(2),
                layers.Conv2D(128, 5, 2, activation="relu"),
                layers.Conv2D(64, 8, activation="relu"),
                layers.Flatten(),
                layers.Dense(256, "relu"),
            ]
        )
        self.score = layers.Dense(args.num_predicates)

    def call(
        self, image: Tensor, image_size: Tensor, boxes: Tensor, vectors: Tensor, pairs: Tensor
    ) -> Tensor:
        maxima = self.maxima(self.vgg(image[None]))
        geometry = boxes[None], pairs[None], image_size[None]
        box_features, union_features = (
            self.fc8(self.fc(self.pool(maxima, regions)[0])) for regions in self.regions(*geometry)
        )

        def concatenate_endpoints(box_values: Tensor) -> Tensor:
            return ops.reshape(tf.gather(box_values, pairs), (-1, 2 * box_values.shape[-1]))

        cues = [
            union_features,
            self.pair(concatenate_endpoints(box_features)),
            self.location(self.masks(*geometry)),
            self.semantic(concatenate_endpoints(vectors)),
        ]
        return self.score(self.fusion(ops.concatenate(cues, axis=1)))


def compute_reference_ranking_loss(
    annotated_mask: Tensor, margins: Tensor, scores: Tensor
) -> Tensor:
    """All arguments have shape `(num_pairs, num_predicates)`."""
    entries = scores - margins
    positives = tf.boolean_mask(entries, annotated_mask > 0)
    negatives = tf.boolean_mask(entries, annotated_mask == 0)
    hinge_sum = ops.sum(ops.relu(1 - positives[:, None] + negatives))
    return hinge_sum / tf.cast(tf.size(scores), tf.float32)
