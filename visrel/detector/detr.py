"""DETR, a pretrained detector of COCO's 80 classes, for images that have no boxes."""

import json
import math
from typing import Any

import numpy as np
import tensorflow as tf
from keras import ops
from PIL import Image

from data.detections import Detections
from data.vocabulary import LabelMap
from visrel.backbones.ops import Shape
from visrel.backbones.resnet import ResNet50
from visrel.backbones.transformer import MLP, Attention, LayerNorm, Linear, Parameter, Transformer
from visrel.hub import HubSource, ReadTensor
from visrel.inference.predictor import Detector
from visrel.layers.core import Tensor
from visrel.layers.precision import get_compute_dtype
from visrel.results import InputImage

_MAX_SHORT_EDGE, _MAX_LONG_EDGE = 800, 1333
_HIDDEN_DIM, _NUM_HEADS, _FEED_FORWARD_DIM, _NORM_EPSILON = 256, 8, 2048, 1e-5
_NUM_QUERIES = 100
_NUM_LABELS = 92  # COCO's category ids, some of them unused, and then "no object".
_ENCODER_LAYERS = [f"model.encoder.layers.{index}" for index in range(6)]
_DECODER_LAYERS = [f"model.decoder.layers.{index}" for index in range(6)]
_PROJECTION_NAMES = ("q_proj", "k_proj", "v_proj", "out_proj")


class DetrNetwork(Transformer):
    """ResNet-50 and a transformer, which predict a class and a box for each of 100 queries.

    Args:
        precision: the dtype of the ResNet, which dominates the run time. The other layers stay in
            float32, because bfloat16 would round box coordinates by several pixels.

    Call arguments:
        pixels: `(batch_size, height, width, 3)` RGB from 0 to 255, without padding.

    Returns:
        `(batch_size, 100, 92)` probabilities, and `(batch_size, 100, 4)` boxes as center x,
        center y, width and height, in fractions of the image size.
    """

    source = HubSource("facebook/detr-resnet-50", "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b")

    def __init__(self, precision: str = "float32", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.backbone = ResNet50(
            4, name="resnet", dtype=get_compute_dtype(precision), trainable=self.trainable
        )

    def build(self, pixels_shape: Shape) -> None:
        self.backbone.build(pixels_shape)
        self.declare("model.input_projection", Linear, 2048, _HIDDEN_DIM)
        self.declare(
            "model.query_position_embeddings.weight", Parameter, (1, _NUM_QUERIES, _HIDDEN_DIM)
        )
        feed_forward_dims = (_HIDDEN_DIM, _FEED_FORWARD_DIM, _HIDDEN_DIM)
        for layer in _ENCODER_LAYERS + _DECODER_LAYERS:
            is_decoder = layer in _DECODER_LAYERS
            for attention in ("self_attn", "encoder_attn") if is_decoder else ("self_attn",):
                name = f"{layer}.{attention}"
                self.declare(name, Attention, _PROJECTION_NAMES, _HIDDEN_DIM, _NUM_HEADS)
                self.declare(f"{name}_layer_norm", LayerNorm, _HIDDEN_DIM, _NORM_EPSILON)
            self.declare(layer, MLP, ("fc1", "fc2"), feed_forward_dims, ops.relu)
            self.declare(f"{layer}.final_layer_norm", LayerNorm, _HIDDEN_DIM, _NORM_EPSILON)
        self.declare("model.decoder.layernorm", LayerNorm, _HIDDEN_DIM, _NORM_EPSILON)
        self.declare("class_labels_classifier", Linear, _HIDDEN_DIM, _NUM_LABELS)
        box_head_dims = (_HIDDEN_DIM, _HIDDEN_DIM, _HIDDEN_DIM, 4)
        self.declare("bbox_predictor.layers", MLP, ("0", "1", "2"), box_head_dims, ops.relu)

    def call(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        feature_maps = self.parts["model.input_projection"](self.backbone(pixels))
        batch_size, row_count, column_count, _ = ops.shape(feature_maps)
        positions = _compute_position_encodings(row_count, column_count)
        tokens = ops.reshape(feature_maps, (batch_size, -1, _HIDDEN_DIM))
        query_states = self._apply_decoder(self._apply_encoder(tokens, positions), positions)
        return (
            ops.softmax(self.parts["class_labels_classifier"](query_states)),
            ops.sigmoid(self.parts["bbox_predictor.layers"](query_states)),
        )

    def assign_pretrained(self, read_tensor: ReadTensor) -> None:
        super().assign_pretrained(read_tensor)
        prefix = "model.backbone.conv_encoder.model"
        self.backbone.assign_pretrained(lambda name: read_tensor(f"{prefix}.{name}"))

    def _apply_encoder(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Maps `(batch_size, num_tokens, 256)` to the same shape."""
        for layer in _ENCODER_LAYERS:
            queries = tokens + positions
            tokens = self._apply_attention(f"{layer}.self_attn", tokens, queries, queries, tokens)
            tokens = self._apply_feed_forward(layer, tokens)
        return tokens

    def _apply_decoder(self, memory: Tensor, positions: Tensor) -> Tensor:
        """Maps the encoder's `(batch_size, num_tokens, 256)` output to `(batch_size, 100, 256)`."""
        query_positions = self.parts["model.query_position_embeddings.weight"].value
        keys = memory + positions
        states = ops.zeros((ops.shape(memory)[0], _NUM_QUERIES, _HIDDEN_DIM))
        for layer in _DECODER_LAYERS:
            queries = states + query_positions
            states = self._apply_attention(f"{layer}.self_attn", states, queries, queries, states)
            queries = states + query_positions
            states = self._apply_attention(f"{layer}.encoder_attn", states, queries, keys, memory)
            states = self._apply_feed_forward(layer, states)
        return self.parts["model.decoder.layernorm"](states)

    def _apply_attention(
        self, name: str, states: Tensor, queries: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        return self.parts[f"{name}_layer_norm"](states + self.parts[name](queries, keys, values))

    def _apply_feed_forward(self, layer: str, states: Tensor) -> Tensor:
        return self.parts[f"{layer}.final_layer_norm"](states + self.parts[layer](states))


def _compute_position_encodings(row_count: int | Tensor, column_count: int | Tensor) -> Tensor:
    """Returns `(row_count * column_count, 256)` sinusoids of each cell's row, then its column."""
    channels = np.arange(_HIDDEN_DIM // 2)
    frequencies = (2 * math.pi / 10_000 ** (channels // 2 / (_HIDDEN_DIM // 4))).astype(np.float32)

    def encode_axis(size: int | Tensor) -> Tensor:
        fractions = ops.cast(ops.arange(1, size + 1), "float32") / ops.cast(size, "float32")
        angles = fractions[:, None] * frequencies
        return ops.where(channels % 2 == 0, ops.sin(angles), ops.cos(angles))

    encodings = (
        ops.repeat(encode_axis(row_count), column_count, axis=0),
        ops.tile(encode_axis(column_count), (row_count, 1)),
    )
    return ops.reshape(ops.concatenate(encodings, axis=1), (-1, _HIDDEN_DIM))


class Detr(Detector):
    """Detects objects in images. The constructor downloads the weights (167 MB) if necessary."""

    def __init__(self, precision: str = "float32", threshold: float | None = None) -> None:
        self._threshold = 0.7 if threshold is None else threshold
        self.description = f"DETR, scores above {self._threshold}, no NMS"
        config = json.loads(DetrNetwork.source.download("config.json").read_bytes())
        self._names_by_label = {int(label): name for label, name in config["id2label"].items()}
        # COCO does not use every category id.
        self.class_names = LabelMap(
            (name for name in self._names_by_label.values() if name != "N/A"), "class"
        )
        pixels_spec = tf.TensorSpec((1, None, None, 3), tf.uint8)
        network = DetrNetwork(precision, trainable=False)
        network.build(pixels_spec.shape)
        network.load_pretrained()
        self._predict = tf.function(network, input_signature=[pixels_spec], autograph=False)

    def detect(self, image: InputImage) -> Detections:
        """Returns the objects that score above the threshold, in descending order of score."""
        image_size = image.content.size
        resized = image.content.resize(_compute_input_size(*image_size), Image.Resampling.BILINEAR)
        outputs = self._predict(np.asarray(resized)[None])
        probabilities, boxes = (output.numpy()[0] for output in outputs)
        labels, scores = probabilities[:, :-1].argmax(axis=1), probabilities[:, :-1].max(axis=1)
        centers, sizes = boxes[:, :2], boxes[:, 2:]
        corners = np.hstack([centers - sizes / 2, centers + sizes / 2]) * np.tile(image_size, 2)
        return Detections.from_rows(
            (corners[index], self._names_by_label[labels[index]], scores[index])
            for index in np.argsort(-scores, kind="stable")
            if scores[index] > self._threshold
        ).clip_to_image(*image_size)


def _compute_input_size(width: int, height: int) -> tuple[int, int]:
    """Returns DETR's evaluation width and height, rounded as in the reference implementation."""
    short_edge, long_edge = sorted((width, height))
    target_size = min(_MAX_SHORT_EDGE, _MAX_LONG_EDGE * short_edge / long_edge)
    short_edge, long_edge = max(round(target_size), 1), int(target_size * long_edge / short_edge)
    return (short_edge, long_edge) if width < height else (long_edge, short_edge)
