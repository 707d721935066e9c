"""Lets every rank load batches of a `Sequence` or `PyDataset`.

Keras keeps the user's object, and calls its `__len__` and its hooks as ever. Only the loop that
loads a pass's batches is replaced, and that takes its order from Keras's own loop. The private
names of Keras that this needs are all here.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import itertools
import sys
from collections.abc import Iterator
from typing import Any, Callable

import numpy as np

from glue_ray_magics.train.data.shared_reader import SharedReader
from glue_ray_magics.train.keras import pipelines, tf_private

AHEAD = 512  # Only positions wait in this queue.


class _Positions:
    """Stands for a sequence in Keras's loop, which then yields the order of a pass."""

    def __init__(self, sequence: Any) -> None:
        self._sequence = sequence

    def __len__(self) -> int:
        return len(self._sequence)

    @property
    def num_batches(self) -> Any:
        return self._sequence.num_batches

    def __getitem__(self, position: int) -> int:
        return position


def opener(sequence: Any) -> Callable[[int], Any]:
    load: Callable[[int], Any] = sequence.__getitem__
    return load


def batches_of(sequence: Any, order: Iterator[int], reader: SharedReader) -> Iterator[Any]:
    coming: collections.deque[tuple[int, int]] = collections.deque()
    for step in itertools.count():
        more = itertools.islice(order, reader.ahead - len(coming))
        coming.extend((reader.expect(position), position) for position in more)
        if not coming:
            return
        ticket, position = coming.popleft()
        found = reader.take(ticket, starts_pass=step == 0)
        if found is None:
            found = (_own_arrays(sequence[position]),)
            reader.loaded(ticket, found[0])
        yield found[0]


def _own_arrays(batch: Any) -> Any:
    """A sequence may fill one buffer again and again, and TensorFlow does not always copy it."""
    if type(batch) in (tuple, list):
        return type(batch)(map(_own_arrays, batch))
    if type(batch) is dict:
        return {key: _own_arrays(value) for key, value in batch.items()}
    return batch.copy() if type(batch) is np.ndarray else batch


@contextlib.contextmanager
def shared(sequence: Any, reader: SharedReader) -> Iterator[None]:
    """Inside this, Keras reads `sequence` through `reader`, unless it has workers of its own."""
    packages = (cls.__module__.partition(".")[0] for cls in type(sequence).__mro__)
    keras = sys.modules[next(name for name in packages if name in ("keras", "tf_keras"))]
    root = tf_private.source_of(keras)
    if tf_private.is_keras_3(keras):
        module = sys.modules[f"{root}.trainers.data_adapters.py_dataset_adapter"]
        adapter, loop, wrap = module.PyDatasetAdapter, "_get_iterator", _for_keras_3
        getter, held = "get_tf_dataset", "py_dataset"
    else:
        module = sys.modules[f"{root}.engine.data_adapter"]
        adapter, loop, wrap = module.KerasSequenceAdapter, "_handle_multiprocessing", _for_keras_2
        getter, held = "get_dataset", "_keras_sequence"
    stock_loop, stock_getter = getattr(adapter, loop), getattr(adapter, getter)

    def get_dataset(self: Any) -> Any:
        dataset = stock_getter(self)
        return pipelines.untuned(dataset) if getattr(self, held) is sequence else dataset

    setattr(adapter, loop, wrap(stock_loop, sequence, reader))
    setattr(adapter, getter, get_dataset)
    try:
        yield
    finally:
        setattr(adapter, loop, stock_loop)
        setattr(adapter, getter, stock_getter)


def _for_keras_2(stock: Any, sequence: Any, reader: SharedReader) -> Callable[..., Any]:
    def make_generator(adapter: Any, x: Any, workers: int, forks: bool, queue_size: int) -> Any:
        if x is not sequence or workers > 1 or forks:
            return stock(adapter, x, workers, forks, queue_size)
        order = stock(adapter, _Positions(x), workers, forks, queue_size)
        return lambda: batches_of(x, order(), reader)

    return make_generator


def _for_keras_3(stock: Any, sequence: Any, reader: SharedReader) -> Callable[..., Any]:
    def get_iterator(adapter: Any) -> Any:
        if adapter.py_dataset is not sequence or adapter.enqueuer is not None:
            return stock(adapter)
        blank = copy.copy(adapter)
        blank.py_dataset, blank._standardize_batch = _Positions(sequence), lambda batch: batch
        return map(adapter._standardize_batch, batches_of(sequence, stock(blank), reader))

    return get_iterator
