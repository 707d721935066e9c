"""One step's batch, before it has been read."""

from __future__ import annotations

import time
import zlib
from dataclasses import dataclass
from typing import Callable

import numpy as np
import tensorflow as tf

from glue_ray_magics.train.keras import inputs
from glue_ray_magics.train.keras.fitting.leader import Plan
from glue_ray_magics.train.keras.fitting.orders import Kind
from glue_ray_magics.train.keras.fitting.rows import Batch, Rows

# What reading raises at the end of the input.
ENDS = (StopIteration, tf.errors.OutOfRangeError)


@dataclass
class Reading:
    """`Epochs` makes one for each step that Keras asks for. A resuming fit may leave it unread."""

    kind: Kind
    plan: Plan
    source: object  # Keras's iterator
    reader: Callable[[], Batch | None]
    starts_execution: bool  # False for a later one of `steps_per_execution`
    batch: Batch | None = None
    seconds: float = 0.0
    is_skipped: bool = False

    def read(self) -> Batch | None:
        began = time.monotonic()
        self.batch = self.reader()
        self.seconds = time.monotonic() - began
        return self.batch


def digest_of(rows: Rows, batch: Batch) -> str:
    """Equal for equal batches, however many workers share them."""
    if batch.arrays is None:  # Of a feed's batch, only the first row is sure to be rank 0's.
        arrays = [array[:1] for array in rows.part if isinstance(array, np.ndarray)]
    else:
        arrays = [array for array in rows.values(batch.arrays) if len(array.shape)]
    return str(zlib.crc32(b"".join(map(inputs.sample_digest, arrays))))
