"""Sums an array across ranks that share a machine, through shared memory.

Sent over sockets, gradients take a third of a step's processor time on a small machine.

Each rank writes into its own slot and waits until all have, then adds the slots in rank order, so
all get the same bits. Rounds use two sets of slots in turn: a rank can reach round n + 2 only
after every rank has arrived at n + 1, and so has finished reading round n.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import shutil
import tempfile
from typing import Any

import numpy as np

from glue_ray_magics.train.core.rank import Rank

SLOT_BYTES = 2 * 2**20


class SharedSum:
    """Called with an array by every rank, it returns their sum."""

    def __init__(self, folder: str, index: int, size: int) -> None:
        with open(os.path.join(folder, "slots"), "r+b") as file:
            memory = mmap.mmap(file.fileno(), 0)
        self._slots = np.frombuffer(memory, np.uint8).reshape(2, size, -1)
        self._wake_ups = [os.open(os.path.join(folder, str(n)), os.O_RDWR) for n in range(size)]
        self._index = index
        self._rounds = 0

    @classmethod
    def connect(cls, rank: Rank) -> SharedSum | None:
        """Every rank must call this. All get None unless all can open rank 0's files."""
        folder = shared = None
        with contextlib.ExitStack() as stack:
            if rank.is_chief:
                with contextlib.suppress(OSError):
                    made = tempfile.mkdtemp(prefix="glue-ray-")
                    # Once they are open the files need no names, so a killed group leaves none.
                    stack.callback(shutil.rmtree, made, ignore_errors=True)
                    folder = _create_files(made, rank.size)
            folder = rank.exchange("sharing memory", folder)[0]
            with contextlib.suppress(OSError):
                shared = None if folder is None else cls(folder, rank.index, rank.size)
            return shared if all(rank.exchange("sharing memory", shared is not None)) else None

    def __call__(self, values: Any) -> Any:
        total = np.empty_like(values)
        per_round = self._slots.shape[-1] // values.itemsize
        for start in range(0, len(values), per_round):
            part = total[start : start + per_round]
            slots = [slot[: part.nbytes].view(part.dtype) for slot in self._slots[self._rounds % 2]]
            slots[self._index][:] = values[start : start + per_round]
            self._wait_for_all()
            with np.errstate(all="ignore"):  # A loss scale is meant to overflow now and then.
                np.add(slots[0], slots[1], out=part)
                for slot in slots[2:]:
                    part += slot
        return total

    def _wait_for_all(self) -> None:
        self._rounds += 1
        for other, wake_up in enumerate(self._wake_ups):
            if other != self._index:
                os.write(wake_up, b".")
        # A byte meant for the next round counts too: its sender has seen all arrive at this one.
        missing = len(self._wake_ups) - 1
        while missing:
            missing -= len(os.read(self._wake_ups[self._index], missing))


def _create_files(folder: str, size: int) -> str:
    with open(os.path.join(folder, "slots"), "wb") as file:
        # Written out, so that a full disk is an error now and not a crash later.
        file.write(bytes(2 * size * SLOT_BYTES))
    for index in range(size):
        os.mkfifo(os.path.join(folder, str(index)))
    return folder
