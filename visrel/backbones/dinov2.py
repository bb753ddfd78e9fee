"""DINOv2's small vision transformer, as a backbone for images of any size."""

from typing import Any

import keras
from keras import ops

from visrel.backbones.ops import Shape, normalize_pixels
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

_HIDDEN_DIM, _NUM_HEADS, _NORM_EPSILON = 384, 6, 1e-6
_PATCH_SIZE = 14
_GRID_SIZE = 37  # The rows and columns of the pretrained position embeddings.
_PROJECTION_NAMES = ("attention.query", "attention.key", "attention.value", "output.dense")


class PatchProjection(Linear):
    """Projects each complete patch of `(batch_size, height, width, 3)` pixels to a vector."""

    def call(self, pixels: Tensor) -> Tensor:
        kernel = ops.reshape(self.kernel, (3, _PATCH_SIZE, _PATCH_SIZE, -1))
        patches = ops.conv(pixels, ops.transpose(kernel, (1, 2, 0, 3)), _PATCH_SIZE, "valid")
        return ops.add(patches, self.bias)


@keras.saving.register_keras_serializable(package="visrel")
class DINOv2(Transformer):
    """Computes the patch tokens after the first `depth` blocks and the final layer norm.

    Call arguments:
        pixels: `(batch_size, height, width, 3)` RGB from 0 to 255.

    Returns:
        `(batch_size, height / 14, width / 14, 384)` float32; the sizes are rounded down.
    """

    source = HubSource("facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056")

    def __init__(self, depth: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.depth = depth

    def build(self, pixels_shape: Shape) -> None:
        patch_dim, token_count = 3 * _PATCH_SIZE**2, 1 + _GRID_SIZE**2
        self.declare(
            "embeddings.patch_embeddings.projection", PatchProjection, patch_dim, _HIDDEN_DIM
        )
        self.declare("embeddings.cls_token", Parameter, (1, _HIDDEN_DIM))
        self.declare("embeddings.position_embeddings", Parameter, (token_count, _HIDDEN_DIM))
        mlp_dims = (_HIDDEN_DIM, 4 * _HIDDEN_DIM, _HIDDEN_DIM)
        for block in self._list_block_names():
            self.declare(
                f"{block}.attention", Attention, _PROJECTION_NAMES, _HIDDEN_DIM, _NUM_HEADS
            )
            self.declare(f"{block}.mlp", MLP, ("fc1", "fc2"), mlp_dims, gelu)
            for branch in (1, 2):
                self.declare(f"{block}.norm{branch}", LayerNorm, _HIDDEN_DIM, _NORM_EPSILON)
                self.declare(f"{block}.layer_scale{branch}.lambda1", Parameter, (_HIDDEN_DIM,))
        self.declare("layernorm", LayerNorm, _HIDDEN_DIM, _NORM_EPSILON)

    def call(self, pixels: Tensor) -> Tensor:
        sublayers = self.parts
        pixels = normalize_pixels(pixels, self.compute_dtype)
        patches = sublayers["embeddings.patch_embeddings.projection"](pixels)
        tokens = self._embed_tokens(patches)
        for block in self._list_block_names():
            normalized = sublayers[f"{block}.norm1"](tokens)
            attention_output = sublayers[f"{block}.attention"](normalized, normalized, normalized)
            tokens += attention_output * sublayers[f"{block}.layer_scale1.lambda1"].value
            mlp_output = sublayers[f"{block}.mlp"](sublayers[f"{block}.norm2"](tokens))
            tokens += mlp_output * sublayers[f"{block}.layer_scale2.lambda1"].value
        feature_maps = ops.reshape(sublayers["layernorm"](tokens[:, 1:]), ops.shape(patches))
        return ops.cast(feature_maps, "float32")

    def compute_output_spec(self, pixels: Tensor) -> keras.KerasTensor:
        """Avoids tracing every block when a functional model is built."""
        batch_size, *image_shape, _ = pixels.shape
        grid_shape = (None if size is None else size // _PATCH_SIZE for size in image_shape)
        return keras.KerasTensor((batch_size, *grid_shape, _HIDDEN_DIM), "float32")

    def _list_block_names(self) -> list[str]:
        return [f"encoder.layer.{index}" for index in range(self.depth)]

    def _embed_tokens(self, patches: Tensor) -> Tensor:
        """Prepends the class token and adds positions: `(batch_size, 1 + num_patches, 384)`."""
        batch_size, row_count, column_count, _ = ops.shape(patches)
        positions = self.parts["embeddings.position_embeddings"].value
        grid = ops.reshape(ops.cast(positions[1:], "float32"), (_GRID_SIZE, _GRID_SIZE, -1))
        grid = ops.einsum("yi,ijc->yjc", _compute_bicubic_weights(_GRID_SIZE, row_count), grid)
        grid = ops.einsum("xj,yjc->yxc", _compute_bicubic_weights(_GRID_SIZE, column_count), grid)
        patch_tokens = ops.reshape(
            patches + ops.cast(grid, patches.dtype), (batch_size, -1, _HIDDEN_DIM)
        )
        class_token = ops.add(self.parts["embeddings.cls_token"].value, positions[0])
        class_tokens = ops.broadcast_to(class_token, (batch_size, 1, _HIDDEN_DIM))
        return ops.concatenate([class_tokens, patch_tokens], axis=1)


def _compute_bicubic_weights(input_size: int, output_size: int | Tensor) -> Tensor:
    """Returns the `(output_size, input_size)` matrix that resizes one axis as PyTorch does.

    TensorFlow's bicubic kernel has the coefficient -0.5, not -0.75, and handles edges differently.
    """
    step = input_size / ops.cast(output_size, "float32")
    centers = (ops.cast(ops.arange(output_size), "float32")[:, None] + 0.5) * step - 0.5
    neighbors = ops.floor(centers) + ops.arange(-1, 3, dtype="float32")
    distances = ops.abs(neighbors - centers)
    inner_weights = (1.25 * distances - 2.25) * distances**2 + 1
    outer_weights = -0.75 * (distances - 1) * (distances - 2) ** 2
    one_hot = ops.one_hot(ops.cast(ops.clip(neighbors, 0, input_size - 1), "int32"), input_size)
    weights = ops.where(distances <= 1, inner_weights, outer_weights)
    return ops.einsum("an,anb->ab", weights, one_hot)
