"""`shard(data)`: any kind of data as input for `fit`, `evaluate` and `predict`."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from glue_ray_magics.common.cloud_pickle import UnpicklableError
from glue_ray_magics.train.core.framework import Member
from glue_ray_magics.train.core.rank import Rank
from glue_ray_magics.train.data import batches, sources
from glue_ray_magics.train.data.blocks import RayRows
from glue_ray_magics.train.data.feed import DEFAULT_BATCH_SIZE, Feed
from glue_ray_magics.train.data.sources import Convert
from glue_ray_magics.train.errors import DataError

_PASSED_ON = ("dataset", "sampler", "batch_sampler")


@dataclass(frozen=True, eq=False)
class Shard:
    """Data that the ranks share out. Iterating gives this rank's part of each batch."""

    rank: Rank
    members: Iterable[Member]
    source: sources.Source
    batch_size: int | None
    shuffle: bool | None
    given: Any = None  # the data as the cell passed it

    def __len__(self) -> int:
        """The number of batches."""
        source = self.source
        if isinstance(source, sources.Arrays):
            return math.ceil(source.rows / (self.batch_size or DEFAULT_BATCH_SIZE))
        if source.length is None:
            raise TypeError("The number of batches is not known before they have been read.")
        return source.length

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        """Such as a loader's `dataset`, for code that was written for the data itself."""
        if name not in _PASSED_ON:
            raise AttributeError(f"shard(...) has no attribute {name!r}")
        return getattr(self.given, name)

    def __iter__(self) -> Iterator[Any]:
        loops = (member.loop_over(self) for member in self.members)
        return next(filter(None, loops), None) or self._loop()

    def _loop(self) -> Iterator[Any]:
        # A rank may have imported a library that another has not.
        started = self.rank.exchange("shard", {type(member).__name__ for member in self.members})
        members = [m for m in self.members if type(m).__name__ in set.intersection(*started)]
        devices = max((member.devices() for member in members), default=1)
        feed = Feed(
            self.rank, self.source, self.batch_size, bool(self.shuffle), "shard", devices=devices
        )
        with feed, _all_of(member.looping() for member in members):
            for step in feed.epoch():
                batch = batches.join(step.parts)
                with _all_of(member.dividing(step.counts) for member in members):
                    yield batch[0] if len(batch) == 1 else batch

    def __reduce__(self) -> Any:
        raise UnpicklableError("it belongs to the workers", is_routine=True)


@contextlib.contextmanager
def _all_of(contexts: Iterable[contextlib.AbstractContextManager[object]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


def shard(
    rank: Rank,
    members: Iterable[Member],
    data: Any,
    *,
    features: str | Sequence[str] | None = None,
    label: Any = None,
    batch_size: int | None = None,
    shuffle: bool | None = None,
    convert: Convert | None = None,
) -> Shard:
    """`convert` takes the place of `features` and `label`, for columns that need more work."""
    if isinstance(data, Shard):  # A cell with `data = shard(data)` has run before.
        return data
    if batch_size is not None:
        sources.check_batch_size(batch_size)
    is_path = isinstance(data, (str, os.PathLike))
    by_name = convert is not None or features is not None or _are_names(label)
    convert = convert or _selector(features, label)
    offers = (m.source_of(data, batch_size, convert if by_name else None) for m in members)
    source = next(filter(None, offers), None)
    if source is not None:
        batch_size = None  # The framework has batched it.
    elif is_path or sources.is_ray_dataset(data) or sources.is_table(data) or by_name:
        if label is not None and not _are_names(label):
            raise DataError("For a table, give label= the name of a column.")
        source = _table_source(data, convert)
    else:
        whole = data if isinstance(data, tuple) else (data,)
        source = sources.source_of(*whole) if label is None else sources.source_of(data, label)
    return Shard(rank, members, source, batch_size, shuffle, data)


def _table_source(data: Any, convert: Convert) -> sources.Source:
    if isinstance(data, (str, os.PathLike)):
        return RayRows(os.fspath(data), convert)
    if sources.is_ray_dataset(data):
        return RayRows(data, convert)
    return sources.Arrays(convert(sources.columns_of(data)))


def require_columns(wanted: Sequence[str], present: Sequence[Any]) -> None:
    missing = [name for name in wanted if name not in present]
    if missing:
        raise DataError(
            f"The data has no column {', '.join(map(repr, missing))}. "
            f"Its columns are {', '.join(map(repr, present))}."
        )


def _are_names(value: Any) -> bool:
    names = value if isinstance(value, (list, tuple)) else [value]
    return len(names) > 0 and all(isinstance(name, str) for name in names)


def _selector(features: Any, label: Any) -> Convert:
    def pick(columns: Mapping[str, Any], names: Any) -> Any:
        if isinstance(names, Mapping):
            return {key: pick(columns, value) for key, value in names.items()}
        require_columns([names] if isinstance(names, str) else list(names), list(columns))
        if isinstance(names, str):
            return batches.column(columns[names], names)
        picked = {name: batches.column(columns[name], name) for name in names}
        text = [name for name, array in picked.items() if array.dtype == object and len(array)]
        if len(picked) == 1:
            (only,) = picked.values()
            return only if only.ndim > 1 else only[:, None]
        if text:
            raise DataError(
                f"The column {text[0]!r} holds text, so it cannot join the others in one matrix. "
                "Leave it out of features=, or give features= a dictionary of the model's inputs."
            )
        return batches.side_by_side(list(picked.values()))

    def convert(columns: Mapping[str, Any]) -> Any:
        if not isinstance(columns, Mapping):
            raise DataError("features= and label= need data with named columns.")
        labels = [] if label is None else [label] if isinstance(label, str) else list(label)
        others = [name for name in columns if name not in labels]
        y = () if label is None else (pick(columns, label),)
        return (pick(columns, others if features is None else features), *y)

    return convert
