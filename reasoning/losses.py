"""Classification losses. Labels are `(batch_size, num_boxes)` and start at 1; -1 is padding.

Each loss has shape `(batch_size, num_boxes)`, and is to be averaged over an image's valid boxes.
"""

import functools
from collections.abc import Callable

import keras
from keras import ops

from reasoning.config import Options
from visrel.layers.core import Tensor, compute_cross_entropy


def compute_region_weights(label_probabilities: Tensor, valid_mask: Tensor, beta: float) -> Tensor:
    """Weights regions by `max(1 - label_probabilities, beta)`, which favors hard examples.

    The weights sum to 1 along axis 1, and are 0 where the float `valid_mask` is 0.
    """
    weights = ops.stop_gradient(ops.maximum(1 - label_probabilities, beta)) * valid_mask
    return weights / ops.maximum(ops.sum(weights, axis=1, keepdims=True), 1e-12)


@keras.saving.register_keras_serializable(package="reasoning")
def compute_iteration_loss(options: Options, labels: Tensor, logits: Tensor) -> Tensor:
    """Adds the cross-entropies of the base prediction and of the iterations.

    An iteration's region weights come from the previous prediction of the same module.
    """
    losses = compute_cross_entropy(labels[..., None], logits)
    module_count = len(options.module_names)
    if not module_count:
        return losses[..., 0]
    valid_mask = ops.cast(labels >= 0, "float32")[..., None]
    prediction_count = len(options.prediction_names)
    previous_indices = [max(index - module_count, 0) for index in range(1, prediction_count)]
    previous_probabilities = ops.exp(-ops.take(losses, previous_indices, axis=2))
    weights = compute_region_weights(previous_probabilities, valid_mask, options.beta)
    weighted_losses = losses[..., 1:] * weights * ops.sum(valid_mask, axis=1, keepdims=True)
    # The released code averages over the iterations, and the paper sums.
    reduce_losses = ops.mean if options.is_released_form else ops.sum
    return losses[..., 0] + options.memory_weight * reduce_losses(weighted_losses, axis=2)


@keras.saving.register_keras_serializable(package="reasoning")
def compute_fused_loss(options: Options, labels: Tensor, logits: Tensor) -> Tensor:
    return options.fused_weight * compute_cross_entropy(labels, logits)


def build_losses(options: Options) -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
    """Returns the loss function of each trained model output, by output name."""
    if options.open_vocabulary:
        return {"fused": compute_cross_entropy}
    losses: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "logits": functools.partial(compute_iteration_loss, options)
    }
    if options.module_names and options.attention:
        losses["fused"] = functools.partial(compute_fused_loss, options)
    return losses
