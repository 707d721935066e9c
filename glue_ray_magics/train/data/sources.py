"""The kinds of input that training reads. Each yields whole batches; `Feed` shares them out."""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, Callable, Union

from glue_ray_magics.train.data import batches
from glue_ray_magics.train.data.blocks import RayRows
from glue_ray_magics.train.errors import DataError

# Turns named columns into a batch: `(x,)`, `(x, y)` or `(x, y, weights)`.
Convert = Callable[[Mapping[str, Any]], Any]


class Arrays:
    """Rows in memory, on every rank."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch
        self.rows = batches.count_rows(batch)


class Stream(ABC):
    """Batches that come one after another. Rank 0 reads them, unless each rank has its own."""

    length: int | None = None
    is_endless = False
    is_own = False

    @abstractmethod
    def read(self, batch_size: int, random: Any) -> Iterator[Any]:
        """One pass. `random` is a NumPy generator if the rows are to be shuffled."""


class Divided(ABC):
    """Batches that a framework has already divided among the ranks' devices."""

    length = None
    is_own = True

    @abstractmethod
    def read_parts(self) -> Iterator[list[Any]]:
        """One pass: for each step, a batch for each of this rank's devices."""


class Batches(Stream):
    """A generator, or anything else that yields batches."""

    def __init__(self, iterable: Any) -> None:
        self._iterable = iterable
        try:
            self.length = len(iterable)
        except (TypeError, NotImplementedError):
            self.length = None

    def read(self, batch_size: int, random: Any) -> Iterator[Any]:
        for item in self._items(random):
            parts = item if isinstance(item, (tuple, list)) else (item,)
            yield tuple(batches.as_arrays(part) for part in parts if part is not None)

    def _items(self, random: Any) -> Iterator[Any]:
        # Not `yield from`, which would close a generator that a later pass goes on with.
        return (item for item in self._iterable)


Source = Union[Arrays, Stream, Divided, RayRows]


def is_ray_dataset(value: Any) -> bool:
    return type(value).__module__.startswith("ray.") and hasattr(value, "iter_batches")


def is_table(value: Any) -> bool:
    return batches.is_frame(value) or hasattr(value, "column_names")


def columns_of(table: Any) -> Any:
    if hasattr(table, "column_names"):
        return {name: table[name] for name in table.column_names}
    return {name: table[name] for name in table.columns} if batches.is_frame(table) else table


def check_batch_size(batch_size: Any) -> None:
    if not isinstance(batch_size, numbers.Integral) or batch_size < 1:
        raise DataError(f"batch_size must be a whole number of at least 1, not {batch_size!r}.")


def refuse_labels(stream: Any, y: Any, sample_weight: Any) -> None:
    if y is not None or sample_weight is not None:
        kind = type(stream).__name__
        raise DataError(f"A {kind} yields its own labels and weights; pass only x.")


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
    refuse_labels(x, y, sample_weight)
    if not hasattr(x, "__iter__") and not hasattr(x, "__getitem__"):
        raise DataError(
            f"A {type(x).__name__} cannot be trained on. Pass arrays, a DataFrame, a "
            "pipeline, a generator or shard(...)."
        )
    return Batches(x)
