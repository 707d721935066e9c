"""Gives each rank its part of each of a `DataLoader`'s batches."""

from __future__ import annotations

import collections
import itertools
import pickle
import weakref
import zlib
from collections.abc import Iterator, Sequence, Sized
from typing import Any, Callable, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

from glue_ray_magics.train.data.feed import DEFAULT_BATCH_SIZE
from glue_ray_magics.train.data.sources import Batches
from glue_ray_magics.train.errors import DataError
from glue_ray_magics.train.torch import collated, noise
from glue_ray_magics.train.torch.division import Division

# A sampler may be endless, so rank 0 sends its batches' indices this many at a time.
_CHUNK = 4096
_KEPT = (
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


class Part(NamedTuple):
    """One rank's rows of a batch."""

    batch: Any
    counts: list[int]  # every rank's rows
    has_drawn: bool = False  # whether loading it took random numbers


Split = Callable[[int], list[int]]  # from a batch's rows to each rank's


class LoaderSource(Batches):
    """A `DataLoader`, or a `Dataset` to make one from. Keras reads it as any other batches."""

    def __init__(self, data: Any, batch_size: int | None) -> None:
        self._data, self._batch_size = data, batch_size or DEFAULT_BATCH_SIZE
        is_loader = isinstance(data, DataLoader)
        # With no batch_size, Keras takes a dataset's items to be batches.
        super().__init__(data if is_loader or batch_size is None else self.loader(False))
        self.length = Batches(self.loader(False)).length

    def loader(self, shuffle: bool) -> Any:
        if isinstance(self._data, DataLoader):
            return self._data
        return DataLoader(self._data, self._batch_size, shuffle)


def is_stream(loader: Any) -> bool:
    return _batches_itself(loader) or isinstance(loader.dataset, IterableDataset)


def _batches_itself(loader: Any) -> bool:
    return loader.batch_sampler is None or type(loader).__iter__ is not DataLoader.__iter__


def start(division: Division, loader: Any, split: Split) -> Callable[[], Iterator[Part]]:
    """Every rank must call this, and then its result, which draws the order of the rows."""
    if division.host.rank.size == 1:
        whole = iter(loader)
        return lambda: (Part(batch, [rows_of(batch, loader)]) for batch in whole)
    _refuse_divided(loader)
    if _batches_itself(loader):
        return _dealt(division, loader, split, collate=None)
    if isinstance(loader.dataset, IterableDataset):
        rows = _like(loader, loader.dataset, loader.worker_init_fn, list, is_batched=True)
        return _dealt(division, rows, split, loader.collate_fn)
    _require_one_dataset(division, loader.dataset)
    is_kept = loader in _persistent
    inner = _persistent[loader] if is_kept else _for_own_rows(division.host.rank.index, loader)
    if loader.persistent_workers:
        _persistent[loader] = inner
    inner.sampler.begin(_orders(division, loader.batch_sampler, split))
    parts = iter(inner)

    def draw() -> Iterator[Part]:
        inner.sampler.draw()
        return (Part(*part) for part in parts)

    return draw


_persistent: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _refuse_divided(loader: Any) -> None:
    samplers = loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
    if type(loader).__module__.startswith(("accelerate", "lightning")) or any(
        isinstance(each, DistributedSampler) for each in samplers
    ):
        raise DataError(
            "This loader already gives each rank rows of its own. Loop over it without shard(...), "
            "or give shard(...) a plain DataLoader with no DistributedSampler."
        )


def _require_one_dataset(division: Division, dataset: Any) -> None:
    chosen: Any = dataset.indices if isinstance(dataset, Subset) else ()
    own = len(dataset) if isinstance(dataset, Sized) else 0, zlib.crc32(np.int64(chosen).tobytes())
    if len(set(views := division.meet("a loader", own))) > 1:
        lengths = ", ".join(str(length) for length, _ in views)
        raise DataError(
            f"The ranks' datasets hold different rows ({lengths}). shard(loader) needs the same "
            "dataset on every rank, and divides it itself. Make it in an ordinary cell."
        )


def _like(loader: Any, dataset: Any, init: Any, collate: Any, is_batched: bool, **more: Any) -> Any:
    kept = {name: getattr(loader, name) for name in _KEPT}
    size = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    kept.update(size if is_batched else {"batch_size": None})
    return DataLoader(dataset, worker_init_fn=init, collate_fn=collate, **kept, **more)


def _for_own_rows(index: int, loader: Any) -> Any:
    dataset = _OwnRows(loader.dataset, loader.collate_fn)
    init = _WorkerStart(index, loader.worker_init_fn)
    return _like(loader, dataset, init, tuple, is_batched=False, sampler=_Orders())


class _Order(NamedTuple):
    """What to load for one step."""

    indices: list[Any]  # this rank's; or, if it has none, one to learn the batch's form from
    counts: list[int]
    is_empty: bool
    is_first: bool


def _orders(division: Division, sampler: Any, split: Split) -> Iterator[_Order]:
    """Rank 0's batches. The others' samplers run too, so that their state keeps up."""
    rank = division.host.rank
    channel, send, own = rank.count("loader"), rank.sender(), iter(sampler)
    for first in itertools.count(0, _CHUNK):
        drawn, key = (
            [list(each) for each in itertools.islice(own, _CHUNK)],
            ("loader", channel, first),
        )
        if rank.is_chief:
            hands: list[list[_Order]] = [[] for _ in range(rank.size)]
            for number, indices in enumerate(drawn, first):
                counts = split(len(indices))
                for hand, part in zip(hands, _cut(indices, counts)):
                    hand.append(_Order(part or indices[:1], counts, not part, not number))
            for other in range(1, rank.size):
                send(other, key, hands[other])
        orders = hands[0] if rank.is_chief else rank.receive(0, key)
        yield from (order for order in orders if order.indices)
        if len(orders) < _CHUNK:
            return


def _cut(items: Sequence[Any], counts: list[int]) -> list[Any]:
    ends = itertools.accumulate(counts)
    return [items[end - count : end] for end, count in zip(ends, counts)]


class _Orders:
    """The sampler of the loader for a rank's own rows. It is given a new pass each epoch."""

    def begin(self, orders: Iterator[_Order]) -> None:
        self._orders = orders
        self._drawn: collections.deque[_Order] = collections.deque()
        self._has_drawn = False

    def draw(self) -> None:
        if not self._has_drawn:
            self._has_drawn = True
            self._drawn.extend(itertools.islice(self._orders, 1))

    def __iter__(self) -> Iterator[_Order]:
        self.draw()
        yield from self._drawn
        yield from self._orders


class _OwnRows:
    """A dataset whose items are whole parts. It runs in the loader's processes, if it has any."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        vars(self).update(_dataset=dataset, _collate=collate)

    def __getitem__(self, order: _Order) -> Part:
        before = order.is_first and (noise.torch_digest(), noise.python_digest())
        fetch_all = getattr(self._dataset, "__getitems__", None)
        rows = fetch_all(order.indices) if fetch_all else [self._dataset[n] for n in order.indices]
        batch = (
            collated.without_rows(self._collate, rows) if order.is_empty else self._collate(rows)
        )
        has_drawn = bool(before) and before != (noise.torch_digest(), noise.python_digest())
        return Part(batch, order.counts, has_drawn)

    # A `worker_init_fn` reaches its dataset through `get_worker_info()`, which gives it this.
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


class _WorkerStart:
    """All ranks' loaders have the same seed, so their processes would draw the same numbers."""

    def __init__(self, index: int, then: Callable[[int], None] | None) -> None:
        self._index, self._then = index, then

    def __call__(self, worker: int) -> None:
        if self._index:
            seed = noise.seed_for(self._index, torch.initial_seed())
            torch.manual_seed(seed)
            noise.reseed_python(seed)
        if self._then is not None:
            self._then(worker)


def rows_of(batch: Any, loader: Any) -> int:
    lengths = [len(tensor) for tensor in collated.tensors_of(batch)]
    return int(loader.batch_size if loader.batch_size in lengths else min(lengths, default=1))


def _dealt(
    division: Division, loader: Any, split: Split, collate: Any
) -> Callable[[], Iterator[Part]]:
    """For a stream, which has no indices: rank 0 reads it, and sends each rank its part."""
    host = division.host
    packer = host.workspace.new_packer  # It sends a view's own values, and the notebook's classes.
    stream = iter(loader) if host.rank.is_chief else None

    def deal() -> Iterator[Part]:
        while True:
            hands: list[Any] = [None] * host.rank.size
            if stream is not None and (whole := next(stream, None)) is not None:
                hands = _hands(whole, split, collate)
            division.meet("the next batch")
            if stream is None:
                (packed,) = host.links.receive("a batch", [0])
                loaded, failed = packer().unpack({"": packed}, in_place=False)
                if failed:
                    raise pickle.UnpicklingError(f"A batch could not be rebuilt: {failed['']}")
                hands[0] = loaded[""]
            else:
                others = host.links.others
                host.links.send("a batch", {other: packer().pack(hands[other]) for other in others})
            if hands[0] is None:
                return
            yield hands[0]

    return deal


def _hands(whole: Any, split: Split, collate: Any) -> list[Part]:
    """`whole` is a list of rows, or with no `collate` a finished batch."""
    if collate is not None:
        counts = split(len(whole))
        return [
            Part(collate(rows) if rows else collated.without_rows(collate, whole[:1]), counts)
            for rows in _cut(whole, counts)
        ]
    lengths = {len(tensor) for tensor in collated.tensors_of(whole)}
    if len(lengths) != 1:
        raise DataError(
            "shard(...) cuts each of this loader's batches along the first axis, so all of "
            f"its tensors must be equally long there. They are {sorted(lengths)}."
        )
    rows = lengths.pop()
    counts = split(rows)
    return [Part(collated.rows_at(whole, span, rows), counts) for span in _cut(range(rows), counts)]
