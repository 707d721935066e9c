"""A worker's process-wide settings: the session's before a cell, and what the cell changed."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Sequence
from types import ModuleType

import numpy as np

from glue_ray_magics.common import surroundings
from glue_ray_magics.train.core.framework import Framework
from glue_ray_magics.train.core.messages import Cell
from glue_ray_magics.train.core.process_state import ProcessState, State


class RankState(ProcessState):
    """The worker calls `expect_cell` as a cell arrives, and the rest in the cells' thread."""

    def __init__(self, frameworks: Sequence[Framework]) -> None:
        super().__init__(frameworks)
        self._lockstep: State = {}
        self._before: State | None = None  # as the cell's own code began
        self._session_has: frozenset[str] = frozenset()
        surroundings.here().lead()
        self.watch_imports()

    def expect_cell(self, cell: Cell) -> None:
        """Unlike the cell, this cannot be interrupted, so no change is lost."""
        surroundings.here().take_home(cell.home)
        surroundings.here().take_folder(cell.directory)
        self._lockstep = {
            name: entries for name, entries in cell.state.items() if self.settings[name].in_lockstep
        }
        self._session_has = cell.libraries
        self._before = None
        self.expect(cell.state)

    def start_cell(self) -> None:
        """Called once the session's values are rebuilt, which has drawn numbers and names."""
        self.expect(self._lockstep)
        self.settle()
        self._before = self.read()  # on every rank, since any may end the cell as rank 0

    def changed(self) -> State:
        """On rank 0, after a cell: what the session is to take over."""
        changes = {} if self._before is None else self.changes(self._before, self.read())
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
