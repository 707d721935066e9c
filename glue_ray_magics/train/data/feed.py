"""Shares a source's rows among the ranks: each row once, and equally many steps on every rank.

Rows in memory are cut by position, in an order that all ranks draw from one seed. So are a Ray
dataset's, a window at a time. A stream is read by rank 0 alone and dealt out, because two readers
of a shuffled pipeline would not agree. Where each rank has rows of its own, those that run out take
empty steps until all are done. In all other cases the batches depend only on the seed and the pass.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import queue
import secrets
import threading
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, Callable

import numpy as np

from glue_ray_magics.train.core.rank import WAKE_SECONDS, Rank
from glue_ray_magics.train.data import batches, blocks, sources, windows
from glue_ray_magics.train.data.blocks import RayRows, Window
from glue_ray_magics.train.errors import DataError

DEFAULT_BATCH_SIZE = 32
# Rank 0 sends a stream's steps in packets, to spread the cost of a message.
_PACKET_STEPS = 32
_PACKET_BYTES = 16 * 2**20
_PACKET_SECONDS = 0.05


@dataclass
class Step:
    """One global batch, as one rank gets it."""

    parts: list[Any]  # a batch for each of this rank's replicas
    counts: list[int]  # the rows of every replica in the group
    layout: Any  # a `Layout` for each array; the same on all ranks, which must trace alike


@dataclass(frozen=True)
class Layout:
    """The form of one array of a batch. None stands for a length that varies."""

    dtype: str
    shape: tuple[int | None, ...]
    kind: str = ""  # see `batches.SpecialArrays` for these two
    form: int = 0


def layout_of(batch: Any, earlier: Any = None) -> Any:
    """The narrowest layout that fits `batch` and whatever fitted `earlier`."""

    def describe(array: Any) -> Layout:
        dtype = "string" if array.dtype.name == "object" else array.dtype.name
        kind = batches.special_kind(array)
        form = batches.SPECIAL_ARRAYS[kind].form_of(array) if kind else 0
        return Layout(dtype, tuple(array.shape[1:]), kind, form)

    layout = batches.each(describe, batch)
    return layout if earlier is None else widen(earlier, layout)


def widen(first: Any, second: Any) -> Any:
    def merge(one: Layout, other: Layout) -> Layout:
        if len(one.shape) != len(other.shape):
            raise DataError(f"Rows of shape {one.shape} are followed by rows of {other.shape}.")
        shape = tuple(a if a == b else None for a, b in zip(one.shape, other.shape))
        dtype = (
            one.dtype if one.dtype == other.dtype else np.result_type(one.dtype, other.dtype).name
        )
        return Layout(dtype, shape, one.kind, one.form)

    return first if first == second else batches.each(merge, first, second)


def _as_laid_out(array: Any, layout: Layout) -> Any:
    return array if layout.dtype == "string" else array.astype(layout.dtype, copy=False)


def endless(purpose: str) -> DataError:
    return DataError(
        f"The dataset repeats for ever, so {purpose} needs a number of steps "
        "(steps_per_epoch, validation_steps or steps)."
    )


class Feed:
    """Every rank must make one at the same point, and take the same steps from it."""

    def __init__(
        self,
        rank: Rank,
        source: sources.Source,
        batch_size: int | None,
        shuffle: bool,
        purpose: str,
        limit: int | None = None,
        seed: int | None = None,
        devices: int = 1,
        split: Callable[[int, int], list[int]] = batches.split_evenly,
    ) -> None:
        """`limit` is the most steps in an epoch; the next epoch goes on where that one stopped."""
        self._split = split
        self._rank = rank
        self._source = source
        self._batch_size = DEFAULT_BATCH_SIZE if batch_size is None else batch_size
        sources.check_batch_size(self._batch_size)
        self._limit = limit
        self._local, self._replicas = devices, devices * rank.size
        self._pass: Generator[Step, None, None] | None = None
        self._layout: Any = None
        self._length: int | None

        in_memory = isinstance(source, sources.Arrays)
        mine = {
            "seed": secrets.randbits(63) if seed is None else seed,
            "batch_size": self._batch_size,
            "length": source.rows if isinstance(source, sources.Arrays) else source.length,
            "digest": isinstance(source, sources.Arrays) and batches.sample_digest(source.batch),
            "layout": layout_of(source.batch) if isinstance(source, sources.Arrays) else None,
        }
        views = rank.exchange(f"{purpose} on {'arrays' if in_memory else 'a stream'}", mine)
        self._batch_size, self._length = views[0]["batch_size"], views[0]["length"]
        self._random = np.random.default_rng(views[0]["seed"]) if shuffle else None
        self.is_own = getattr(source, "is_own", False) and rank.size > 1
        if in_memory:
            self._agree_on_rows(views, purpose)
        elif self.is_own:
            self._length = None
        if limit is None and getattr(source, "is_endless", False):
            raise endless(purpose)
        self.has_limit = limit is not None
        self.planned_steps = self.steps

    def _agree_on_rows(self, views: list[dict[str, Any]], purpose: str) -> None:
        self._rows = [view["length"] for view in views]
        self.is_own = len({view["digest"] for view in views}) > 1
        total = sum(self._rows) if self.is_own else self._rows[0]
        self._length = math.ceil(total / self._batch_size)
        for view in views:
            if view["length"]:
                self._layout = widen(self._layout or view["layout"], view["layout"])
        if self.is_own and self._rank.is_chief and purpose in ("fit", "evaluate", "validation"):
            self._rank.say_once(
                f"The ranks hold different rows ({', '.join(map(str, self._rows))}), so {purpose} "
                "uses them all. If they should be the same, make the data in an ordinary cell."
            )

    @property
    def steps(self) -> int | None:
        """How many steps an epoch has, if that is known."""
        return min((n for n in (self._limit, self._length) if n is not None), default=None)

    def __enter__(self) -> Feed:
        return self

    def __exit__(self, *_: object) -> None:
        self.rewind()

    def rewind(self) -> None:
        if self._pass is not None:
            self._pass.close()
        self._pass = None

    def epoch(self) -> Iterator[Step]:
        taken, is_fresh = 0, False
        while self._limit is None or taken < self._limit:
            if self._pass is None:
                self._pass, is_fresh = self._start_pass(), True
            step = next(self._pass, None)
            if step is not None:
                taken += 1
                yield step
                continue
            self._pass = None
            if is_fresh and self._limit is None:
                self._length = taken
            if taken or is_fresh:
                return

    def _start_pass(self) -> Generator[Step, None, None]:
        source = self._source
        if isinstance(source, sources.Arrays):
            return self._own_rows(source) if self.is_own else self._shared_rows(source)
        if isinstance(source, RayRows):
            return self._from_blocks(source)
        if self.is_own or isinstance(source, sources.Divided):
            return self._own_stream(source)
        channel, seed = self._rank.count("stream"), self._next_seed()
        return self._deal(source, channel, seed) if self._rank.is_chief else self._be_dealt(channel)

    def _order(self, rows: int, seed: Any) -> Any:
        return np.arange(rows) if seed is None else np.random.default_rng(seed).permutation(rows)

    def _next_seed(self) -> Any:
        return None if self._random is None else self._random.integers(2**63)

    def _mine(self, counts: list[int], index: int) -> tuple[int, list[int]]:
        """Where a rank's rows start in a batch, and how many each of its replicas has."""
        first = index * self._local
        return sum(counts[:first]), counts[first : first + self._local]

    def _shared_rows(self, source: sources.Arrays) -> Generator[Step, None, None]:
        order = self._order(source.rows, self._next_seed())
        for offset in range(0, source.rows, self._batch_size):
            rows = order[offset : offset + self._batch_size]
            counts = self._split(len(rows), self._replicas)
            start, sizes = self._mine(counts, self._rank.index)
            parts = [batches.take(source.batch, part) for part in batches.cut(rows, sizes, start)]
            yield Step(parts, counts, self._layout)

    def _from_blocks(self, source: RayRows) -> Generator[Step, None, None]:
        index, seed = self._rank.index, self._next_seed()

        def shares(rows: int) -> Iterator[tuple[int, list[int], list[int]]]:
            """For each step of a window: where this rank's rows start, their counts, and all."""
            for offset in range(0, rows, self._batch_size):
                counts = self._split(min(self._batch_size, rows - offset), self._replicas)
                start, sizes = self._mine(counts, index)
                yield offset + start, sizes, counts

        def load(window: Window) -> Any:
            order = self._order(window.rows, window.seed)
            mine = [order[start : start + sum(sizes)] for start, sizes, _ in shares(window.rows)]
            return source.rows_at(window, np.concatenate(mine))

        plan = source.windows(self._batch_size, seed)
        with contextlib.closing(windows.loaded(self._rank, plan, load, layout_of)) as each_window:
            for window, rows, layouts in each_window:
                self._take_layouts(layouts)
                if rows is not None:
                    rows = batches.each(_as_laid_out, rows, self._layout)
                taken = 0
                for _, sizes, counts in shares(window.rows):
                    parts = self._nothing() if rows is None else batches.cut(rows, sizes, taken)
                    taken += sum(sizes)
                    yield Step(parts, counts, self._layout)

    def _take_layouts(self, layouts: list[Any]) -> None:
        """A column may have whole numbers in one rank's rows, and fractions in another's."""
        for layout in layouts:
            self._layout = widen(self._layout or layout, layout)
        if any(None in layout.shape for layout in batches.leaves(self._layout)):
            raise DataError(blocks.UNEVEN_ROWS)

    def _own_rows(self, source: sources.Arrays) -> Generator[Step, None, None]:
        order, total = self._order(source.rows, self._next_seed()), sum(self._rows)
        for offset in range(0, total, self._batch_size):
            end = min(offset + self._batch_size, total)
            # Each rank gives in proportion to what it has, so that all finish together.
            spans = [(rows * offset // total, rows * end // total) for rows in self._rows]
            counts = [n for a, b in spans for n in batches.split_evenly(b - a, self._local)]
            if sum(counts):
                sizes = self._mine(counts, self._rank.index)[1]
                pieces = batches.cut(order, sizes, spans[self._rank.index][0])
                parts = [batches.take(source.batch, piece) for piece in pieces]
                yield Step(parts if source.rows else self._nothing(), counts, self._layout)

    def _own_stream(self, source: sources.Stream | sources.Divided) -> Generator[Step, None, None]:
        stream = self._local_steps(source)
        while True:
            parts = next(stream, None)
            sizes = [0] * self._local if parts is None else list(map(batches.count_rows, parts))
            layout = layout_of(parts[0]) if parts and sum(sizes) else None
            views = self._rank.exchange("a step", (parts is None, sizes, layout))
            if all(is_done for is_done, _, _ in views):
                return
            for layout in (view[2] for view in views if view[2] is not None):
                self._layout = widen(self._layout or layout, layout)
            counts = [size for _, sizes, _ in views for size in sizes]
            if sum(counts):
                yield Step(parts if parts and sum(sizes) else self._nothing(), counts, self._layout)

    def _local_steps(self, source: sources.Stream | sources.Divided) -> Iterator[list[Any]]:
        if isinstance(source, sources.Divided):
            yield from source.read_parts()
            return
        # The pipeline's batches have the global size, so each lasts this rank several steps.
        for batch in source.read(self._batch_size, None):
            sizes = batches.split_evenly(batches.count_rows(batch), self._replicas)
            parts = batches.cut(batch, sizes)
            yield from (parts[i : i + self._local] for i in range(0, len(parts), self._local))

    def _nothing(self) -> list[Any]:
        def empty(layout: Layout) -> Any:
            shape = (0, *(1 if length is None else length for length in layout.shape))
            array = np.zeros(shape, object if layout.dtype == "string" else layout.dtype)
            kind = batches.SPECIAL_ARRAYS.get(layout.kind)
            return array if kind is None else kind.from_dense(array, layout.form)

        return [batches.each(empty, self._layout)] * self._local

    def _be_dealt(self, channel: int) -> Generator[Step, None, None]:
        for number in itertools.count():
            packet = self._rank.receive(0, ("stream", channel, number))
            if not packet:
                return
            yield from packet

    def _deal(self, source: sources.Stream, channel: int, seed: Any) -> Generator[Step, None, None]:
        packets: queue.Queue[list[Step] | BaseException] = queue.Queue(maxsize=2)
        closed = threading.Event()
        send = self._rank.sender()

        def offer(item: list[Step] | BaseException) -> None:
            while not closed.is_set():
                try:
                    packets.put(item, timeout=WAKE_SECONDS)
                except queue.Full:
                    continue
                return

        def read() -> None:
            try:
                random = None if seed is None else np.random.default_rng(seed)
                stream = source.read(self._batch_size, random)
                for number, hands in enumerate(self._packets(stream, closed.is_set)):
                    for other in range(1, self._rank.size):
                        send(other, ("stream", channel, number), hands[other])
                    offer(hands[0])
            except BaseException as error:
                offer(error)

        reader = threading.Thread(target=read, name="input", daemon=True)
        reader.start()
        try:
            while True:
                try:
                    packet = packets.get(timeout=WAKE_SECONDS)
                except queue.Empty:
                    continue
                if isinstance(packet, BaseException):
                    raise packet
                if not packet:
                    return
                yield from packet
        finally:
            closed.set()
            # The next pass may use the same generator, which two threads cannot.
            reader.join(timeout=1)

    def _packets(self, stream: Iterator[Any], closed: Callable[[], bool]) -> Iterator[list[Any]]:
        """Lists of steps, one for each rank; the last are empty."""
        ranks = range(self._rank.size)
        hands: list[list[Step]] = [[] for _ in ranks]
        size, since = 0, time.monotonic()
        for batch in stream:
            if closed():
                return
            counts = self._split(batches.count_rows(batch), self._replicas)
            if not sum(counts):
                continue
            self._layout = layout_of(batch, self._layout)
            for index in ranks:
                start, sizes = self._mine(counts, index)
                hands[index].append(Step(batches.cut(batch, sizes, start), counts, self._layout))
            size += sum(getattr(array, "nbytes", 0) for array in batches.leaves(batch))
            is_due = time.monotonic() - since > _PACKET_SECONDS
            if is_due or size >= _PACKET_BYTES or len(hands[0]) >= _PACKET_STEPS:
                yield hands
                hands, size, since = [[] for _ in ranks], 0, time.monotonic()
        if hands[0]:
            yield hands
        yield [[] for _ in ranks]
