"""TensorFlow's and Keras's own kinds of input, for `train/data` to share out."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from glue_ray_magics.keras_state.keras_private import ancestry, is_tf_dataset
from glue_ray_magics.train.data import batches, sources
from glue_ray_magics.train.errors import DataError
from glue_ray_magics.train.keras import tf_private


class Pipeline(sources.Stream):
    """A `tf.data` pipeline that is already batched."""

    def __init__(self, dataset: Any, convert: sources.Convert | None = None) -> None:
        self._dataset = dataset
        self._convert = convert
        length = int(dataset.cardinality())
        self.is_endless = length == tf.data.INFINITE_CARDINALITY
        self.length = length if length >= 0 else None
        policy = dataset.options().experimental_distribute.auto_shard_policy
        off = tf.data.experimental.AutoShardPolicy.OFF
        self.is_own = policy == off or tf_private.is_sharded_by_hand(dataset)

    def read(self, batch_size: int, random: Any) -> Iterator[Any]:
        for element in self._dataset:
            batch = batches.to_numpy(element)
            yield _as_step(batch if self._convert is None else self._convert(batch))


class DistributedPipeline(sources.Divided):
    """A dataset that a strategy has already divided among its replicas."""

    def __init__(self, dataset: Any, strategy: Any) -> None:
        self._dataset = dataset
        self._strategy = strategy

    def read_parts(self) -> Iterator[list[Any]]:
        for element in self._dataset:
            parts = self._strategy.experimental_local_results(element)
            yield [_as_step(batches.to_numpy(part)) for part in parts]


class Indexed(sources.Batches):
    """A `keras.utils.Sequence` or `PyDataset`."""

    def _items(self, random: Any) -> Iterator[Any]:
        getattr(self._iterable, "on_epoch_begin", lambda: None)()
        order: Any = itertools.count() if self.length is None else range(self.length)
        if random is not None and self.length is not None:
            order = random.permutation(self.length).tolist()
        yield from map(self._iterable.__getitem__, order)
        self._iterable.on_epoch_end()


def _as_step(batch: Any) -> Any:
    return batch if type(batch) is tuple else (batch,)


def stream_of(
    data: Any,
    strategy: Any,
    batch_size: int | None = None,
    convert: sources.Convert | None = None,
) -> sources.Source | None:
    """The source for data of the kinds above, else None. `batch_size` batches a pipeline."""
    if isinstance(data, tf.distribute.DistributedDataset):
        return DistributedPipeline(data, strategy)
    if is_tf_dataset(data):
        return Pipeline(data if batch_size is None else data.batch(batch_size), convert)
    return Indexed(data) if ancestry(data) & {"Sequence", "PyDataset"} else None


def source_of(x: Any, y: Any, sample_weight: Any, strategy: Any = None) -> sources.Source:
    """The source for what a caller gave to `fit`, `evaluate` or `predict`."""
    stream = stream_of(x, strategy)
    if stream is None:
        return sources.source_of(x, y, sample_weight)
    sources.refuse_labels(x, y, sample_weight)
    return stream


class _Ragged(batches.SpecialArrays):
    """`tf.RaggedTensor`."""

    def form_of(self, array: Any) -> int:
        return int(array.ragged_rank)

    def holds(self, value: Any) -> bool:
        return isinstance(value, tf.RaggedTensor)

    def rows(self, array: Any) -> int:
        return int(array.nrows())

    def take(self, array: Any, positions: Any) -> Any:
        return tf.gather(array, positions)

    def join(self, arrays: list[Any]) -> Any:
        return tf.concat(arrays, 0)

    def from_dense(self, array: Any, form: int) -> Any:
        return tf.RaggedTensor.from_tensor(array, ragged_rank=form)


class _Sparse(batches.SpecialArrays):
    """`tf.SparseTensor`."""

    def holds(self, value: Any) -> bool:
        return isinstance(value, tf.SparseTensor)

    def rows(self, array: Any) -> int:
        return int(array.dense_shape[0])

    def take(self, array: Any, positions: Any) -> Any:
        first, count = (int(positions[0]) if len(positions) else 0), len(positions)
        if not np.array_equal(positions, np.arange(first, first + count)):
            raise DataError(
                "A sparse tensor cannot be shuffled. Pass shuffle=False, or use tf.data."
            )
        start = [first] + [0] * (len(array.dense_shape) - 1)
        return tf.sparse.slice(array, start, [count, *array.dense_shape[1:]])

    def join(self, arrays: list[Any]) -> Any:
        return tf.sparse.concat(0, arrays)

    def from_dense(self, array: Any, form: int) -> Any:
        return tf.sparse.from_dense(array)


SPECIAL_ARRAYS = {"ragged": _Ragged(), "sparse": _Sparse()}
