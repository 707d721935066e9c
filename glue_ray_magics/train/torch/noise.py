"""Random numbers in a loop over `shard(...)`: each rank draws its own, and a seeded run repeats.

Rank 0 keeps the stream that one process would have. For the length of a loop the others take
streams that follow from it, and afterwards they rejoin it.
"""

from __future__ import annotations

import pickle
import random
import zlib
from typing import Any

import numpy as np
import torch

from glue_ray_magics.train.torch import process_state
from glue_ray_magics.train.worker.host import Host

_OTHER_DRAWS = (
    "This loop draws random numbers, as dropout does. Each row gets its own and a seeded run "
    "repeats, but they are not the ones that one process would draw."
)


def torch_digest() -> int:
    digest = zlib.crc32(torch.get_rng_state().numpy())
    if torch.cuda.is_initialized():
        digest = zlib.crc32(torch.cuda.get_rng_state().numpy(), digest)
    return digest


def python_digest() -> int:
    """Of Python's and NumPy's global generators."""
    return zlib.crc32(pickle.dumps((random.getstate(), np.random.get_state(legacy=False))))


def reseed_python(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


def seed_for(index: int, base: int) -> int:
    return int(np.random.SeedSequence([index, base % 2**64]).generate_state(1)[0])


def _states() -> Any:
    return process_state.read_random(), random.getstate(), np.random.get_state(legacy=False)


def _take(states: Any) -> None:
    process_state.write_random(states[0])
    random.setstate(states[1])
    np.random.set_state(states[2])


class Noise:
    """One for each cell. Loops call it on all ranks alike."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._undrawn = 0
        self._is_python_apart = False
        self._is_postponed = False
        self._shared: Any = None  # while the ranks are apart: the states that they last shared

    def join(self) -> None:
        """After a meeting of the ranks, at the start and the end of a loop."""
        is_chief = self._host.rank.is_chief
        states = self._host.links.broadcast("random states", _states() if is_chief else None)
        if not is_chief:
            _take(states)
        self._is_python_apart, self._shared = False, None

    def part(self, is_postponed: bool = False) -> None:
        """Once the order of the rows has been drawn, or if postponed after the next step.

        Python's generators stay together for now, since a step may toss one coin for its batch.
        """
        self._shared, self._is_postponed = self._shared or _states(), is_postponed
        if (index := self._host.rank.index) and not is_postponed:
            torch.manual_seed(seed_for(index, torch_digest()))
        self.mark()

    def stepped(self) -> None:
        if self._is_postponed:
            self._shared = None
            self.part()

    def leave(self) -> None:
        """As `join`, after a `break`, where the ranks cannot meet."""
        shared, self._shared = self._shared, None
        if shared is None or self._host.rank.size == 1:
            return
        if self.has_drawn() or self._is_python_apart:
            self.tell()
            _take(shared)
        elif not self._host.rank.is_chief:
            process_state.write_random(shared[0])

    def mark(self) -> None:
        """What has been drawn so far was not for a rank's own rows."""
        self._undrawn = torch_digest()

    def has_drawn(self) -> bool:
        return torch_digest() != self._undrawn and not self._is_postponed

    def view(self, is_thorough: bool) -> Any:
        """What a rank tells the others at `backward`."""
        return self.has_drawn(), python_digest() if is_thorough else None

    def hear(self, views: list[Any]) -> None:
        if len({digest for _, digest in views} - {None}) > 1:
            self.part_python()
        elif any(has_drawn for has_drawn, _ in views):
            self.tell()

    def part_python(self) -> None:
        """For a loop that is seen to draw from those for each row."""
        if (index := self._host.rank.index) and not self._is_python_apart:
            reseed_python(seed_for(index, python_digest()))
        self._is_python_apart = True
        self.tell()

    def tell(self) -> None:
        if self._host.rank.size > 1:
            self._host.rank.say_once(_OTHER_DRAWS)
