"""Lets the leader undo a step that a worker's death has cut short.

Copying the variables before every step would slow a small model by a tenth. So they are copied now
and then, and the batches since are kept, to be run again.
"""

from __future__ import annotations

import time
from typing import Any, Generic, TypeVar

from glue_ray_magics.train.keras.fitting.rows import Batch

Step = TypeVar("Step")

# A copy lasts this many times as long as it took, so that copying costs under 1% of the time.
_LIFETIMES = 200
_MOST_SECONDS = 30.0
_MOST_BYTES = 256 * 2**20


class Journal(Generic[Step]):
    """The leader calls `begin` before each divided step, and `add` after it."""

    def __init__(self) -> None:
        self._step: Step | None = None
        self._copies: list[tuple[Any, Any]] = []
        self._batches: list[Batch] = []
        self._bytes = 0
        self._expiry = 0.0
        self.is_mid_step = False

    def expire(self) -> None:
        """Something other than a step may have changed the variables."""
        self._expiry = 0.0

    def begin(self, step: Step, variables: list[Any]) -> None:
        now = time.monotonic()
        if step is not self._step or now >= self._expiry or self._bytes > _MOST_BYTES:
            self._step, self._copies, self._batches, self._bytes = step, [], [], 0
            self._copies = [(variable, variable.numpy()) for variable in variables]
            self._expiry = now + min(_MOST_SECONDS, _LIFETIMES * (time.monotonic() - now))
        self.is_mid_step = True

    def add(self, batch: Batch) -> None:
        self._batches.append(batch)
        self._bytes += sum(getattr(array, "nbytes", 0) for array in batch.arrays or ())
        self.is_mid_step = False

    def rewind(self) -> tuple[Step, list[Batch]]:
        """Restores the copies. Returns their step, and the batches that it has finished since."""
        assert self._step is not None
        for variable, value in self._copies:
            variable.assign(value, read_value=False)
        return self._step, self._batches
