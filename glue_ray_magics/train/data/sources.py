"""The kinds of input that training reads. Each yields whole batches; `Feed` shares them out."""

from __future__ import annotations

import itertools
import logging
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, Callable, Union

import numpy as np

from glue_ray_magics.keras_state.keras_private import ancestry
from glue_ray_magics.train.data import batches
from glue_ray_magics.train.errors import DataError
from glue_ray_magics.train.keras import tf_private

# A stream is shuffled within a window of this size, which is all of it that rank 0 holds.
WINDOW_BYTES = 64 * 2**20


class OnChief:
    """Stands, on the other ranks, for a Ray dataset that only rank 0 opened."""


class Arrays:
    """Rows in memory, on every rank."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch
        self.rows = batches.count_rows(batch)


class Pipeline:
    """A `tf.data` pipeline that is already batched."""

    def __init__(self, dataset: Any, convert: Callable[[Any], Any] | None = None) -> None:
        import tensorflow as tf

        self._dataset = dataset
        self._convert = convert
        self.is_distributed = isinstance(dataset, tf.distribute.DistributedDataset)
        if self.is_distributed:
            self.length, self.is_own = None, True
            return
        length = int(dataset.cardinality())
        self.is_endless = length == tf.data.INFINITE_CARDINALITY
        self.length = length if length >= 0 else None
        policy = dataset.options().experimental_distribute.auto_shard_policy
        off = tf.data.experimental.AutoShardPolicy.OFF
        self.is_own = policy == off or tf_private.is_sharded_by_hand(dataset)

    is_endless = False

    def read(self, batch_size: int, random: Any) -> Iterator[Any]:
        for element in self._dataset:
            batch = batches.to_numpy(element)
            yield _as_step(batch if self._convert is None else self._convert(batch))

    def read_replicas(self, strategy: Any) -> Iterator[list[Any]]:
        """The batches of a distributed dataset, one for each local replica."""
        for element in self._dataset:
            yield [
                _as_step(batches.to_numpy(e)) for e in strategy.experimental_local_results(element)
            ]


class Batches:
    """A generator, or anything else that yields batches, such as a `keras.utils.Sequence`."""

    def __init__(self, iterable: Any) -> None:
        self._iterable = iterable
        self._is_indexed = bool(ancestry(iterable) & {"Sequence", "PyDataset"})
        try:
            self.length: int | None = len(iterable)
        except (TypeError, NotImplementedError):
            self.length = None

    def read(self, batch_size: int, random: Any) -> Iterator[Any]:
        items = self._by_index(random) if self._is_indexed else self._iterable
        for item in items:
            parts = item if isinstance(item, (tuple, list)) else (item,)
            yield tuple(batches.as_arrays(part) for part in parts if part is not None)

    def _by_index(self, random: Any) -> Iterator[Any]:
        getattr(self._iterable, "on_epoch_begin", lambda: None)()
        order: Any = itertools.count() if self.length is None else range(self.length)
        if random is not None and self.length is not None:
            order = random.permutation(self.length).tolist()
        yield from map(self._iterable.__getitem__, order)
        self._iterable.on_epoch_end()


class RayRows:
    """A Ray dataset, streamed."""

    length = None

    def __init__(self, dataset: Any, convert: Callable[[Mapping[str, Any]], Any]) -> None:
        self._dataset = dataset
        self._convert = convert

    def read(self, batch_size: int, random: Any) -> Iterator[Any]:
        window: list[Any] = []
        size = 0
        for block in self._blocks():
            window.append(block)
            size += sum(array.nbytes for array in batches.leaves(block))
            if random is None or size >= WINDOW_BYTES:
                rest = yield from _in_batches(batches.join(window), batch_size, random)
                window, size = [rest], 0
        if window:
            rest = yield from _in_batches(batches.join(window), batch_size, random)
            if batches.count_rows(rest):
                yield rest

    def _blocks(self) -> Iterator[Any]:
        import ray.data

        logging.getLogger("ray.data").setLevel(logging.ERROR)
        current = getattr(ray.data, "DataContext", ray.data.context.DatasetContext).get_current()
        for context in (current, getattr(self._dataset, "context", current)):
            context.enable_progress_bars = False
            context.print_on_execution_start = False
            context.execution_options.preserve_order = True
        for block in self._dataset.iter_batches(batch_size=None, batch_format="numpy"):
            columns = block if isinstance(block, Mapping) else {"data": block}
            if any(len(values) for values in columns.values()):
                yield self._convert(columns)


Source = Union[Arrays, Pipeline, Batches, RayRows]


def _in_batches(rows: Any, batch_size: int, random: Any) -> Any:
    """Yields the full batches, and returns what is left."""
    count = batches.count_rows(rows)
    order = np.arange(count) if random is None else random.permutation(count)
    full = count - count % batch_size
    for start in range(0, full, batch_size):
        yield batches.take(rows, order[start : start + batch_size])
    return batches.take(rows, order[full:])


def _as_step(batch: Any) -> Any:
    return batch if type(batch) is tuple else (batch,)


def is_tf_dataset(value: Any) -> bool:
    return bool(ancestry(value) & {"DatasetV2", "DistributedDatasetInterface"})


def is_ray_dataset(value: Any) -> bool:
    from_ray = type(value).__module__.startswith("ray.")
    return isinstance(value, OnChief) or (from_ray and hasattr(value, "iter_batches"))


def is_table(value: Any) -> bool:
    return batches.is_frame(value) or hasattr(value, "column_names")


def columns_of(table: Any) -> Any:
    if hasattr(table, "column_names"):
        return {name: table[name] for name in table.column_names}
    return {name: table[name] for name in table.columns} if batches.is_frame(table) else table


def check_batch_size(batch_size: Any) -> None:
    if not isinstance(batch_size, numbers.Integral) or batch_size < 1:
        raise DataError(f"batch_size must be a whole number of at least 1, not {batch_size!r}.")


def source_of(x: Any, y: Any = None, sample_weight: Any = None) -> Source:
    """The source for what a caller gave to `fit`, `evaluate` or `predict`."""
    if x is None:
        raise DataError("No data was given: x is None.")
    if is_ray_dataset(x):
        raise DataError(
            "Say which columns of the Ray dataset to use: "
            'shard(dataset, features=["a", "b"], label="y", batch_size=128).'
        )
    in_memory = isinstance(x, (list, tuple, range, Mapping)) or hasattr(x, "shape")
    if in_memory:
        parts = [x, y, sample_weight]
        while parts[-1] is None:
            parts.pop()
        return Arrays(tuple(map(batches.as_arrays, parts)))
    if y is not None or sample_weight is not None:
        raise DataError(f"A {type(x).__name__} yields its own labels and weights; pass only x.")
    if is_tf_dataset(x):
        return Pipeline(x)
    if not hasattr(x, "__iter__") and not hasattr(x, "__getitem__"):
        raise DataError(
            f"A {type(x).__name__} cannot be trained on. Pass arrays, a DataFrame, a tf.data "
            "pipeline, a generator or shard(...)."
        )
    return Batches(x)
