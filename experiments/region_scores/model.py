"""The reasoning modules of `reasoning`, on top of fixed class scores."""

import keras
from keras import ops

from data.sequence import Arrays
from experiments.region_scores.config import Options
from reasoning.knowledge import create_edgeless_priors
from reasoning.layers import Reasoner
from reasoning.model import create_region_inputs
from visrel.layers.core import Packing, Tensor
from visrel.layers.pairs import Pack, Unpack

_SCORE_OFFSET = 1e-3
_FEATURE_SCALE = 4.0


def build_model(options: Options, priors: Arrays | None = None) -> keras.Model:
    """Builds a head like that of `reasoning.model`, whose base classifier has no weights.

    Its input `scores` is `(batch_size, num_boxes, num_classes)` probabilities. They replace both
    the base prediction and the backbone's features.
    """
    inputs = create_region_inputs()
    inputs["scores"] = keras.Input((None, options.num_objects), name="scores")
    valid_mask = inputs["real"] > 0
    scores = Pack()(inputs["scores"], valid_mask)
    # The memories read raw logits, so those of improbable classes must be near 0 and not large
    # negative noise. Their softmax is affine in `scores`, which preserves every ranking.
    base_logits = ops.pad(ops.log1p(scores / _SCORE_OFFSET), [(0, 0), (1, 0)])
    features = _FEATURE_SCALE * scores
    crops = ops.tile(features[:, None, None], (1, options.crop_size, options.crop_size, 1))
    geometry = inputs["boxes"], valid_mask, inputs["grid"]
    if options.isolate:
        geometry = _IsolateRegions()(*geometry)
    reasoner = Reasoner(
        options,
        options.num_objects,
        options.num_objects,
        priors or create_edgeless_priors(options),
        name="reasoner",
    )
    packed_outputs = reasoner(base_logits, features, *geometry, crops=crops)
    outputs = {
        name: Unpack()(rows, valid_mask)
        for name, rows in zip(("logits", "attention", "fused"), packed_outputs, strict=True)
    }
    return keras.Model(inputs, outputs, name="head")


class _IsolateRegions(keras.layers.Layer):
    """Converts the geometry arguments of `Reasoner` to a batch with one image per valid box."""

    def call(self, boxes: Tensor, valid_mask: Tensor, grid: Tensor) -> tuple[Tensor, ...]:
        packing = Packing(valid_mask)
        return (
            packing.pack(boxes)[:, None],
            packing.pack(valid_mask)[:, None],
            ops.take(grid, packing.image_indices, axis=0),
        )
