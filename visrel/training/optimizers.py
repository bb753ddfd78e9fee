"""Optimizers that reproduce the original implementations' updates, and learning rate schedules."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from visrel.layers.core import Tensor
from visrel.options import TrainOptions
from visrel.training.factored_gradients import FactoredGradient, factor_gradient

type _LearningRate = float | keras.optimizers.schedules.LearningRateSchedule
type _GradientPairs = list[tuple[Tensor, tf.Variable]]

_EPSILON = 1e-8


@keras.saving.register_keras_serializable(package="visrel")
class FusedAdam(keras.optimizers.Optimizer):
    """Adam in one pass over each weight, with epsilon added outside the square root.

    With `beta_1=0` and no bias correction it is the RMSprop of Keras 2.
    """

    def __init__(
        self,
        learning_rate: _LearningRate,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = _EPSILON,
        correct_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon
        self.correct_bias = correct_bias

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self._first_moments, self._second_moments = self.add_optimizer_variables(
                variables, ["mean", "square"]
            )

    def update_step(self, gradient: Tensor, variable: tf.Variable, learning_rate: Tensor) -> None:
        index = self._get_variable_index(variable)
        step = tf.cast(self.iterations + 1, tf.float32)
        beta_1_power, beta_2_power = (
            (self.beta_1**step, self.beta_2**step) if self.correct_bias else (0.0, 0.0)
        )
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._first_moments[index].value.handle,
            v=self._second_moments[index].value.handle,
            beta1_power=beta_1_power,
            beta2_power=beta_2_power,
            lr=tf.cast(learning_rate, tf.float32),
            beta1=self.beta_1,
            beta2=self.beta_2,
            # The kernel adds epsilon before bias correction. The paper and PyTorch add it after.
            epsilon=self.epsilon * tf.sqrt(1 - beta_2_power),
            grad=tf.convert_to_tensor(gradient),
        )

    def get_config(self) -> dict[str, Any]:
        names = ("beta_1", "beta_2", "epsilon", "correct_bias")
        return super().get_config() | {name: getattr(self, name) for name in names}


class FusedSGD(keras.optimizers.SGD):
    """SGD with momentum, in one pass over each weight."""

    def add_decay_to_velocity(self, variable: tf.Variable, fraction: Tensor) -> None:
        """Makes the next step subtract `fraction * variable`, as a gradient term would."""
        tf.raw_ops.ResourceApplyGradientDescent(
            var=self._get_velocity_handle(variable), alpha=fraction / self.momentum, delta=variable
        )

    def _get_velocity_handle(self, variable: tf.Variable) -> Tensor:
        return self.momentums[self._get_variable_index(variable)].value.handle

    def update_step(self, gradient: Tensor, variable: tf.Variable, learning_rate: Tensor) -> None:
        tf.raw_ops.ResourceApplyKerasMomentum(
            var=variable.handle,
            accum=self._get_velocity_handle(variable),
            lr=tf.cast(learning_rate, tf.float32),
            grad=gradient,
            momentum=self.momentum,
        )


class _DeferredGradients:
    """The gradients of one step that are computed only at their update, and so one at a time."""

    def __init__(self) -> None:
        self.factors: dict[int, FactoredGradient] = {}
        self._updated_variables: list[tf.Variable] = []

    def compute_gradient(self, index: int, variable: tf.Variable) -> Tensor:
        # A read of a variable runs after its update, which has released the previous gradient.
        reads = [previous.read_value() for previous in self._updated_variables]
        self._updated_variables = [variable]
        with tf.control_dependencies(reads):
            return self.factors.pop(index).compute_product()


class _PyTorchUpdateMixin(keras.optimizers.Optimizer):
    """Adds clipping, weight decay and per-weight learning rates, with PyTorch's semantics.

    Keras would clip each replica's gradient separately, and decouple the decay from the gradient.
    """

    options: TrainOptions

    def apply(self, grads: Sequence[Tensor], trainable_variables: Sequence[keras.Variable]) -> None:
        super().apply([tf.convert_to_tensor(gradient) for gradient in grads], trainable_variables)

    def _all_reduce_sum_gradients(self, grads_and_vars: _GradientPairs) -> _GradientPairs:
        """Clips the result of Keras's all-reduce, so that the norm needs no second all-reduce."""
        summed_pairs = grads_and_vars
        # Even for one replica, an all-reduce would require all gradients at the same time.
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            summed_pairs = super()._all_reduce_sum_gradients(grads_and_vars)
        self._deferred = _DeferredGradients()
        if not (max_norm := self.options.clip_norm):
            return summed_pairs
        dense: dict[int, Tensor] = {}
        factored: dict[int, FactoredGradient] = {}
        for gradient, variable in summed_pairs:
            if factors := factor_gradient(gradient):
                factored[self._get_variable_index(variable)] = factors
            else:
                dense[self._get_variable_index(variable)] = gradient
        squared_norms = [2 * tf.nn.l2_loss(gradient) for gradient in dense.values()]
        squared_norms += [factors.compute_squared_norm() for factors in factored.values()]
        factor = max_norm / tf.maximum(tf.sqrt(tf.add_n(squared_norms)), max_norm)
        # Most steps need no clipping, so `tf.cond` avoids a pass over every gradient.
        clipped = tf.cond(
            factor < 1, lambda: {index: dense[index] * factor for index in dense}, lambda: dense
        )
        self._deferred.factors = {index: factored[index].scale(factor) for index in factored}
        return [
            (clipped.get(self._get_variable_index(variable), gradient), variable)
            for gradient, variable in summed_pairs
        ]

    def update_step(self, gradient: Tensor, variable: tf.Variable, learning_rate: Tensor) -> None:
        index = self._get_variable_index(variable)
        if index in self._deferred.factors:
            gradient = self._deferred.compute_gradient(index, variable)
        name = self._trainable_variables[index].path
        weight_rate = learning_rate * self.options.get_learning_rate_factor(name)
        is_decayed = self.options.has_weight_decay(name)
        if self.options.decoupled_decay and is_decayed:
            fraction = tf.cast(weight_rate * self.options.decoupled_decay, tf.float32)
            tf.raw_ops.ResourceApplyGradientDescent(
                var=variable.handle, alpha=fraction, delta=variable
            )
        decay = self.options.weight_decay * is_decayed
        if decay and isinstance(self, FusedSGD):
            # The in-place update halves the memory traffic.
            self.add_decay_to_velocity(variable, weight_rate * decay)
        elif decay:
            gradient += decay * variable
        super().update_step(gradient, variable, weight_rate)


def build_optimizer(options: TrainOptions, steps_per_epoch: int) -> keras.optimizers.Optimizer:
    learning_rate: _LearningRate = options.learning_rate
    if options.lr_schedule == "cosine":
        learning_rate = keras.optimizers.schedules.CosineDecay(
            learning_rate, options.epochs * steps_per_epoch
        )
    if options.lr_schedule == "steps":
        boundaries = [
            round(fraction * options.epochs * steps_per_epoch) - 1
            for fraction in sorted(options.lr_cuts)
        ]
        rates = [
            learning_rate * options.lr_reduce_rate**reduction_count
            for reduction_count in range(len(boundaries) + 1)
        ]
        learning_rate = keras.optimizers.schedules.PiecewiseConstantDecay(boundaries, rates)
    optimizer_specs: dict[str, tuple[type, dict[str, Any]]] = {
        "rms": (FusedAdam, {"beta_1": 0.0, "beta_2": 0.9, "correct_bias": False}),
        "adam": (FusedAdam, {"epsilon": options.adam_epsilon}),
        "adagrad": (keras.optimizers.Adagrad, {"initial_accumulator_value": 0, "epsilon": 1e-16}),
        "adadelta": (keras.optimizers.Adadelta, {"rho": 0.95, "epsilon": _EPSILON}),
        "sgd": (FusedSGD, {"momentum": 0.9}),
    }
    base_type, settings = optimizer_specs[options.opt]
    optimizer_type = type(
        base_type.__name__, (_PyTorchUpdateMixin, base_type), {"options": options}
    )
    return optimizer_type(learning_rate, **settings)


def compute_plateau_learning_rate(
    learning_rate: float, patience: int, factor: float, losses: Sequence[float]
) -> float:
    """Returns the learning rate after the epochs whose validation losses are `losses`.

    As in Keras 2.0, after `patience` epochs without improvement the rate is multiplied by `factor`
    at every epoch, until the loss improves.
    """
    min_loss, epochs_without_improvement = math.inf, 0
    for loss in losses:
        if loss < min_loss:
            min_loss, epochs_without_improvement = loss, 0
        else:
            learning_rate *= factor if epochs_without_improvement >= patience else 1
            epochs_without_improvement += 1
    return learning_rate
