"""Starts each framework when a cell first uses it, and wraps cells in those that have started."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator, Sequence
from types import ModuleType

from glue_ray_magics.common.after_import import after_any_import
from glue_ray_magics.train.core.framework import Framework, Member
from glue_ray_magics.train.core.messages import Cell
from glue_ray_magics.train.worker.host import Host


class Members:
    """The worker's started frameworks. Iterating gives them."""

    def __init__(self, host: Host, frameworks: Sequence[Framework]) -> None:
        self._host = host
        self._frameworks = frameworks
        self._started: dict[str, Member] = {}
        self._joining: dict[str, list[ModuleType]] = {}
        self._running: tuple[Cell, contextlib.ExitStack] | None = None
        for framework in frameworks:
            after_any_import(framework.modules, functools.partial(self._imported, framework))

    def __iter__(self) -> Iterator[Member]:
        return iter(list(self._started.values()))

    def _imported(self, framework: Framework, module: ModuleType) -> None:
        modules = [module]
        if framework.name in self._joining:  # Its start imports another of its libraries.
            self._joining[framework.name].insert(-1, module)
            return
        if framework.name not in self._started:
            self._joining[framework.name] = modules
            try:
                self._started[framework.name] = framework.join(self._host)
            finally:
                del self._joining[framework.name]
            if self._running is not None:
                self._wrap(self._started[framework.name], *self._running)
        for each in modules:
            self._started[framework.name].imported(each)

    def _wrap(self, member: Member, cell: Cell, stack: contextlib.ExitStack) -> None:
        stack.enter_context(member.running(cell))
        self._host.workspace.namespace.update(member.names())

    @contextlib.contextmanager
    def receiving(self, cell: Cell) -> Iterator[None]:
        for framework in self._frameworks:
            self._host.workspace.namespace.update(dict.fromkeys(framework.names))
            if framework.name in cell.modes or framework.name in cell.joined:
                importlib.import_module(framework.modules[0])
        with contextlib.ExitStack() as stack:
            for member in self:
                stack.enter_context(member.receiving(cell))
            yield

    @contextlib.contextmanager
    def running(self, cell: Cell) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for member in self:
                self._wrap(member, cell, stack)
            self._running = cell, stack
            try:
                yield
            finally:
                self._running = None
