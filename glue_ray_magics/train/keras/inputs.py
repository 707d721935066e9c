"""TensorFlow's and Keras's own kinds of input, for `train/data` to share out."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from glue_ray_magics.keras_state.keras_private import ancestry, is_tf_dataset
from glue_ray_magics.train.core.rank import Rank
from glue_ray_magics.train.data import batches, sources
from glue_ray_magics.train.data.feed import Layout, Step, layout_of
from glue_ray_magics.train.data.shards import Shard
from glue_ray_magics.train.errors import DataError
from glue_ray_magics.train.keras import tf_private
from glue_ray_magics.train.keras.variables import digest


class Pipeline(sources.Stream):
    """A `tf.data` pipeline that is already batched."""

    def __init__(self, dataset: Any, convert: sources.Convert | None = None) -> None:
        self._dataset = dataset
        self._convert = convert
        length = int(dataset.cardinality())
        self.is_endless = length == tf.data.INFINITE_CARDINALITY
        self.length = length if length >= 0 else None
        self.is_own = is_never_divided(dataset) or bool(tf_private.shards_of(dataset))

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


def is_indexed(data: Any) -> bool:
    return bool(ancestry(data) & {"Sequence", "PyDataset"})


def is_never_divided(dataset: Any) -> bool:
    policy = dataset.options().experimental_distribute.auto_shard_policy
    return bool(policy == tf.data.experimental.AutoShardPolicy.OFF)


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
    return Indexed(data) if is_indexed(data) else None


def source_of(x: Any, y: Any, sample_weight: Any, strategy: Any = None) -> sources.Source:
    """The source for what a caller gave to `fit`, `evaluate` or `predict`."""
    stream = stream_of(x, strategy)
    if stream is None:
        return sources.source_of(x, y, sample_weight)
    sources.refuse_labels(x, y, sample_weight)
    return stream


def shard_of(
    rank: Rank, x: Any, y: Any, weights: Any, batch_size: int | None, strategy: Any = None
) -> Shard:
    if not isinstance(x, Shard):
        return Shard(rank, (), source_of(x, y, weights, strategy), batch_size, None)
    if y is not None or weights is not None:
        raise DataError("shard(...) yields its own labels and weights; pass only x.")
    if None not in (batch_size, x.batch_size) and batch_size != x.batch_size:
        raise DataError(f"batch_size is {x.batch_size} in shard(...) but {batch_size} here.")
    return dataclasses.replace(x, batch_size=x.batch_size or batch_size)


def split(data: Shard, fraction: float, batch_size: int | None) -> tuple[Shard, Shard]:
    """As `validation_split` does."""
    if not isinstance(data.source, sources.Arrays):
        raise DataError("validation_split needs arrays or a DataFrame. Pass validation_data.")
    edge = math.floor(data.source.rows * (1 - fraction))
    if data.source.rows and not 0 < edge < data.source.rows:
        raise DataError(f"validation_split={fraction} cannot split {data.source.rows} rows.")
    head, tail = batches.cut(data.source.batch, [edge, data.source.rows - edge])
    return (
        dataclasses.replace(data, source=sources.Arrays(head)),
        dataclasses.replace(data, source=sources.Arrays(tail), batch_size=batch_size, shuffle=None),
    )


def with_class_weights(step: Step, class_weight: dict[int, float] | None) -> Step:
    if class_weight is None:
        return step

    def weigh(part: Any) -> Any:
        if len(part) < 2 or not isinstance(part[1], np.ndarray):
            raise DataError("class_weight needs labels, for a model with one output.")
        x, y, *given = part
        is_one_hot = y.ndim > 1 and y.shape[-1] > 1
        classes = y.argmax(-1) if is_one_hot else np.round(y[..., 0] if y.ndim > 1 else y)
        weights = np.ones(classes.shape, np.float32)
        for label, weight in class_weight.items():
            weights[classes == label] = weight
        return x, y, weights * given[0].astype(np.float32) if given else weights

    parts = list(map(weigh, step.parts))
    return Step(parts, step.counts, (*step.layout[:2], layout_of(parts[0][2])))


def mention_own_rows(rank: Rank, method: str, x: Any) -> None:
    """For input that differs between ranks, where `Feed` would not say so."""
    if method.endswith("_on_batch"):
        rank.say_once(f"The ranks give {method} different rows, so its batch is all of theirs.")
    elif is_tf_dataset(x) and is_never_divided(x) and not tf_private.shards_of(x):
        rank.say_once(
            "This pipeline has AutoShardPolicy.OFF, so every rank reads all of its own. Unless the "
            f"ranks' pipelines differ, {method} sees each row {rank.size} times: drop that option."
        )


def sample_digest(array: Any) -> bytes:
    """Equal on ranks that hold the same rows, for any kind of array that Keras takes."""
    rows = array.shape[0] or 0
    if batches.special_kind(array) or not rows:
        return str(array.shape).encode()
    sample = np.unique(np.linspace(0, rows - 1, min(rows, 64)).astype(int))
    if hasattr(array, "tocsr"):
        part = array.tocsr()[sample].data
    else:
        part = np.asarray(array.iloc[sample] if hasattr(array, "iloc") else as_array(array)[sample])
    return f"{array.shape} {digest(part)}".encode()


def as_keras_gives(part: tuple[Any, ...]) -> Any:
    """Inputs alone come bare, unless they could be taken for `(x, y)`."""
    return part[0] if len(part) == 1 and not isinstance(part[0], tuple) else part


def as_array(value: Any) -> Any:
    array = np.asarray(value, object if isinstance(value, (str, bytes)) else None)
    return array.astype(object) if array.dtype.kind in "US" else array


def as_tensor(array: Any, spec: Any) -> Any:
    if batches.special_kind(array):
        return array
    return tf.convert_to_tensor(array.astype(spec.dtype.as_numpy_dtype, copy=False), spec.dtype)


def with_floatx(layout: Layout, floatx: str) -> Layout:
    is_float = layout.dtype in ("float16", "float32", "float64") and not layout.kind
    return dataclasses.replace(layout, dtype=floatx) if is_float else layout


def spec_of(layout: Layout) -> Any:
    shape = (None, *layout.shape)
    if layout.kind == "ragged":
        return tf.RaggedTensorSpec(shape, layout.dtype, layout.form)
    return (tf.SparseTensorSpec if layout.kind else tf.TensorSpec)(shape, layout.dtype)


def plain(value: Any) -> Any:
    array = np.asarray(value)
    return array if array.ndim else array.item()


def numbers(logs: dict[str, Any]) -> dict[str, float]:
    """Those of a step's or an epoch's logs that a panel can show."""
    found = {
        name: plain(value) for name, value in logs.items() if not isinstance(value, (list, tuple))
    }
    return {name: value for name, value in found.items() if isinstance(value, (int, float))}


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
