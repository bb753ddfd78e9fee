"""The image and text encoders of OWL-ViT (Minderer et al., ECCV 2022)."""

from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from visrel.backbones.transformer import (
    MLP,
    Attention,
    LayerNorm,
    Linear,
    Parameter,
    Transformer,
    gelu,
)
from visrel.hub import HubSource
from visrel.layers.core import Tensor

SOURCE = HubSource("google/owlvit-base-patch32", "cbc355fb364588351c5d51c7f74465e8e7ec6f72")

_EPSILON = 1e-5
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj")
_PIXEL_MEAN = 255 * np.array([0.48145466, 0.4578275, 0.40821073], np.float32)
_PIXEL_STD = 255 * np.array([0.26862954, 0.26130258, 0.27577711], np.float32)


class Architecture(NamedTuple):
    """The sizes of both encoders. The defaults are those of `SOURCE`."""

    depth: int = 12
    image_width: int = 768
    image_head_count: int = 12
    patch_size: int = 32
    grid_size: int = 24
    text_width: int = 512
    text_head_count: int = 8
    token_count: int = 49408
    max_text_length: int = 16

    @property
    def input_size(self) -> int:
        return self.patch_size * self.grid_size


BASE = Architecture()


def quick_gelu(values: Tensor) -> Tensor:
    return values * ops.sigmoid(1.702 * values)


class _Encoder(Transformer):
    """A stack of pre-normalization transformer blocks under the hub name `prefix`."""

    source = SOURCE
    prefix: str

    def __init__(self, architecture: Architecture = BASE, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.architecture = Architecture(*architecture)
        self._blocks = tuple(
            f"{self.prefix}.encoder.layers.{index}" for index in range(self.architecture.depth)
        )

    def _declare_blocks(self, width: int, head_count: int) -> None:
        for block in self._blocks:
            self.declare(f"{block}.self_attn", Attention, _PROJECTIONS, width, head_count)
            self.declare(f"{block}.mlp", MLP, ("fc1", "fc2"), (width, 4 * width, width), quick_gelu)
            for number in (1, 2):
                self.declare(f"{block}.layer_norm{number}", LayerNorm, width, _EPSILON)

    def _apply_blocks(self, states: Tensor, attention_bias: Tensor | None = None) -> Tensor:
        parts = self.parts
        for block in self._blocks:
            normalized = parts[f"{block}.layer_norm1"](states)
            states += parts[f"{block}.self_attn"](
                normalized, normalized, normalized, attention_bias
            )
            states += parts[f"{block}.mlp"](parts[f"{block}.layer_norm2"](states))
        return states


@keras.saving.register_keras_serializable(package="visrel")
class TextEncoder(_Encoder):
    """Maps `(num_texts, length)` token ids to `(num_texts, text_width)` unit vectors.

    A text ends at its largest id, the end token. Attention is causal, so padding has no effect.
    """

    prefix = "owlvit.text_model"

    def build(self, ids_shape: tuple[int | None, ...]) -> None:
        sizes, width = self.architecture, self.architecture.text_width
        for table, row_count in (("token", sizes.token_count), ("position", sizes.max_text_length)):
            name = f"{self.prefix}.embeddings.{table}_embedding.weight"
            self.declare(name, Parameter, (row_count, width))
        self._declare_blocks(width, sizes.text_head_count)
        self.declare(f"{self.prefix}.final_layer_norm", LayerNorm, width, _EPSILON)
        self.declare("owlvit.text_projection.weight", Parameter, (width, width))

    def call(self, ids: Tensor) -> Tensor:
        tokens, positions = (
            self.parts[f"{self.prefix}.embeddings.{table}_embedding.weight"].value
            for table in ("token", "position")
        )
        length = ops.shape(ids)[1]
        causal_bias = -1e9 * (1 - ops.tri(length, dtype="float32"))
        states = self._apply_blocks(ops.take(tokens, ids, axis=0) + positions[:length], causal_bias)
        is_end = ops.one_hot(ops.argmax(ids, axis=1), length)
        pooled = self.parts[f"{self.prefix}.final_layer_norm"](
            ops.sum(states * is_end[..., None], axis=1)
        )
        projection = self.parts["owlvit.text_projection.weight"].value
        return ops.normalize(ops.einsum("ni,oi->no", pooled, projection))


@keras.saving.register_keras_serializable(package="visrel")
class ImageEncoder(_Encoder):
    """Predicts a box and a class embedding for each patch. No output depends on class names.

    Call arguments:
        pixels: `(batch_size, input_size, input_size, 3)` RGB from 0 to 255.

    Returns, with one row per patch:
        boxes: `(batch_size, num_tokens, 4)` corners, as fractions of the image's size.
        features: `(batch_size, num_tokens, image_width)`.
        embeddings, biases: `(batch_size, num_tokens, text_width)` and `(batch_size, num_tokens)`.
            The logit of a class is `embeddings @ text_embedding + biases`.
    """

    prefix = "owlvit.vision_model"

    def build(self, pixels_shape: tuple[int | None, ...]) -> None:
        sizes, width = self.architecture, self.architecture.image_width
        embedding_shapes = {
            "patch_embedding.weight": (width, 3 * sizes.patch_size**2),
            "class_embedding": (width,),
            "position_embedding.weight": (1 + sizes.grid_size**2, width),
        }
        for name, shape in embedding_shapes.items():
            self.declare(f"{self.prefix}.embeddings.{name}", Parameter, shape)
        self._declare_blocks(width, sizes.image_head_count)
        for name in (f"{self.prefix}.pre_layernorm", f"{self.prefix}.post_layernorm", "layer_norm"):
            self.declare(name, LayerNorm, width, _EPSILON)
        box_layers = "dense0", "dense1", "dense2"
        self.declare("box_head", MLP, box_layers, (width, width, width, 4), gelu)
        self.declare("class_head.dense0", Linear, width, sizes.text_width)
        for name in ("logit_shift", "logit_scale"):
            self.declare(f"class_head.{name}", Linear, width, 1)

    def call(self, pixels: Tensor) -> dict[str, Tensor]:
        parts = self.parts
        states = self._embed_patches(pixels)
        states = self._apply_blocks(parts[f"{self.prefix}.pre_layernorm"](states))
        states = parts[f"{self.prefix}.post_layernorm"](states)
        features = parts["layer_norm"](states[:, 1:] * states[:, :1])
        box_logits, embeddings, shifts, scales = (
            ops.cast(parts[name](features), "float32")
            for name in (
                "box_head",
                "class_head.dense0",
                "class_head.logit_shift",
                "class_head.logit_scale",
            )
        )
        scales = ops.elu(scales) + 1
        norms = ops.sqrt(ops.sum(ops.square(embeddings), axis=2, keepdims=True))
        return {
            "boxes": self._decode_boxes(box_logits),
            "features": ops.cast(features, "float32"),
            "embeddings": embeddings * (scales / (norms + 1e-6)),
            "biases": (shifts * scales)[..., 0],
        }

    def _embed_patches(self, pixels: Tensor) -> Tensor:
        """Returns `(batch_size, 1 + num_tokens, image_width)`, with the class token first."""
        sizes, width = self.architecture, self.architecture.image_width
        kernel, class_token, positions = (
            self.parts[f"{self.prefix}.embeddings.{name}"].value
            for name in ("patch_embedding.weight", "class_embedding", "position_embedding.weight")
        )
        batch_size = ops.shape(pixels)[0]
        patches = ops.reshape(pixels, (-1, sizes.patch_size, sizes.grid_size, sizes.patch_size, 3))
        patches = ops.reshape(ops.transpose(patches, (0, 2, 4, 1, 3)), (-1, kernel.shape[1]))
        # Broadcasting over rows of a patch's length is much faster than over three channels.
        mean, std = (np.repeat(values, sizes.patch_size**2) for values in (_PIXEL_MEAN, _PIXEL_STD))
        patches = ops.cast((ops.cast(patches, "float32") - mean) / std, self.compute_dtype)
        tokens = ops.einsum("ni,oi->no", patches, kernel)
        tokens = ops.reshape(tokens, (batch_size, sizes.grid_size**2, width)) + positions[1:]
        class_tokens = ops.broadcast_to(ops.add(class_token, positions[0]), (batch_size, 1, width))
        return ops.concatenate([class_tokens, tokens], axis=1)

    def _decode_boxes(self, logits: Tensor) -> Tensor:
        """Each patch predicts an offset, in logit space, from a box at its own position."""
        grid_size = self.architecture.grid_size
        centers = np.stack(np.meshgrid(*[np.arange(1, grid_size + 1, dtype=np.float32)] * 2), -1)
        anchors = np.concatenate([centers, np.ones_like(centers)], axis=2) / grid_size
        anchor_logits = np.log(anchors + 1e-4) - np.log1p(1e-4 - anchors)
        centers, extents = ops.split(ops.sigmoid(logits + anchor_logits.reshape(-1, 4)), 2, axis=2)
        return ops.concatenate([centers - extents / 2, centers + extents / 2], axis=2)
