"""A small network that scores whether a pair of boxes is related at all. It is not in the paper.

A predicate network that trains only on annotated pairs never sees an unrelated one, so it gives
every pair some confident predicate.
"""

import keras
from keras import layers, ops

from dsr.layers import SpatialCue
from visrel.layers.core import Tensor
from visrel.layers.pairs import PairEndpoints, Unpack

MAX_UNANNOTATED_PAIRS = 60

_HIDDEN_DIM = 64


def apply_relatedness_network(inputs: dict[str, Tensor]) -> Tensor:
    """Returns `(batch_size, num_candidates, 1)` logits for `inputs["candidate_pairs"]`."""
    pairs = inputs["candidate_pairs"]

    def create_dense(name: str, units: int = _HIDDEN_DIM) -> layers.Dense:
        # A fixed seed leaves the initial weights of the predicate network unaffected.
        initializer = keras.initializers.GlorotUniform(seed=0)
        return layers.Dense(units, kernel_initializer=initializer, name=f"relatedness_{name}")

    cues = [create_dense("location")(SpatialCue(3)(inputs["boxes"], pairs, inputs["size"]))]
    if "vectors" in inputs:
        cues.append(PairEndpoints()(create_dense("semantic")(inputs["vectors"]), pairs))
    hidden = ops.relu(create_dense("fusion")(ops.relu(ops.concatenate(cues, axis=1))))
    return Unpack()(create_dense("score", 1)(hidden), pairs[:, :, 0] >= 0)
