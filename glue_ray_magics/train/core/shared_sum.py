"""Sums an array across ranks that share a machine, through shared memory.

Sent over sockets, gradients take a third of a step's processor time on a small machine.

Each rank writes into its own slot and waits until all have, then adds the slots in rank order, so
all get the same bits. Rounds use two sets of slots in turn: a rank can reach round n + 2 only
after every rank has arrived at n + 1, and so has finished reading round n.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import tempfile
from typing import Any, Callable

import numpy as np

SLOT_BYTES = 2 * 2**20
ALIGNMENT = 64  # bytes


def aligned(size: int, dtype: Any) -> Any:
    """A flat array whose memory is aligned, so that a framework can use it where it is."""
    length = size * np.dtype(dtype).itemsize
    memory = np.empty(length + ALIGNMENT, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % ALIGNMENT
    return memory[start : start + length].view(dtype)


class SharedSum:
    """One rank's view of the slots. `Links` makes it, and uses it for large sums."""

    def __init__(self, path: str, index: int, size: int) -> None:
        with open(path, "r+b") as file:
            memory = mmap.mmap(file.fileno(), 0)
        self._slots = np.frombuffer(memory, np.uint8).reshape(2, size, -1)
        self._index = index
        self._rounds = 0

    @classmethod
    def connect(
        cls, index: int, size: int, gather_all: Callable[[str, Any], list[Any]]
    ) -> SharedSum | None:
        """Every rank must call this. All get None unless all can open rank 0's file."""
        path = shared = None
        with contextlib.ExitStack() as stack:
            if index == 0:
                with contextlib.suppress(OSError):
                    # Once it is open the file needs no name, so a killed group leaves none.
                    file = stack.enter_context(tempfile.NamedTemporaryFile(prefix="glue-ray-"))
                    # Written out, so that a full disk is an error now and not a crash later.
                    file.write(bytes(2 * size * SLOT_BYTES))
                    file.flush()
                    path = file.name
            path = gather_all("sharing memory", path)[0]
            with contextlib.suppress(OSError):
                shared = None if path is None else cls(path, index, size)
            return shared if all(gather_all("sharing memory", shared is not None)) else None

    def next_slot(self, size: int, dtype: Any) -> Any:
        """If they fit, where `sum` would copy this many values to. Filling it saves that copy."""
        slot = self._slots[self._rounds % 2][self._index].view(dtype)
        return slot[:size] if size <= len(slot) else np.empty(size, dtype)

    def sum(self, values: Any, wait_for_all: Callable[[], object]) -> Any:
        total = aligned(len(values), values.dtype)
        per_round = self._slots.shape[-1] // values.itemsize
        for start in range(0, len(values), per_round):
            part = total[start : start + per_round]
            slots = [slot[: part.nbytes].view(part.dtype) for slot in self._slots[self._rounds % 2]]
            slots[self._index][:] = values[start : start + per_round]
            self._rounds += 1
            wait_for_all()
            with np.errstate(all="ignore"):  # A loss scale is meant to overflow now and then.
                np.add(slots[0], slots[1], out=part)
                for slot in slots[2:]:
                    part += slot
        return total
