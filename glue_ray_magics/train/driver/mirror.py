"""The session's record of what its workers hold, so that only what has changed is sent."""

from __future__ import annotations

import contextlib
import os
import sys
import types
from dataclasses import dataclass, field
from typing import Any

from glue_ray_magics.common import surroundings
from glue_ray_magics.common.cloud_pickle import UnpicklableError
from glue_ray_magics.train.core import garbage, packing, user_code
from glue_ray_magics.train.core.messages import RESULT, Returns
from glue_ray_magics.train.core.names import CellNames, Usage
from glue_ray_magics.train.core.packing import Fingerprint, Packed, Packer
from glue_ray_magics.train.core.process_state import ProcessState, State
from glue_ray_magics.train.errors import TravelError

# A full collection takes 0.4 seconds beside TensorFlow, so small models are left to add up.
_GARBAGE_BYTES = 32 * 2**20


@dataclass
class Shipment:
    """What the workers need for one cell."""

    payloads: dict[str, Packed] = field(default_factory=dict)
    marks: dict[str, Fingerprint] = field(default_factory=dict)  # of what is in the payloads
    drop: list[str] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    modes: dict[str, str] = field(default_factory=dict)
    joined: frozenset[str] = frozenset()
    state: State = field(default_factory=dict, repr=False)
    libraries: frozenset[str] = frozenset()
    registrations: dict[str, Packed] = field(default_factory=dict)
    on_request: frozenset[str] = frozenset()
    # Could not be sent, but the cell may assign them before it reads them.
    withheld: dict[str, TravelError] = field(default_factory=dict)


@dataclass
class _Needs:
    """The session's names that some code needs, as they are now."""

    seen: set[str]
    packs: dict[str, Packed] = field(default_factory=dict)
    marks: dict[str, Fingerprint] = field(default_factory=dict)
    withheld: dict[str, TravelError] = field(default_factory=dict)
    read: dict[str, Any] = field(default_factory=dict)  # see `Packer.pack`


class Mirror:
    """The runner asks it what to send before a cell, and gives it what comes back."""

    def __init__(self, packer: Packer, hidden: dict[str, Any] | None = None) -> None:
        """`hidden` holds what the shell itself put into the namespace."""
        self._namespace = packer.namespace
        self._hidden = {} if hidden is None else hidden
        self._packer = packer
        self._last = Shipment()
        # The session cannot look into a value that stayed on the workers, but it saw its cell.
        self._made_with: dict[str, Usage] = {}
        # The session's value of each name, as it was when the workers' copy was last in step.
        self._marks: dict[str, Fingerprint] = {}
        self._shared: set[str] = set()
        self.only_on_workers: set[str] = set()
        self._process = ProcessState(packer.frameworks)
        self._agreed: State = {}  # the session's settings, as the workers last heard of them
        self._offered: State = {}
        # Each registration and what its code mentions. Holding it keeps its key from being reused.
        self._registered: dict[str, tuple[object, Usage]] = {}
        self._workers_registered: set[str] = set()
        self._modes_started: set[tuple[str, str]] = set()
        self._reloads: dict[str, int] = {}
        self._sizes: dict[str, int] = {}  # of each name's variables, as last seen
        self._garbage = 0  # the bytes of those that have been replaced

    def forget_workers(self) -> None:
        self._agreed, self._workers_registered, self._modes_started = {}, set(), set()
        self._marks, self._shared, self.only_on_workers = {}, set(), set()

    def forget(self, names: set[str]) -> None:
        """The workers' values of these names, and of any model, can no longer be trusted."""
        self._marks = {
            name: mark
            for name, mark in self._marks.items()
            if name in self.only_on_workers or not (name in names or mark.stateful)
        }

    def irreplaceable(self) -> set[str]:
        """The names that new workers would lack, or would get only rank 0's value of."""
        own = {name for name, made in self._made_with.items() if "rank" in made.reads}
        alike = (types.ModuleType, types.FunctionType, type)
        names = self.only_on_workers | {
            name
            for name in own & self._marks.keys()
            if not (self._marks[name].stateful or isinstance(self._namespace.get(name), alike))
        }
        return {name for name in names if not name.startswith("_")}

    def reloaded_modules(self) -> list[str]:
        """Those that the session has reloaded since this was last asked."""
        modules = surroundings.here().modules
        modules.expect_reloads()
        modules.look()
        before, self._reloads = self._reloads, dict(modules.reloads)
        return sorted(name for name, count in self._reloads.items() if count != before.get(name))

    def prepare(self, names: CellNames) -> Shipment:
        shipment, needs = Shipment(), _Needs(set(self._packer.reserved))
        usage = self._follow(names.usage, needs)
        for name in sorted(needs.withheld.keys() - names.assigns):
            raise needs.withheld[name]
        # The cell may never use a registered class, so what that reads neither fails the cell nor
        # decides its mode.
        possible = self._follow(self._pack_registrations(shipment), needs)
        shipment.usage = usage | Usage(possible.reads - self._packer.reserved)
        shipment.withheld, packs, marks = needs.withheld, needs.packs, needs.marks
        shipment.on_request = frozenset(self._namespace.keys() - needs.seen)
        for name in packs:
            if isinstance(self._namespace[name], types.ModuleType):
                usage |= Usage(words=user_code.words_behind(self._namespace[name], usage.words))
        for framework in self._packer.frameworks:
            if (mode := framework.mode_for(usage)) is not None:
                shipment.modes[framework.name] = mode
        shipment.joined = frozenset(
            each.name for each in self._packer.frameworks if each.needs_all_ranks(usage)
        )
        if shipment.modes != self._last.modes:
            self.forget(set())
        if shipment.modes.items() - self._modes_started:
            # Rank 0's value cannot stand in for one that each rank has made for itself.
            own = {name for name, made in self._made_with.items() if "rank" in made.reads}
            self.forget({name for name, mark in self._marks.items() if mark.on_device} - own)
        changed = {name for name in packs if marks[name] != self._marks.get(name)}
        if any(marks[name].stateful for name in changed):
            # Sent together, they arrive sharing the layers and variables that they share here.
            changed |= {n for n in packs if marks[n].stateful} - self.only_on_workers
        shipment.payloads = {name: packs[name] for name in sorted(changed)}
        shipment.marks = {name: marks[name] for name in changed}
        shipment.drop = sorted((self._shared - self._namespace.keys()) | shipment.withheld.keys())
        for name in packs:
            if isinstance(self._namespace[name], types.ModuleType):
                shipment.imports += packing.submodules(self._namespace[name], usage.words)
        # Last, since packing a value may add to the settings.
        self._offered = self._process.read()
        shipment.state = self._process.changes(self._agreed, self._offered)
        libraries = {setting.module for setting in self._process.settings.values()}
        shipment.libraries = frozenset(name for name in libraries if name in sys.modules)
        return shipment

    def answer(self, name: str) -> dict[str, Packed]:
        """For `NameWanted`. Only some ranks may ask, so none is taken to be in step after it."""
        needs = _Needs({*self._packer.reserved, *self._last.usage.reads})
        self._follow(Usage(frozenset([name])), needs)
        payloads = {n: needs.packs[n] for n in needs.packs if needs.marks[n] != self._marks.get(n)}
        self._shared |= payloads.keys()
        self.only_on_workers -= payloads.keys()
        for each in payloads:
            self._marks.pop(each, None)
        return payloads

    def _follow(self, usage: Usage, needs: _Needs) -> Usage:
        """Pack the names that are read, and those that their code reads. Returns all it uses."""
        while pending := usage.reads - needs.seen:
            name = min(pending)
            needs.seen.add(name)
            if name in self.only_on_workers:
                made_with = self._made_with.get(name, Usage())
                usage |= Usage(made_with.reads & self._packer.reserved, made_with.words)
            if name.startswith("__") or not self._has(name):
                continue
            packed, needs.marks[name] = self._mark(name, needs.read)
            if isinstance(packed, Packed):
                needs.packs[name] = packed
                usage |= packed.usage
            elif needs.marks[name] != self._marks.get(name):
                needs.withheld[name] = _cannot_travel(name, self._namespace[name], packed)
        return usage

    def _pack_registrations(self, shipment: Shipment) -> Usage:
        """Add those that the workers lack. Returns the names that any of them reads."""
        known, self._registered = self._registered, {}
        for key, registration in self._packer.registrations().items():
            usage = known[key][1] if key in known else Usage()
            if key not in known or key not in self._workers_registered:
                with contextlib.suppress(Exception):  # a cell that names it is told why
                    shipment.registrations[key] = self._packer.pack(registration)
                    usage = shipment.registrations[key].usage
            self._registered[key] = registration, usage
        return Usage(frozenset().union(*(usage.reads for _, usage in self._registered.values())))

    def sent(self, shipment: Shipment) -> None:
        self._last = Shipment(usage=shipment.usage, modes=shipment.modes)
        self._agreed, self._workers_registered = self._offered, set(self._registered)
        self._modes_started |= shipment.modes.items()
        for name in shipment.payloads:
            self._made_with.pop(name, None)
        if any(mark.stateful for mark in shipment.marks.values()):
            self.forget(set())
        for name in shipment.drop:
            self._marks.pop(name, None)
        self._marks.update(shipment.marks)
        self._shared = (self._shared | shipment.marks.keys()) - set(shipment.drop)
        self.only_on_workers -= {*shipment.marks, *shipment.drop}

    def receive(self, returns: Returns, uneven: set[str]) -> tuple[Any, dict[str, str]]:
        """Take in what rank 0 sent back. `uneven` names were assigned on some ranks only.

        Returns the value of the cell's last expression, and why each name that stayed did so.
        """
        if returns.directory is not None:
            with contextlib.suppress(OSError):  # it may exist only on rank 0's node
                os.chdir(returns.directory)
        self._take_settings(returns.state, before_values=True)
        self._packer.unpack(returns.registrations, in_place=True)
        before = self._identities()
        loaded, failed = self._packer.unpack(returns.payloads, in_place=True)
        result = loaded.pop(RESULT, None)
        failed.pop(RESULT, None)
        stayed = {**returns.stayed, **{name: f"{error!r} here" for name, error in failed.items()}}
        for name in returns.deleted:
            self._namespace.pop(name, None)
        self._namespace.update(loaded)
        self._shared = (self._shared | loaded.keys()) - stayed.keys()
        self.only_on_workers -= {*loaded, *returns.deleted}
        self.only_on_workers |= stayed.keys() | (uneven - self._namespace.keys())
        self._made_with.update(dict.fromkeys([*loaded, *stayed, *uneven], self._last.usage))
        self._free_replaced(before)
        read: dict[str, Any] = {}
        for name in {*loaded, *stayed, *uneven, *returns.deleted}:
            self._marks.pop(name, None)
            if name in self._namespace and name not in uneven:
                self._marks[name] = self._mark(name, read)[1]
        # Rebuilding a model has drawn random numbers and layers' names.
        self._take_settings(returns.state, before_values=False)
        return result, stayed

    def _identities(self) -> dict[str, int]:
        return {name: id(self._namespace.get(name)) for name in self._sizes}

    def _free_replaced(self, before: dict[str, int]) -> None:
        now = self._identities()
        self._garbage += sum(self._sizes.pop(name) for name in before if before[name] != now[name])
        if self._garbage >= _GARBAGE_BYTES:
            self._garbage = 0
            garbage.free()

    def _take_settings(self, state: State, before_values: bool) -> None:
        settings = self._process.settings
        changes = {n: state[n] for n in state if settings[n].affects_imports == before_values}
        self._process.expect(changes)
        self._process.settle()
        for name in changes:
            if not settings[name].in_lockstep:
                self._agreed[name] = self._process.entries(settings[name])

    def restore(self, payloads: dict[str, Packed]) -> set[str]:
        """Take in values from workers that are lost. Returns the names that the session now has."""
        loaded, _ = self._packer.unpack(payloads, in_place=True)
        loaded.pop(RESULT, None)
        self._namespace.update(loaded)
        self.only_on_workers -= loaded.keys()
        self.forget(set(loaded))
        return set(loaded)

    def _has(self, name: str) -> bool:
        is_shells = name in self._hidden and self._hidden[name] is self._namespace.get(name)
        is_module = isinstance(self._namespace.get(name), types.ModuleType)
        is_output = name.startswith("_")
        return name in self._namespace and (not is_shells or is_module or is_output)

    def _mark(self, name: str, read: dict[str, Any]) -> tuple[Packed | Exception, Fingerprint]:
        value = self._namespace[name]
        try:
            packed = self._packer.pack(value, read)
        except Exception as error:
            return error, Fingerprint(str(id(value)).encode(), held=value)
        if packed.values:
            self._sizes[name] = sum(getattr(each, "nbytes", 0) for each in packed.values.values())
        return packed, packed.fingerprint()


def _cannot_travel(name: str, value: Any, error: Exception) -> TravelError:
    advice = "Create it inside the cell; it then stays on the workers for later cells."
    if isinstance(error, UnpicklableError) and error.advice:
        advice = error.advice
    return TravelError(
        f"The cell needs `{name}` ({type(value).__name__}), which cannot be sent to the workers: "
        f"{error}. {advice}"
    )
