"""The class of the model that a package's `build_model` returns.

`visrel.training.registration` imports this module during any other import of Keras, so it must not
import TensorFlow or another module of this project at the top level.
"""

from collections.abc import Callable
from typing import Any, Self

import keras

type _Function = Callable[[Any], dict[str, Any]]


@keras.saving.register_keras_serializable(package="visrel")
class PaddedBatchModel(keras.Model):
    """A functional model whose `fit` and `evaluate` match `train` on a `build_sequence`."""

    train_function: Any
    test_function: Any

    def compile(self, *args: Any, jit_compile: bool | str = False, **kwargs: Any) -> None:
        """Disables XLA by default, which would recompile for each new number of boxes."""
        super().compile(*args, jit_compile=jit_compile, **kwargs)
        # Keras weights each step's loss by its padded size, which varies with the replica count.
        tracker = next(metric for metric in self.metrics if metric.name == "loss")
        update_state = tracker.update_state
        tracker.update_state = lambda values, sample_weight=None: update_state(values)

    def fit(self, x: Any = None, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        if "validation_data" in kwargs:
            kwargs["validation_data"] = self._convert_sequence(kwargs["validation_data"])
        if (batches := self._convert_sequence(x)) is not x:
            # The sequence shuffles its own items, by the index of the epoch.
            set_epoch = keras.callbacks.LambdaCallback(
                on_epoch_begin=lambda epoch, _: x.set_epoch(epoch)
            )
            kwargs |= {"shuffle": False, "callbacks": [set_epoch, *(kwargs.get("callbacks") or ())]}
        return super().fit(batches, *args, **kwargs)

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().evaluate(self._convert_sequence(x), *args, **kwargs)

    def make_train_function(self, force: bool = False) -> None:
        if force or self.train_function is None:
            super().make_train_function(force)
            self.train_function = self._trace_once(self.train_step, self.train_function)

    def make_test_function(self, force: bool = False) -> None:
        if force or self.test_function is None:
            super().make_test_function(force)
            self.test_function = self._trace_once(self.test_step, self.test_function)

    def _trace_once(self, run_step: _Function, default_function: _Function) -> _Function:
        """Reads each batch inside the graph. Keras retraces whenever an axis changes length."""
        import tensorflow as tf

        if self.run_eagerly or self.jit_compile or self.steps_per_execution > 1:
            return default_function
        strategy = self.distribute_strategy

        @tf.function(autograph=False)
        def run_next_step(batches: Any) -> dict[str, Any]:
            logs = strategy.run(run_step, (next(batches),))
            return {name: strategy.reduce("MEAN", value, None) for name, value in logs.items()}

        def dispatch_step(batches: Any) -> dict[str, Any]:
            # `train_on_batch` passes a Python generator.
            is_dataset = isinstance(batches, (tf.data.Iterator, tf.distribute.DistributedIterator))
            return (run_next_step if is_dataset else default_function)(batches)

        return dispatch_step

    def _convert_sequence(self, batches: object) -> object:
        """Returns the dataset of an `EpochSequence`, padded for the replicas, or else `batches`."""
        from data.sequence import EpochSequence

        if not isinstance(batches, EpochSequence):
            return batches
        batches.replica_count = self.distribute_strategy.num_replicas_in_sync
        return batches.to_dataset()

    def get_config(self) -> dict[str, Any]:
        # A layer's config does not record which of its own sublayers are frozen.
        indices = [index for index, weight in enumerate(self.weights) if not weight.trainable]
        return super().get_config() | {"frozen_weights": indices}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        from visrel.training.registration import import_layer_modules

        import_layer_modules()
        config = dict(config)
        frozen_indices = config.pop("frozen_weights")
        model = super().from_config(config, custom_objects)
        weights = model.weights
        for index in frozen_indices:
            weights[index].trainable = False
        return model

    def get_compile_config(self) -> dict[str, Any]:
        config = super().get_compile_config()
        if spec := config and getattr(self.optimizer, "spec", None):
            config["optimizer"] = keras.saving.serialize_keras_object(spec)
        return config

    def compile_from_config(self, config: dict[str, Any]) -> None:
        if config:
            self.compile(**keras.saving.deserialize_keras_object(config))
            self.optimizer.build(self.trainable_variables)
