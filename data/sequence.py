"""The `keras.utils.Sequence` that supplies batches to `fit`."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops import multi_device_iterator_ops

Arrays = dict[str, np.ndarray]
EpochBatches = Sequence[Sequence[Any]]

_PREFETCHED_BATCH_COUNT = 4


def _disable_autotuning(dataset: tf.data.Dataset) -> tf.data.Dataset:
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


@functools.cache
def _disable_device_autotuning() -> None:
    """A strategy adds a pipeline for each device, whose options no public interface can set.

    Such a pipeline is only a buffer of fixed size, so no user of TensorFlow loses any tuning.
    """
    create_dataset = multi_device_iterator_ops._create_device_dataset
    multi_device_iterator_ops._create_device_dataset = lambda *arguments: _disable_autotuning(
        create_dataset(*arguments)
    )


class Example(NamedTuple):
    """The inputs, targets and loss weights of one image.

    Attributes:
        fixed_inputs: inputs of one fixed shape, such as the image.
        row_inputs: inputs of shape `(num_rows, ...)`, where a row is a box, pair or query.
            Signed integers are padded with -1, and other types with 0.
        targets: `(num_rows, ...)` targets for each model output.
        weights: `(num_rows,)` relative loss weights for each model output.
        spatial_inputs: inputs of variable height and width, such as an image that keeps its
            aspect ratio. They are padded with -1, which the backbones mask.
    """

    fixed_inputs: Arrays
    row_inputs: Arrays
    targets: Arrays
    weights: Arrays
    spatial_inputs: Arrays = {}  # noqa: RUF012  The default is never mutated.


class BatchSequence(keras.utils.Sequence):
    """Padded `(inputs, targets, weights)` batches of several epochs, with one example per image.

    Each output's weights sum to 1 over the batch and are 0 on padding. A summed loss is therefore
    the same weighted mean on any number of replicas. A batch depends only on the seed, the epoch
    and the step, so a resumed run receives the same batches as an uninterrupted run.

    Args:
        sample_batches: partitions the items of one epoch into a constant number of batches.
        load_example: converts one item to an `Example`.
        replica_count: the batch axis is padded to a multiple of this.
        epochs: the epoch indices to concatenate, so that the input pipeline starts only once.

    Attributes:
        steps_per_epoch: the number of batches in one epoch, to pass to `fit`.
    """

    def __init__(
        self,
        sample_batches: Callable[[np.random.Generator], EpochBatches],
        load_example: Callable[[Any, np.random.Generator], Example],
        seed: int = 0,
        replica_count: int = 1,
        epochs: Sequence[int] = (0,),
    ) -> None:
        super().__init__()
        self._get_epoch_batches = functools.lru_cache(1)(
            lambda epoch: sample_batches(np.random.default_rng([seed, epoch]))
        )
        self._load_example = load_example
        self._seed = seed
        self.replica_count = replica_count
        self._epochs = epochs
        self.steps_per_epoch = len(self._get_epoch_batches(0))

    def __len__(self) -> int:
        return self.steps_per_epoch * len(self._epochs)

    def to_dataset(self) -> tf.data.Dataset:
        """Returns the pipeline that `fit` would build from this sequence, without autotuning.

        An autotuned iterator cannot be destroyed until its tuning thread wakes, which delays the
        end of `fit`, and of each of its epochs, by up to a minute.
        """

        def infer_spec(*arrays: np.ndarray) -> tf.TensorSpec:
            first, *others = (tf.TensorSpec((None, *a.shape[1:]), a.dtype) for a in arrays)
            return first.most_specific_common_supertype(others)

        def generate_batches() -> Iterator[tuple[Arrays, Arrays, Arrays]]:
            return map(self.__getitem__, range(len(self)))

        specs = tf.nest.map_structure(infer_spec, *itertools.islice(generate_batches(), 2))
        _disable_device_autotuning()
        dataset = tf.data.Dataset.from_generator(generate_batches, output_signature=specs)
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(len(self)))
        return _disable_autotuning(dataset.prefetch(_PREFETCHED_BATCH_COUNT))

    def _get_parity(self, epoch: int, step: int) -> int | None:
        # Keras treats an axis as static if its length is equal in the first two batches. An even
        # length in one and an odd length in the other keep it dynamic, for any initial epoch.
        if self.steps_per_epoch == 1:
            return epoch % 2
        return step if step < 2 else None

    def __getitem__(self, index: int) -> tuple[Arrays, Arrays, Arrays]:
        epoch, step = self._epochs[index // self.steps_per_epoch], index % self.steps_per_epoch
        parity = self._get_parity(epoch, step)
        rng = np.random.default_rng([self._seed, epoch, step + 1])
        examples = [self._load_example(item, rng) for item in self._get_epoch_batches(epoch)[step]]
        batch_size = -(-len(examples) // self.replica_count) * self.replica_count
        fixed_inputs, row_inputs, targets, weights, spatial_inputs = zip(*examples, strict=True)
        padded_weights = stack_with_padding(weights, batch_size, parity)
        return (
            stack_with_padding(fixed_inputs, batch_size)
            | stack_with_padding(row_inputs, batch_size, parity)
            | stack_with_padding(spatial_inputs, batch_size, parity, ragged_axis_count=2),
            stack_with_padding(targets, batch_size, parity),
            {key: weight / (weight.sum() or 1) for key, weight in padded_weights.items()},
        )


class EpochSequence(BatchSequence):
    """The batches of one epoch. With `reshuffle`, it moves to the next epoch when one ends."""

    def __init__(
        self,
        sample_batches: Callable[[np.random.Generator], EpochBatches],
        load_example: Callable[[Any, np.random.Generator], Example],
        seed: int = 0,
        replica_count: int = 1,
        reshuffle: bool = True,
    ) -> None:
        super().__init__(sample_batches, load_example, seed, replica_count)
        self._reshuffle = reshuffle

    def _get_parity(self, epoch: int, step: int) -> int | None:
        # Keras takes the shapes of a single batch as static, so they must not alternate.
        return super()._get_parity(0, step)

    def set_epoch(self, epoch: int) -> None:
        if self._reshuffle:
            self._epochs = (epoch,)

    def on_epoch_end(self) -> None:
        self.set_epoch(self._epochs[0] + 1)


def stack_with_padding(
    records: Sequence[Arrays],
    batch_size: int = 0,
    parity: int | None = None,
    ragged_axis_count: int = 1,
) -> Arrays:
    """Stacks the arrays of each key on a new batch axis of at least `batch_size` entries.

    The first `ragged_axis_count` axes are padded to their maximum length, which is at least 1.
    If `parity` is 0 or 1, that length is rounded up to an even or an odd number, respectively.
    Signed integers and float images are padded with -1, and other arrays with 0.
    """
    stacked = {}
    for key, first_array in records[0].items():
        ragged_shapes = [record[key].shape[:ragged_axis_count] for record in records]
        lengths = np.max(ragged_shapes, 0).clip(min=1)
        if parity is not None:
            lengths += lengths % 2 != parity
        shape = max(batch_size, len(records)), *lengths, *first_array.shape[ragged_axis_count:]
        signed_kinds = "if" if ragged_axis_count == 2 else "i"
        padding_value = -1 if first_array.dtype.kind in signed_kinds else 0
        stacked[key] = np.full(shape, padding_value, first_array.dtype)
        for padded_array, record in zip(stacked[key], records, strict=False):
            padded_array[tuple(map(slice, record[key].shape))] = record[key]
    return stacked


def create_batch_sampler(
    items: Sequence[int], batch_size: int, shuffle: bool = True
) -> Callable[[np.random.Generator], EpochBatches]:
    """Returns a function that partitions `items` into batches. The last batch may be smaller."""

    def sample_batches(rng: np.random.Generator) -> EpochBatches:
        order = rng.permutation(items).tolist() if shuffle else items
        return list(itertools.batched(order, batch_size, strict=False))

    return sample_batches
