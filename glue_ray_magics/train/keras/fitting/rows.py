"""How the rows of each batch reach the ranks.

There are three ways. Keras reads most input on the leader, which sends each follower its part; the
followers help to load it (`SharedInput`). For arrays that every rank holds, Keras is given the
rows' numbers instead, and only those are sent.
`shard(...)`, and data of which each rank has its own, go through a `Feed` that all ranks read.
"""

from __future__ import annotations

import contextlib
import dataclasses
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from glue_ray_magics.keras_state.keras_private import is_tf_dataset
from glue_ray_magics.train.data import batches, feed, sources
from glue_ray_magics.train.data.feed import Feed, Layout
from glue_ray_magics.train.data.shards import Shard
from glue_ray_magics.train.errors import DataError
from glue_ray_magics.train.keras import inputs, tf_private
from glue_ray_magics.train.keras.fitting.orders import Kind
from glue_ray_magics.train.keras.fitting.step import flattened
from glue_ray_magics.train.keras.shared_input import SharedInput
from glue_ray_magics.train.worker.host import Host

# A row's number is this mark, then its array's position in `Rows.tables`, then its own.
_MARK, _MARK_SHIFT, _TABLE_SHIFT = 0x5A3C, 48, 36
_STEPS = {Kind.TRAIN: "steps_per_epoch", Kind.TEST: "steps", Kind.PREDICT: "steps"}


class Held(NamedTuple):
    """Stands for these rows of an array that every rank holds."""

    table: int
    rows: Any


@dataclasses.dataclass
class Batch:
    """One global batch, as the leader has it."""

    nesting: Any
    layouts: tuple[Layout, ...] | None  # None if it is not all rows
    rows: int
    arrays: list[Any] | None  # None while the ranks hold their parts of a feed's step
    counts: list[int] | None = None  # the sizes of those parts
    has_static_rows: bool = False  # whether one process's trace would know `rows`


class Rows:
    """The input of one call. Every rank makes one from its own arguments."""

    def __init__(self, host: Host, kind: Kind, arguments: dict[str, Any], floatx: str) -> None:
        """`arguments` are the Keras method's, by name. The leader's are changed in place."""
        self._rank = host.rank
        self._shared = SharedInput(host.rank, host.workspace.namespace)
        self._kind = kind
        self._arguments = arguments
        self._floatx = floatx
        self._given = {kind: [arguments.get(name) for name in ("x", "y", "sample_weight")]}
        if (held_out := arguments.get("validation_data")) is not None:
            parts = held_out if isinstance(held_out, (tuple, list)) else [held_out]
            self._given[Kind.TEST] = [*parts, None, None][:3]
        self._tables: list[Any] = []
        self._batch_size = arguments.get("batch_size")
        self.takes_only_rows = True  # as Keras's own steps do
        self._class_weight = arguments.get("class_weight")
        self.feeds: dict[Kind, Feed] = {}
        self._replaced: set[Kind] = set()
        self._casts: set[Kind] = set()
        self._epochs: dict[Kind, Iterator[feed.Step]] = {}
        self.part: list[Any] = []  # this rank's, of the feed's latest step

    @property
    def stateful(self) -> list[object]:
        """Inputs that reading may change, such as a `Sequence` that counts epochs."""
        return [x for x, _, _ in self._given.values() if inputs.is_indexed(x)]

    def are_read_by_keras(self, kind: Kind) -> bool:
        """Whether Keras has the call's own input, and not row numbers or a feed's ticks."""
        # Without validation data, a fit's test batches are split off its own input.
        return (kind if kind in self._given else self._kind) not in self._replaced

    def summary(self) -> dict[Kind, Any]:
        """For each input, something that is equal on ranks which hold the same rows."""
        return {kind: self._summarise(*given) for kind, given in self._given.items()}

    def _summarise(self, x: Any, y: Any, weights: Any) -> Any:
        if is_tf_dataset(x):
            return self._rank.index if inputs.is_never_divided(x) else tf_private.shards_of(x)
        leaves = [leaf for leaf in tf.nest.flatten((x, y, weights)) if getattr(leaf, "shape", ())]
        return [inputs.sample_digest(leaf) for leaf in leaves if len(leaf.shape)]

    @contextlib.contextmanager
    def opened(self, method: str, differing: set[Kind], shares_arrays: bool) -> Iterator[None]:
        """`differing` are the inputs of which the ranks hold different rows."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._shared.close)
            for kind, (x, y, weights) in list(self._given.items()):
                if kind in differing or isinstance(x, Shard):
                    self._open_feed(stack, method, kind)
                elif not method.endswith("_on_batch"):
                    self._refuse_what_keras_would(method, kind, x, y, weights)
                    if shares_arrays:
                        self._number_rows(kind, x, y, weights)
                    self._share_loading(kind, x)
            yield

    def _share_loading(self, kind: Kind, x: Any) -> None:
        shared = self._shared.share(kind.value, x)
        name = "x" if kind is self._kind else "validation_data"
        if shared is not x and self._arguments.get(name) is x:
            self._arguments[name] = shared

    def _steps_name(self, kind: Kind) -> str:
        return _STEPS[kind] if kind is self._kind else "validation_steps"

    def _refuse_what_keras_would(self, method: str, kind: Kind, *given: Any) -> None:
        """Keras's own words for these name neither the cause nor the next step."""
        x, arguments = given[0], self._arguments
        if arguments.get("batch_size") is not None:
            sources.check_batch_size(arguments["batch_size"])
        if is_tf_dataset(x):
            specs = [getattr(spec, "shape", None) for spec in tf.nest.flatten(x.element_spec)]
            if self.takes_only_rows and any(
                shape is not None and shape.rank == 0 for shape in specs
            ):
                raise DataError(batches.NO_BATCH_AXIS)
            if arguments.get(self._steps_name(kind)) is None and inputs.Pipeline(x).is_endless:
                raise feed.endless(method if kind is self._kind else "validation")
        elif x is None or sources.is_ray_dataset(x):
            sources.source_of(x)
        else:
            leaves = tuple(leaf for leaf in tf.nest.flatten(given) if leaf is not None)
            are_arrays = leaves and all(isinstance(leaf, np.ndarray) for leaf in leaves)
            if are_arrays and not batches.count_rows(leaves):
                raise DataError(f"The data has no rows, so there is nothing to {method}.")

    def _give_keras(self, kind: Kind, x: Any, y: Any, weights: Any) -> None:
        self._replaced.add(kind)
        if kind is not self._kind:
            given = (x, y) if weights is None else (x, y, weights)
            self._arguments["validation_data"] = x if is_tf_dataset(x) else given
            return
        for name, value in (("x", x), ("y", y), ("sample_weight", weights)):
            if name in self._arguments:
                self._arguments[name] = value

    def _number_rows(self, kind: Kind, x: Any, y: Any, weights: Any) -> None:
        def numbered(leaf: Any) -> Any:
            if type(leaf) not in (np.ndarray, np.memmap) or leaf.dtype.kind not in "fiub":
                return leaf
            self._tables.append(leaf)
            first = _MARK << _MARK_SHIFT | (len(self._tables) - 1) << _TABLE_SHIFT
            return first + np.arange(len(leaf), dtype=np.int64)

        if any(isinstance(leaf, np.ndarray) for leaf in tf.nest.flatten(x)):
            # Keras looks at the labels themselves to weigh classes.
            labels = y if self._class_weight else tf.nest.map_structure(numbered, y)
            self._give_keras(kind, tf.nest.map_structure(numbered, x), labels, weights)

    def _open_feed(self, stack: contextlib.ExitStack, method: str, kind: Kind) -> None:
        arguments, is_main = self._arguments, kind is self._kind
        size = arguments.get("batch_size" if is_main else "validation_batch_size")
        x, y, weights = self._given[kind]
        data = inputs.shard_of(self._rank, x, y, weights, size)
        held_out = None
        if is_main and arguments.get("validation_split") and Kind.TEST not in self._given:
            fraction, size = (
                arguments.pop("validation_split"),
                arguments.get("validation_batch_size"),
            )
            data, held_out = inputs.split(data, fraction, size)
        if method.endswith("_on_batch"):
            data = dataclasses.replace(data, batch_size=2**62)
        if is_main:
            self._batch_size = data.batch_size
        self._start_feed(stack, method if is_main else "validation", kind, data)
        if held_out is not None:
            self._start_feed(stack, "validation", Kind.TEST, held_out)

    def _start_feed(
        self, stack: contextlib.ExitStack, purpose: str, kind: Kind, data: Shard
    ) -> None:
        arguments = self._arguments
        shuffle = arguments.get("shuffle", True) if data.shuffle is None else data.shuffle
        # Drawn from `random`, so that `keras.utils.set_random_seed` fixes the order of the rows.
        seed = random.getrandbits(63) if purpose == "fit" else None
        size = data.batch_size or self._batch_size
        limit = arguments.pop(self._steps_name(kind), None)
        source = Feed(
            self._rank, data.source, size, purpose == "fit" and bool(shuffle), purpose, limit, seed
        )
        self.feeds[kind] = stack.enter_context(source)
        if not isinstance(data.source, inputs.Pipeline):
            self._casts.add(kind)
        # Keras only counts the steps.
        if purpose.endswith("_on_batch"):
            ticks = np.zeros(1)
        elif source.steps is None:
            ticks = tf.data.Dataset.range(2**62).filter(lambda _: True)
        elif source.steps:
            ticks = tf.data.Dataset.range(source.steps)
        else:
            raise DataError(f"The data has no rows, so there is nothing to {purpose}.")
        self._give_keras(kind, ticks, None, None)
        if kind is self._kind:
            arguments.pop("class_weight", None)

    def advance(self, kind: Kind, starts_epoch: bool) -> Batch | None:
        """Every rank takes the feed's next step. None at the end of an epoch."""
        source = self.feeds[kind]
        if starts_epoch:
            if kind is not Kind.TRAIN or not source.has_limit:
                source.rewind()
            self._epochs[kind] = source.epoch()
        step = next(self._epochs[kind], None)
        if step is None:
            return None
        step = inputs.with_class_weights(step, self._class_weight if kind is Kind.TRAIN else None)
        nesting, self.part = flattened(inputs.as_keras_gives(step.parts[0]))
        layouts = [layout for layout in tf.nest.flatten(step.layout) if layout is not None]
        if kind in self._casts:
            layouts = [inputs.with_floatx(layout, self._floatx) for layout in layouts]
        return Batch(nesting, tuple(layouts), sum(step.counts), None, step.counts)

    def batch_of(self, data: Any) -> Batch:
        """What Keras has read, on the leader."""
        self._shared.mention_obstacle()
        nesting, arrays = flattened(data)
        if not arrays or not all(len(array.shape) for array in arrays):
            return Batch(nesting, None, 0, [self._held(array) for array in arrays])
        lengths = {batches.count_rows(array) for array in arrays}
        arrays = [self._held(array) for array in arrays]
        layouts = tuple(map(self._layout, arrays)) if len(lengths) == 1 else None
        return Batch(nesting, layouts, max(lengths), arrays)

    def _held(self, array: Any) -> Any:
        is_numbers = isinstance(array, np.ndarray) and array.dtype == np.int64 and array.ndim == 1
        if not (self._tables and is_numbers and len(array) and array[0] >> _MARK_SHIFT == _MARK):
            return array
        table = int(array[0]) % 2**_MARK_SHIFT >> _TABLE_SHIFT
        return Held(table, array % 2**_TABLE_SHIFT)

    def _layout(self, array: Any) -> Layout:
        if isinstance(array, Held):
            return inputs.with_floatx(feed.layout_of(self._tables[array.table]), self._floatx)
        layout: Layout = feed.layout_of(array)
        return layout

    def values(self, arrays: list[Any]) -> list[Any]:
        """With the rows themselves in the place of their numbers."""
        return [self._rows_of(each) if isinstance(each, Held) else each for each in arrays]

    def _rows_of(self, held: Held) -> Any:
        rows = self._tables[held.table][held.rows]
        return rows.astype(self._floatx, copy=False) if rows.dtype.kind == "f" else rows


def cut(arrays: list[Any], counts: list[int]) -> list[list[Any]]:
    """Each rank's part."""
    pieces = [
        [Held(each.table, rows) for rows in batches.cut(each.rows, counts)]
        if isinstance(each, Held)
        else batches.cut(each, counts)
        for each in arrays
    ]
    return list(map(list, zip(*pieces)))
