"""Takes batches from Keras's iterator, and batches of row numbers many at a time.

A step leaves the reading code out of the processor's caches and Keras's input threads asleep, so
reading one batch between two steps costs several times as much. Numbers can be read early because
they are small, and no code of the user's runs to make them.
"""

from __future__ import annotations

import collections
import itertools
from typing import Any

import tensorflow as tf

from glue_ray_magics.train.keras.fitting import static_rows
from glue_ray_magics.train.keras.fitting.rows import Batch, Held, Rows

_BATCHES = 32
# They are kept on the iterator, which Keras may go on with after an epoch or a validation.
_ATTRIBUTE = "glue_ray_batches_ahead"


def next_batch(rows: Rows, source: Any, declared: Any) -> Batch:
    """`declared` is the iterator's spec, under Keras 2."""
    ahead: collections.deque[Batch] | None = getattr(source, _ATTRIBUTE, None)
    if ahead:
        return ahead.popleft()
    batch = _batch_of(rows, next(source), declared)
    are_numbers = batch.arrays and all(isinstance(array, Held) for array in batch.arrays)
    if are_numbers and isinstance(source, tf.data.Iterator):
        later = (_batch_of(rows, data, declared) for data in itertools.islice(source, _BATCHES))
        vars(source)[_ATTRIBUTE] = collections.deque(later)
    return batch


def _batch_of(rows: Rows, data: Any, declared: Any) -> Batch:
    batch = rows.batch_of(data)
    static_rows.note_what_is_known(batch, declared)
    return batch
