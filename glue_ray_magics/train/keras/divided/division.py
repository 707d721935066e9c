"""How the present batch is divided, and the exchanges that follow from that, in NumPy."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from typing import TYPE_CHECKING, Any, Callable

import numpy as np
import tensorflow as tf

from glue_ray_magics.train.core.links import NO_TALLY
from glue_ray_magics.train.core.shared_sum import ALIGNMENT, aligned
from glue_ray_magics.train.worker.host import Host

if TYPE_CHECKING:
    from glue_ray_magics.train.keras.divided.trace import Trace

Arrays = list[Any]


class Code(Enum):
    """What is running, or being traced, on part of a batch."""

    STEP = "step"  # of fit, evaluate or predict, traced for any number of rows
    LOOP = "loop"  # the body of a cell's own loop over `shard(...)`


def unseen_variable(numbers: Sequence[Any]) -> Any:
    """Made on another thread, since `tf.function` and `Lambda` forbid new variables in a trace."""

    def make() -> Any:
        with tf.device("CPU"):
            return tf.Variable(numbers, trainable=False, dtype=tf.int64)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(make).result()


class Division:
    """One for each worker. Traced code asks it as it runs, so one graph serves every split.

    Outside `of`, this rank has the whole batch and nothing is exchanged.
    """

    def __init__(self, host: Host) -> None:
        self._rank = host.rank
        self._links = host.links
        self._thread = threading.local()
        self.counts: list[int] | None = None
        self._watch: Callable[[Arrays, bool], Arrays] | None = None
        self.trace: Trace | None = None
        self.compiles = False  # whether what is being traced is for XLA
        self._span: Any = None
        self._span_value = _ALONE

    @property
    def size(self) -> int:
        """It may change between two steps, so no trace may depend on its being right."""
        return self._rank.size

    @property
    def _index(self) -> int:
        return self._rank.index

    @property
    def code(self) -> Code | None:
        """None where the patches have nothing to do."""
        return getattr(self._thread, "code", None)

    @contextlib.contextmanager
    def running(self, code: Code | None) -> Iterator[None]:
        before, self._thread.code = self.code, code
        try:
            yield
        finally:
            self._thread.code = before

    @contextlib.contextmanager
    def tracing(self, trace: Trace) -> Iterator[None]:
        self.trace = trace
        try:
            with self.running(Code.STEP):
                yield
                trace.end()
        finally:
            self.trace = None

    def is_like_the_first(self) -> Any:
        """Whether the batch has as many rows as the first, as a tensor.

        One process of Keras 3 has a trace that knows that size, and a second for all others.
        """
        if self.trace is None or self.trace.first_rows is None:
            return tf.constant(True)
        return tf.equal(self.all_rows(), self.trace.first_rows)

    def all_rows(self) -> Any:
        own = 0 if self.trace is None else tf.shape(self.trace.array)[0]
        return tf.maximum(tf.cast(own, tf.int64), self.span[2])

    @property
    def span(self) -> Any:
        """A variable with this rank's first row, its rows, all rows, and `in_blocks`."""
        if self._span is None:
            self._span = unseen_variable(self._span_value)
        return self._span

    def forget_span(self) -> None:
        """Called when a strategy's start has made all variables useless."""
        self._span = None

    @contextlib.contextmanager
    def of(self, counts: list[int] | None) -> Iterator[None]:
        """Around work on a batch of which the ranks have these rows."""
        before = self.counts, self._span_value
        self._set(counts, self._span_of(counts, in_blocks=False))
        try:
            yield
        finally:
            self._set(*before)

    @contextlib.contextmanager
    def for_a_step(self, counts: list[int] | None, in_blocks: bool) -> Iterator[None]:
        """Inside `of`. It leaves `span` set, as the next step is likely to want the same.

        See `noise` for blocks.
        """
        before = self.counts
        self._set(counts, self._span_of(counts, in_blocks))
        try:
            yield
        finally:
            self.counts = before

    def _span_of(self, counts: list[int] | None, in_blocks: bool) -> tuple[int, int, int, int]:
        if counts is None:
            return _ALONE
        return sum(counts[: self._index]), counts[self._index], sum(counts), int(in_blocks)

    @contextlib.contextmanager
    def watched(self, watch: Callable[[Arrays, bool], Arrays]) -> Iterator[None]:
        """For the check. `watch` sees all exchanged gradients, and returns those to go on with."""
        self._watch = watch
        try:
            yield
        finally:
            self._watch = None

    @property
    def is_watched(self) -> bool:
        return self._watch is not None

    def _set(self, counts: list[int] | None, span: tuple[int, int, int, int]) -> None:
        self.counts = counts
        if span != self._span_value:
            self._span_value = span
            if self._span is not None:
                self._span.assign(np.array(span, np.int64), read_value=False)

    @property
    def rows(self) -> int | None:
        return None if self.counts is None else self.counts[self._index]

    @property
    def weight(self) -> float:
        return 1.0 if self.counts is None else self.counts[self._index] / sum(self.counts)

    def total(self, purpose: str, arrays: Arrays, factor: float = 1.0) -> Arrays:
        """Each array's sum over the ranks, after each rank has multiplied its own by `factor`."""
        return self._summed(purpose, arrays, factor, NO_TALLY)[:-1]

    def mean(self, purpose: str, arrays: Arrays) -> Arrays:
        return self.total(purpose, arrays, self.weight)

    def mean_with_tally(self, purpose: str, arrays: Arrays, tally: Any) -> Arrays:
        """The arrays' means, and after them the sum of `tally`, which is short and flat."""
        return self._summed(purpose, arrays, self.weight, tally)

    def start_mean(self, purpose: str, arrays: Arrays, tally: Any) -> Callable[[], Arrays]:
        """`mean_with_tally` in the background. The result waits for it."""
        if self.counts is None:
            return [*arrays, tally].copy
        packing = _packing(tuple((array.shape, array.dtype) for array in arrays))
        flat = aligned(packing.length, packing.dtype)
        wait = self._links.start_sum(
            purpose, *self._fill(packing, flat, arrays, self.weight, tally)
        )
        return lambda: packing.unpacked(*wait())

    def _summed(self, purpose: str, arrays: Arrays, factor: float, tally: Any) -> Arrays:
        if self.counts is None:
            return [*arrays, tally]
        packing = _packing(tuple([(array.shape, array.dtype) for array in arrays]))
        flat = self._links.buffer(packing.length, packing.dtype)
        filled = self._fill(packing, flat, arrays, factor, tally)
        return packing.unpacked(*self._links.sum_with_tally(purpose, *filled))

    def _fill(
        self, packing: _Packing, flat: Any, arrays: Arrays, factor: float, tally: Any
    ) -> tuple[Any, Any]:
        if not self.rows:  # No rows' mean is NaN.
            flat[:] = 0
            return flat, np.zeros_like(tally)
        for array, place in zip(arrays, packing.places):
            np.multiply(array.ravel(), factor, out=flat[place], dtype=packing.dtype)
        flat[packing.gaps] = 0
        return flat, tally

    def views(self, purpose: str, value: Any) -> list[Any]:
        return [value] if self.counts is None else self._links.gather_all(purpose, value)

    def gather(self, purpose: str, arrays: Arrays) -> tuple[Arrays, Any]:
        """Each array with all ranks' rows, and where this rank's begin in each."""
        views = self.views(purpose, arrays)
        before = views[: self._index] if self.counts else []
        starts = [sum(len(view[n]) for view in before) for n in range(len(arrays))]
        filled = [view for view in views if len(view[0])] or views
        return [np.concatenate(parts) for parts in zip(*filled)], np.array(starts, np.int64)

    def dense_gradients(self, arrays: Arrays) -> Arrays:
        return self.shown_to_the_check(self.mean("gradients", arrays), is_sparse=False)

    def shown_to_the_check(self, arrays: Arrays, is_sparse: bool) -> Arrays:
        return arrays if self._watch is None else self._watch(arrays, is_sparse)


class _Packing:
    """Where arrays of these shapes and types lie in the one flat array that is summed."""

    def __init__(self, forms: tuple[tuple[tuple[int, ...], Any], ...]) -> None:
        self._forms = forms
        self.dtype = np.float32 if all(dtype == np.float32 for _, dtype in forms) else np.float64
        sizes = [math.prod(shape) for shape, _ in forms]
        # TensorFlow copies an array that is not aligned.
        ends = list(itertools.accumulate(size + -size % (ALIGNMENT // 4) for size in sizes))
        self.length = ends[-1]
        self.places = [slice(start, start + size) for start, size in zip([0, *ends], sizes)]
        self.gaps = np.concatenate([np.arange(p.stop, end) for p, end in zip(self.places, ends)])

    def unpacked(self, flat: Any, tally: Any) -> Arrays:
        pairs = zip(self.places, self._forms)
        return [*[flat[p].reshape(s).astype(t, copy=False) for p, (s, t) in pairs], tally]


_packing = functools.lru_cache(maxsize=1024)(_Packing)
_ALONE = (0, 1, 1, 0)
