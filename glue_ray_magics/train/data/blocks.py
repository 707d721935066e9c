"""A Ray dataset or Parquet files, as windows of rows that any rank can fetch for itself.

Rank 0 runs the dataset, but handles only references to its blocks. A shuffled window has a fixed
number of rows, since where Ray Data cuts blocks depends on the size of the cluster.
"""

from __future__ import annotations

import collections
import inspect
import itertools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from glue_ray_magics.train.data import batches
from glue_ray_magics.train.errors import DataError

if TYPE_CHECKING:
    from glue_ray_magics.train.data.sources import Convert

WINDOW_BYTES = 64 * 2**20  # Rows are shuffled within this much.
UNEVEN_ROWS = "A column of the data has rows of different shapes. Pad them."
_SAMPLE_ROWS = 64  # from which the size of a row is judged


class Span(NamedTuple):
    """Consecutive rows of one block."""

    block: Any  # Ray's reference
    start: int
    rows: int


@dataclass(frozen=True)
class Window:
    """Rows that make whole batches, unless they are the last."""

    spans: list[Span]
    seed: Any = None  # for their order; None keeps it

    @property
    def rows(self) -> int:
        return sum(span.rows for span in self.spans)


class RayRows:
    """A Ray dataset, or the path of Parquet files. Every rank has all that rank 0 needs."""

    length = None

    def __init__(self, data: Any, convert: Convert) -> None:
        self._data = data
        self._convert = convert

    def windows(self, batch_size: int, seed: Any) -> Iterator[Window]:
        """One pass, on rank 0. It is shuffled unless `seed` is None."""
        spans = (Span(block, 0, rows) for rows, block in self._blocks() if rows)
        waiting: collections.deque[Span] = collections.deque()
        held = 0
        while held < _SAMPLE_ROWS and (span := next(spans, None)):
            waiting.append(span)
            held += span.rows
        if not held:
            return
        sample = Window(_cut(waiting.copy(), min(held, _SAMPLE_ROWS)))
        most = max(1, int(WINDOW_BYTES / self._row_bytes(sample)) // batch_size) * batch_size
        least = batch_size if seed is None else most
        for number in itertools.count():
            while held < least and (span := next(spans, None)):
                waiting.append(span)
                held += span.rows
            if not held:
                return
            rows = min(most, held if held < least else held - held % batch_size)
            held -= rows
            yield Window(_cut(waiting, rows), None if seed is None else (seed, number))

    def rows_at(self, window: Window, positions: Any) -> Any:
        """The batch of these rows of a window; None if there are none."""
        if not len(positions):
            return None
        order = np.argsort(positions)
        parts = list(map(self._convert, self._columns(window, positions[order])))
        try:
            rows = batches.join(parts)
        except ValueError:
            raise DataError(UNEVEN_ROWS) from None
        is_sorted = np.array_equal(order, np.arange(len(order)))
        return rows if is_sorted else batches.take(rows, np.argsort(order))

    def _columns(self, window: Window, positions: Any) -> Iterator[Mapping[str, Any]]:
        """For each block that has some of these rows, which are in order."""
        first = 0
        for span in window.spans:
            low, high = np.searchsorted(positions, [first, first + span.rows])
            if high > low:
                yield _take(self._fetch(span.block), positions[low:high] - first + span.start)
            first += span.rows

    def _row_bytes(self, sample: Window) -> float:
        parts = self._columns(sample, np.arange(sample.rows))
        size = sum(_bytes_of(values) for columns in parts for values in columns.values())
        return max(1, size / sample.rows)

    def _fetch(self, block: Any) -> Any:
        import ray

        return ray.get(block)

    def _blocks(self) -> Iterator[tuple[int, Any]]:
        """The number of rows in each, and its reference."""
        import ray.data

        if isinstance(self._data, str):
            self._data = _read_parquet(self._data)
        dataset = self._data
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        current = getattr(ray.data, "DataContext", ray.data.context.DatasetContext).get_current()
        for context in (current, getattr(dataset, "context", current)):
            context.enable_progress_bars = False
            context.print_on_execution_start = False
            context.execution_options.preserve_order = True
        if hasattr(dataset, "iter_internal_ref_bundles"):
            for bundle in dataset.iter_internal_ref_bundles():
                yield from zip((each.num_rows for each in bundle.metadata), bundle.block_refs)
            return
        # A `DataIterator`, or a release of Ray that streams only the blocks themselves.
        for block in dataset.iter_batches(batch_size=None, batch_format="numpy"):
            columns = dict(block) if isinstance(block, Mapping) else {"data": block}
            yield max(map(len, columns.values()), default=0), ray.put(columns)


def _cut(spans: collections.deque[Span], rows: int) -> list[Span]:
    """Takes this many rows off the front."""
    taken = []
    while rows:
        span = spans.popleft()
        if span.rows > rows:
            spans.appendleft(Span(span.block, span.start + rows, span.rows - rows))
        taken.append(Span(span.block, span.start, min(span.rows, rows)))
        rows -= taken[-1].rows
    return taken


def _take(block: Any, positions: Any) -> Mapping[str, Any]:
    if isinstance(block, dict):
        return {name: values[positions] for name, values in block.items()}
    from ray.data.block import BlockAccessor

    rows = BlockAccessor.for_block(block).take(positions)
    columns: Mapping[str, Any] = BlockAccessor.for_block(rows).to_batch_format("numpy")
    return columns


def _bytes_of(values: Any) -> int:
    if isinstance(values, (str, bytes)):
        return len(values)
    if isinstance(values, np.ndarray) and values.dtype == object:
        return sum(map(_bytes_of, values.flat))
    return int(getattr(values, "nbytes", 8))


def _read_parquet(path: str) -> Any:
    """Recent releases of Ray pass over any file whose name does not end in `.parquet`."""
    import ray.data

    option = inspect.signature(ray.data.read_parquet).parameters.get("file_extensions")
    if option is None or not option.default:
        return ray.data.read_parquet(path)
    return ray.data.read_parquet(path, file_extensions=[*option.default, "pq", "parq"])
