"""A worker's variables: what arrives before a cell, and what goes back after it."""

from __future__ import annotations

import ast
import contextlib
import gc
import importlib
import os
import threading
import types
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, Callable

from glue_ray_magics.common import surroundings
from glue_ray_magics.common.cloud_pickle import UnpicklableError
from glue_ray_magics.train.core import garbage, large_arrays
from glue_ray_magics.train.core.framework import Framework
from glue_ray_magics.train.core.messages import RESULT, Cell, NameWanted, Returns, Shown, Snapshot
from glue_ray_magics.train.core.packing import Fingerprint, Packed, Packer, remember_source
from glue_ray_magics.train.core.rank import Rank
from glue_ray_magics.train.errors import TravelError
from glue_ray_magics.train.worker import main_module
from glue_ray_magics.train.worker.rank_state import RankState

_MISSING = object()


class _Recorder(MutableMapping[str, Any]):
    """The namespace as a cell's locals. It sees even an assignment that changes nothing."""

    def __init__(self, namespace: dict[str, Any], assigned: set[str]) -> None:
        self._namespace = namespace
        self._assigned = assigned

    def __getitem__(self, name: str) -> Any:
        return self._namespace[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._namespace[name] = value
        self._assigned.add(name)

    def __delitem__(self, name: str) -> None:
        del self._namespace[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._namespace)

    def __len__(self) -> int:
        return len(self._namespace)


class Workspace:
    """The namespace that cells run in. The worker calls it before, for and after each cell."""

    def __init__(self, frameworks: Sequence[Framework], rank: Rank) -> None:
        self._on_request: set[str] = set()
        self._request_lock = threading.RLock()
        self._rank, self._pid = rank, os.getpid()
        self.namespace = main_module.install(self._request)
        self.packer = Packer(self.namespace, frameworks)
        self.state = RankState(frameworks)
        self._reports = rank.is_chief  # only rank 0 keeps track of changes in place
        self._registered: dict[str, object] = {}
        self._fingerprints: dict[str, Fingerprint] = {}
        self._before: dict[str, Any] = {}
        self._stored: set[str] = set()
        self._result: Any = None
        self._has_garbage = False

    def receive(self, cell: Cell) -> None:
        self._cell, self._stored, self._result = cell, set(), None
        self._before = dict(self.namespace)
        self.packer.unpack(cell.registrations, in_place=False)
        for name in (*cell.drop, *cell.payloads):
            self._has_garbage |= _may_be_cyclic(self.namespace.pop(name, None))
            self._before.pop(name, None)
            self._fingerprints.pop(name, None)
        try:
            payloads = large_arrays.fetch(cell.payloads, self._rank)
            loaded, failed = self.packer.unpack(payloads, in_place=False)
            self.namespace.update(loaded)
        finally:
            cell.payloads = {}
            self._before = dict(self.namespace)
        for name, error in failed.items():
            raise TravelError(
                f"`{name}` could not be rebuilt on the workers ({type(error).__name__}: {error}). "
                "Create it inside the cell. If a module is missing there, add it with "
                "%additional_python_modules or %extra_py_files."
            )
        for module in cell.imports:
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
        if self._reports:
            self._registered = self.packer.registrations()
            read: dict[str, Any] = {}
            for name in self._wanted(set(cell.usage.reads)) - self._fingerprints.keys():
                with contextlib.suppress(Exception):
                    packed = self.packer.pack(self.namespace[name], read)
                    self._fingerprints[name] = packed.fingerprint()

    def _wanted(self, touched: set[str]) -> set[str]:
        """Those of these names that would go back to the session if they changed."""
        wanted = self._cell.bring_back
        present = self.namespace.keys() - self.packer.reserved
        return (touched if wanted is None else touched & wanted) & present

    def execute(self) -> None:
        cell = self._cell
        remember_source(cell.filename, cell.source.splitlines(keepends=True))
        tree = ast.parse(cell.source, cell.filename)
        last = tree.body.pop() if tree.body and _is_shown(tree.body[-1], cell.source) else None
        recorder = _Recorder(self.namespace, self._stored)
        self._on_request = set(cell.on_request)
        try:
            exec(compile(tree, cell.filename, "exec", dont_inherit=True), self.namespace, recorder)
            if isinstance(last, ast.Expr):
                code = compile(ast.Expression(last.value), cell.filename, "eval", dont_inherit=True)
                self._result = eval(code, self.namespace, recorder)
        finally:
            self._on_request = set()

    def _request(self, name: str) -> None:
        """Bring a name up to date that the cell does not mention, unless it has set it."""
        # A forked child has no line to the session.
        if name not in self._on_request or os.getpid() != self._pid:
            return
        with self._request_lock:
            if name in (wanted := self._on_request - self.assigned()):
                offered: dict[str, Packed] = self._rank.outbox.ask(NameWanted(name))
                payloads = {each: offered[each] for each in offered if each in wanted}
                self._before.update(self.packer.unpack(payloads, in_place=False)[0])
                self._on_request -= {name, *payloads}
                for each in payloads:
                    self._fingerprints.pop(each, None)

    def assigned(self) -> set[str]:
        rebound = {
            name
            for name, value in list(self.namespace.items())
            if name in self._stored or self._before.get(name, _MISSING) is not value
        }
        return {name for name in rebound - self.packer.reserved if not name.startswith("__")}

    def tidy(self) -> None:
        """After a cell: free the values that it replaced, and still know their names."""
        self._stored = self.assigned()
        for name in self._before.keys() - self.packer.reserved:
            if self._before[name] is not self.namespace.get(name):
                self._has_garbage |= _may_be_cyclic(self._before[name])
                self._before[name] = self.namespace.get(name)
        if self._has_garbage:
            self._has_garbage = False
            garbage.free()

    def is_new(self, value: Any) -> bool:
        return any(self.namespace[name] is value for name in self.assigned())

    def collect(self, show: Callable[[object], Shown]) -> Returns:
        """What the cell assigned or changed. Some settings can be read only in its thread."""
        returns = self.values(show)  # first, since packing a value may add to the settings
        returns.state, returns.directory = self.state.changed(), surroundings.here().moved_to()
        return returns

    def values(self, show: Callable[[object], Shown]) -> Returns:
        """`show` is for a last value that cannot travel."""
        cell, assigned, returns = self._cell, self.assigned(), Returns()
        for key, registration in self.packer.registrations().items():
            if key not in self._registered and cell.bring_back is None:
                with contextlib.suppress(Exception):  # the notice about its name says why
                    returns.registrations[key] = self.packer.pack(registration)
        returns.deleted = sorted(self._before.keys() - self.namespace.keys() - self.packer.reserved)
        candidates = self._wanted(assigned | cell.usage.reads)
        read: dict[str, Any] = {}
        for name in sorted(candidates):
            value, before = self.namespace[name], self._fingerprints.pop(name, None)
            try:
                packed = self.packer.pack(value, read)
            except Exception as error:
                if name in assigned or before is not None:
                    is_routine = isinstance(error, UnpicklableError) and error.is_routine
                    returns.stayed[name] = "" if is_routine else str(error)
                continue
            if packed.is_input and name in assigned and "rank" in cell.usage.reads:
                returns.stayed[name] = "each rank has made its own"
                continue
            self._fingerprints[name] = packed.fingerprint()
            changed = name in assigned or self._fingerprints[name] != before
            if changed:
                returns.payloads[name] = packed
        if self._result is not None:
            try:
                returns.payloads[RESULT] = self.packer.pack(self._result, read)
            except Exception:
                returns.shown = show(self._result)
        # A value that shares variables with these has changed too, unseen.
        self._fingerprints = {
            name: mark
            for name, mark in self._fingerprints.items()
            if name in candidates or not mark.stateful
        }
        self._before, self._result = {}, None
        return returns

    def snapshot(self, model: Any, earlier: Snapshot | None) -> Snapshot:
        """The model as it is now, with the definitions that it needs to work in the session."""
        if earlier is not None:
            variables = {token: self.packer.registry.find(token) for token in earlier.values}
            return Snapshot(
                None, {t: self.packer.value_of(v) for t, v in variables.items() if v is not None}
            )
        read: dict[str, Any] = {}
        packed = self.packer.pack(model, read)
        payloads: dict[str, Packed] = {
            name: packed for name, value in self.namespace.items() if value is model
        } or {RESULT: packed}
        return Snapshot(self._with_definitions(payloads, read), read)

    def new_packer(self) -> Packer:
        """For values that ranks send each other, so that none stands for a cell's own variable."""
        return Packer(self.namespace, self.packer.frameworks)

    def pack_names(self, names: Sequence[str]) -> dict[str, Packed]:
        """As `snapshot`, for several values. They are not copied, so must be sent at once."""
        read: dict[str, Any] = {}
        payloads = {name: self.packer.pack(self.namespace[name], read) for name in names}
        return self._with_definitions(payloads, read)

    def _with_definitions(
        self, payloads: dict[str, Packed], read: dict[str, Any]
    ) -> dict[str, Packed]:
        assigned = self.assigned() if self._cell.bring_back is None else set()
        definitions = (type, types.FunctionType, types.ModuleType)
        wanted = {name for packed in payloads.values() for name in packed.usage.reads}
        wanted |= {name for name in assigned if isinstance(self.namespace[name], definitions)}
        while pending := (wanted & assigned) - payloads.keys():
            for name in pending:
                try:
                    payloads[name] = self.packer.pack(self.namespace[name], read)
                    wanted |= payloads[name].usage.reads
                except Exception:
                    assigned.discard(name)
        return payloads


def _may_be_cyclic(value: Any) -> bool:
    return gc.is_tracked(value) and not isinstance(value, (types.FunctionType, types.ModuleType))


def _is_shown(statement: ast.stmt, source: str) -> bool:
    """As in any cell, a last expression's value is shown unless a semicolon follows it."""
    line = source.encode().splitlines()[(statement.end_lineno or 1) - 1]
    is_silenced = line[statement.end_col_offset :].lstrip().startswith(b";")
    return isinstance(statement, ast.Expr) and not is_silenced
