"""Batches: arrays or tensors with rows along the first axis, nested in tuples and dictionaries."""

from __future__ import annotations

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Callable

import numpy as np

from glue_ray_magics.train.errors import DataError

NO_BATCH_AXIS = "The data has no batch axis. Give a pipeline a .batch(N) step."


class SpecialArrays(ABC):
    """How to cut and join a framework's arrays that NumPy cannot hold, such as ragged ones."""

    @abstractmethod
    def holds(self, value: Any) -> bool: ...

    @abstractmethod
    def rows(self, array: Any) -> int: ...

    @abstractmethod
    def take(self, array: Any, positions: Any) -> Any: ...

    @abstractmethod
    def join(self, arrays: list[Any]) -> Any: ...

    @abstractmethod
    def from_dense(self, array: Any, form: int) -> Any: ...

    def form_of(self, array: Any) -> int:
        """What `from_dense` must know to make another array like this one."""
        return 0


# By name. A framework adds its own as it starts.
SPECIAL_ARRAYS: dict[str, SpecialArrays] = {}


def each(change: Callable[..., Any], batch: Any, *others: Any) -> Any:
    """`change` applied to every array of `batch`, with its counterparts in `others`."""
    if batch is None:
        return None
    if isinstance(batch, Mapping):
        return {key: each(change, batch[key], *(other[key] for other in others)) for key in batch}
    if isinstance(batch, tuple):
        parts = [each(change, *items) for items in zip(batch, *others)]
        return type(batch)(*parts) if hasattr(batch, "_fields") else tuple(parts)
    return change(batch, *others)


def leaves(batch: Any) -> list[Any]:
    found: list[Any] = []
    each(found.append, batch)
    return found


def is_frame(value: Any) -> bool:
    return hasattr(value, "iloc") and hasattr(value, "columns")


def special_kind(value: Any) -> str:
    """The key in `SPECIAL_ARRAYS`; empty for an ordinary array."""
    return next((name for name, kind in SPECIAL_ARRAYS.items() if kind.holds(value)), "")


def as_arrays(data: Any) -> Any:
    """What `fit` takes as `x` or `y`, as a batch. A list of arrays means several inputs."""
    if data is None or special_kind(data):
        return data
    if hasattr(data, "tocsr"):
        return data.tocsr()
    if isinstance(data, Mapping):
        return {key: as_arrays(value) for key, value in data.items()}
    if isinstance(data, (list, tuple)) and data and all(map(_is_whole_input, data)):
        parts = [as_arrays(part) for part in data]
        return type(data)(*parts) if hasattr(data, "_fields") else tuple(parts)
    if isinstance(data, tuple) and data and all(isinstance(part, list) for part in data):
        return tuple(map(as_arrays, data))
    if is_frame(data):
        return side_by_side([column(data[name], name) for name in data.columns])
    return column(data, getattr(data, "name", None) if hasattr(data, "iloc") else None)


def _is_whole_input(part: Any) -> bool:
    return part is None or isinstance(part, (Mapping, tuple)) or len(getattr(part, "shape", ())) > 0


def column(values: Any, name: Any) -> Any:
    """One array of numbers or text. Rows that are lists become a further axis."""
    array = np.asarray(values)
    if array.dtype.kind in "US":
        return array.astype(object)
    what = "The data" if name is None else f"The column {name!r}"
    if array.dtype.kind in "mM":
        raise DataError(f"{what} holds dates or durations. Convert them to numbers.")
    if array.dtype != object or not array.size or isinstance(array.flat[0], (str, bytes)):
        return array
    try:
        array = np.array(array.tolist())
        return array.astype(np.float32) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise DataError(
            f"{what} has missing values, or rows of different shapes ({error}). Fill or pad them."
        ) from None


def side_by_side(columns: Sequence[Any]) -> Any:
    """Columns as one matrix."""
    flat = [array.reshape(len(array), int(np.prod(array.shape[1:]))) for array in columns]
    return np.concatenate(flat, axis=1)


def count_rows(batch: Any) -> int:
    counts = [_rows(array) for array in leaves(batch)]
    if len(set(counts)) != 1:
        raise DataError(
            f"Inputs, labels and weights must have equally many rows, but they have {counts}."
        )
    return counts[0]


def _rows(array: Any) -> int:
    if kind := special_kind(array):
        return SPECIAL_ARRAYS[kind].rows(array)
    if not len(array.shape):
        raise DataError(NO_BATCH_AXIS)
    return int(array.shape[0])


def take(batch: Any, rows: Any) -> Any:
    """The rows at a slice or an array of positions."""
    return each(lambda array: _take(array, rows), batch)


def _take(array: Any, rows: Any) -> Any:
    if hasattr(array, "tocsr"):
        return array[rows].toarray()
    if kind := special_kind(array):
        return SPECIAL_ARRAYS[kind].take(array, np.arange(_rows(array))[rows])
    return array[rows]


def join(batches: Sequence[Any]) -> Any:
    return batches[0] if len(batches) == 1 else each(_join, *batches)


def _join(*arrays: Any) -> Any:
    kind = special_kind(arrays[0])
    return SPECIAL_ARRAYS[kind].join(list(arrays)) if kind else np.concatenate(arrays)


def to_numpy(batch: Any) -> Any:
    """A pipeline's or a model's output as a batch."""
    if isinstance(batch, list):
        batch = tuple(batch)
    return each(
        lambda x: to_numpy(x) if isinstance(x, list) else x if special_kind(x) else np.asarray(x),
        batch,
    )


def split_evenly(rows: int, parts: int) -> list[int]:
    return [rows // parts + (part < rows % parts) for part in range(parts)]


def split_unevenly(rows: int, parts: int) -> list[int]:
    """With a first part about 3% larger than the last, if that leaves the last two rows."""
    counts = split_evenly(rows, parts)
    lacking = math.ceil((counts[-1] / 32 - (counts[0] - counts[-1])) / 2)
    moved = max(0, min(lacking, counts[-1] - 2))
    counts[0] += moved
    counts[-1] -= moved
    return counts


def cut(batch: Any, counts: Sequence[int], start: int = 0) -> list[Any]:
    """Consecutive pieces of these sizes."""
    pieces = []
    for count in counts:
        pieces.append(take(batch, slice(start, start + count)))
        start += count
    return pieces


def sample_digest(batch: Any) -> bytes:
    """Enough of a hash to tell, at no real cost, whether two ranks hold the same rows."""
    rows = count_rows(batch)
    sample = np.unique(np.linspace(0, rows - 1, min(rows, 64)).astype(int))
    digest = hashlib.sha1(str(rows).encode(), usedforsecurity=False)
    for array in leaves(batch):
        if not special_kind(array):
            part = _take(array, sample)
            digest.update(repr(part.tolist()).encode() if part.dtype == object else part.tobytes())
    return digest.digest()
