"""A worker's process-wide settings: the session's before a cell, and what the cell changed."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from glue_ray_magics.common import seeding
from glue_ray_magics.train.core.framework import Framework
from glue_ray_magics.train.core.messages import Cell
from glue_ray_magics.train.core.process_state import ProcessState, State, encode
from glue_ray_magics.train.core.settings import GENERATORS, Setting, fresh_state


class RankState(ProcessState):
    """The worker calls `expect_cell` as a cell arrives, and the rest in the cells' thread."""

    def __init__(self, frameworks: Sequence[Framework], is_chief: bool) -> None:
        super().__init__(frameworks)
        self._is_chief = is_chief
        self._lockstep: State = {}
        self._before: State | None = None  # as the cell's own code began, on rank 0
        self._session_has: frozenset[str] = frozenset()
        self._apart: list[Setting] = []  # the generators that the ranks do not share in this cell
        self._own_streams: dict[str, Any] = {}
        seeding.watch()
        self.watch_imports()

    def expect_cell(self, cell: Cell) -> None:
        """Unlike the cell, this cannot be interrupted, so no change is lost."""
        state = dict(cell.state)
        self._apart = [
            generator
            for generator in GENERATORS
            if "rank" in cell.usage.reads and not state[generator.name]["seeded"]
        ]
        for generator in () if self._is_chief else self._apart:
            own = self._own_streams.get(generator.name) or encode(fresh_state(generator))
            state[generator.name] = {"state": own, "seeded": False}
        self._lockstep = {
            n: entries for n, entries in state.items() if self.settings[n].in_lockstep
        }
        self._session_has = cell.libraries
        self._before = None
        self.expect(state)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Entered once the session's values are rebuilt, which has drawn numbers and names."""
        self.expect(self._lockstep)
        self.settle()
        self._before = self.read() if self._is_chief else None
        try:
            yield
        finally:
            for generator in self._apart:
                self._own_streams[generator.name] = self.entries(generator)["state"]

    def changed(self) -> State:
        """On rank 0, after a cell: what the session is to take over."""
        if self._before is None:
            return {}
        changes = self.changes(self._before, self.read())
        for generator in self._apart:
            # A cell that reads `rank` may have seeded each rank differently.
            del changes[generator.name]["seeded"]
        return {name: each for name, each in changes.items() if self.settings[name].comes_back}

    @contextlib.contextmanager
    def importing(self, module: ModuleType) -> Iterator[None]:
        """An import draws random numbers, but in the session this one would have done nothing."""
        python, numpy = random.getstate(), np.random.get_state(legacy=False)
        yield
        if module.__name__ in self._session_has:
            random.setstate(python)
            np.random.set_state(numpy)

    def imported(self, module: ModuleType) -> None:
        super().imported(module)
        for name, setting in self.settings.items():
            if self._before is not None and setting.module == module.__name__:
                self._before[name] = self.entries(setting)
