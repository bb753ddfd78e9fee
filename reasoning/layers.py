"""Layers that crop regions, run the reasoning iterations, and fuse all predictions."""

import base64
import io
from types import SimpleNamespace
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from data.sequence import Arrays
from reasoning.config import Options
from reasoning.global_module import GlobalModule, compute_region_edges
from reasoning.local_module import LocalModule
from reasoning.module import create_normal_initializer
from reasoning.regions import Regions
from reasoning.votes import compute_votes
from visrel.layers.core import Tensor
from visrel.stored_options import decode_options, encode_options

_PRIOR_NAMES = "class_vectors", "edge_kinds", "edges", "edge_weights", "lifts"


class _OptionsLayer(keras.layers.Layer):
    """A layer that saves its `options` in its config."""

    def __init__(self, options: Options, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.options = options

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"options": encode_options(self.options)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config | {"options": decode_options(config["options"])})


@keras.saving.register_keras_serializable(package="reasoning")
class CropRegions(_OptionsLayer):
    """Returns `(num_regions, crop_size, crop_size, channels)`; see `Reasoner` for the arguments."""

    def call(self, feature_maps: Tensor, boxes: Tensor, valid_mask: Tensor, grid: Tensor) -> Tensor:
        cell_boxes = boxes / self.options.feature_layer.stride
        regions = Regions(cell_boxes, valid_mask, grid, self.options.crop_size, fractional=False)
        return regions.crop_features(feature_maps)


@keras.saving.register_keras_serializable(package="reasoning")
class Reasoner(_OptionsLayer):
    """Refines the base prediction. No gradient flows through a memory to the layer's inputs.

    `num_regions` counts the valid boxes of the batch.

    Call arguments:
        base_logits, pooled: `(num_regions, 1 + num_classes)` and `(num_regions, pooled_dim)`.
        boxes: `(batch_size, num_boxes, 4)` in the resized image's pixels.
        valid_mask: `(batch_size, num_boxes)` booleans; False marks padding.
        grid: `(batch_size, 2)` height and width of each image's feature map.
        crops: `(num_regions, crop_size, crop_size, crop_channels)`, for the local module.

    Returns:
        logits: `(num_regions, num_predictions, 1 + num_classes)`; see `Options.prediction_names`.
        attention: `(num_regions, num_predictions)`.
        fused: `(num_regions, 1 + num_classes)` logits.
    """

    def __init__(
        self, options: Options, pooled_dim: int, crop_channels: int, priors: Arrays, **kwargs: Any
    ) -> None:
        super().__init__(options, **kwargs | {"autocast": False})
        self._input_dims = pooled_dim, crop_channels
        # Keras would track the entries of a dict as if they were weights.
        self._priors = SimpleNamespace(
            **{name: priors[name] for name in _PRIOR_NAMES if name in priors}
        )
        has_cross_feed = options.form == "full" and options.cross_feed and options.rounds != 1
        cross_dim = options.fc_dim + (options.graph_dim or 0) if has_cross_feed else 0
        self._lifts = priors.get("lifts")
        self.local_module = self.global_module = self.base_confidence = None
        if "local" in options.module_names:
            self.local_module = LocalModule(
                options, crop_channels, cross_dim, name="local", dtype=self.dtype_policy
            )
        if "global" in options.module_names:
            self.global_module = GlobalModule(
                options, pooled_dim, cross_dim, priors, name="global", dtype=self.dtype_policy
            )
        if options.attention and not options.is_released_form:
            self.base_confidence = keras.layers.Dense(
                1, None, False, create_normal_initializer(), name="base_confidence"
            )
            self.base_confidence.build((None, pooled_dim))
        self.built = True

    def get_config(self) -> dict[str, Any]:
        pooled_dim, crop_channels = self._input_dims
        buffer = io.BytesIO()
        np.savez_compressed(buffer, allow_pickle=False, **vars(self._priors))
        return super().get_config() | {
            "pooled_dim": pooled_dim,
            "crop_channels": crop_channels,
            "priors": base64.b64encode(buffer.getvalue()).decode(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        priors = np.load(io.BytesIO(base64.b64decode(config["priors"])), allow_pickle=False)
        return super().from_config(config | {"priors": dict(priors)})

    def call(
        self,
        base_logits: Tensor,
        pooled: Tensor,
        boxes: Tensor,
        valid_mask: Tensor,
        grid: Tensor,
        crops: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        options, local_module, global_module = self.options, self.local_module, self.global_module
        is_released = options.is_released_form
        cell_boxes = boxes / options.feature_layer.stride
        regions = Regions(cell_boxes, valid_mask, grid, options.crop_size, not is_released)
        packing = regions.packing
        pooled = ops.stop_gradient(pooled)
        all_logits, confidences = [base_logits], [ops.zeros_like(base_logits[:, :1])]
        if self.base_confidence:
            confidences = [self.base_confidence(pooled)]
        if local_module:
            spatial_memory = initial_spatial_memory = local_module.create_initial_memory(regions)
            encode_context = local_module.create_context_encoder()
            local_inputs = local_module.fuse_features(ops.stop_gradient(crops))
        if global_module:
            global_inputs = global_module.fuse_features(pooled)
            graph_memory = initial_graph_memory = ops.zeros_like(global_inputs)
            edges = compute_region_edges(boxes, valid_mask, options.bandwidth)

        cross_features = None
        for iteration in range(1, (options.rounds or 0) + 1):
            # Each module's input is its own previous prediction.
            previous_logits = list(map(ops.stop_gradient, all_logits[-len(options.module_names) :]))
            module_features = []
            if local_module:
                if not options.spatial_memory:
                    spatial_memory = initial_spatial_memory
                spatial_memory = local_module.update_memory(
                    spatial_memory, regions, local_inputs, previous_logits[0], cross_features
                )
                context = local_module.read_context(spatial_memory, regions)
                if is_released and options.attention and iteration == 1:
                    # The base confidence comes from the initial memory. Encoding both contexts
                    # in one batch saves a pass over the largest kernel.
                    initial_context = local_module.read_context(initial_spatial_memory, regions)
                    contexts = ops.concatenate([context, initial_context])
                    features, initial_features = ops.split(encode_context(contexts), 2)
                    confidences = [local_module.apply_readout(initial_features)[1]]
                else:
                    features = encode_context(context)
                module_features.append((local_module, features))
            if global_module:
                if not options.graph_memory:
                    graph_memory = initial_graph_memory
                graph_memory = global_module.update_memory(
                    graph_memory, global_inputs, previous_logits[-1], cross_features
                )
                features = global_module.propagate_messages(
                    graph_memory, previous_logits[-1], edges, packing
                )
                module_features.append((global_module, features))
            for module, features in module_features:
                logits, confidence = module.apply_readout(features)
                if module is global_module and self._lifts is not None:
                    voter_logits = packing.unpack(previous_logits[-1])
                    votes = compute_votes(self._lifts, boxes, valid_mask, voter_logits)
                    logits += options.votes * packing.pack(votes)
                if options.residual:
                    logits += ops.stop_gradient(base_logits)
                all_logits.append(logits)
                confidences.append(confidence)
            cross_features = ops.concatenate([features for _, features in module_features], axis=1)

        confidence = ops.concatenate(confidences, axis=1)
        # The base prediction converges first, and a softmax that saturates on it has no gradient.
        # The paper does not specify these scalars. With arcsinh, no weight decays exponentially.
        attention = ops.softmax(confidence if is_released else -ops.arcsinh(confidence))
        stacked_logits = ops.stack(all_logits, axis=1)
        fused_logits = ops.sum(attention[..., None] * ops.stop_gradient(stacked_logits), 1)
        return stacked_logits, attention, fused_logits

    def compute_output_spec(
        self, base_logits: Tensor, *_: Tensor, **__: Tensor
    ) -> tuple[keras.KerasTensor, ...]:
        prediction_count, class_count = len(self.options.prediction_names), base_logits.shape[-1]
        shapes = (prediction_count, class_count), (prediction_count,), (class_count,)
        return tuple(keras.KerasTensor((None, *shape)) for shape in shapes)
