"""The session's record of what its workers hold, so that only what has changed is sent."""

from __future__ import annotations

import sys
import types
from dataclasses import dataclass, field
from typing import Any

from glue_ray_magics.common.cloud_pickle import UnpicklableError
from glue_ray_magics.train.core import packing
from glue_ray_magics.train.core.messages import RESULT, Returns
from glue_ray_magics.train.core.names import CellNames, Usage
from glue_ray_magics.train.core.packing import Fingerprint, Packed, Packer
from glue_ray_magics.train.core.process_state import ProcessState, State
from glue_ray_magics.train.errors import TravelError


@dataclass
class Shipment:
    """What the workers need for one cell."""

    payloads: dict[str, Packed] = field(default_factory=dict)
    marks: dict[str, Fingerprint] = field(default_factory=dict)  # of what is in the payloads
    drop: list[str] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    modes: dict[str, str] = field(default_factory=dict)
    state: State = field(default_factory=dict, repr=False)
    libraries: frozenset[str] = frozenset()
    # Could not be sent, but the cell may assign them before it reads them.
    withheld: dict[str, TravelError] = field(default_factory=dict)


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

    def forget_workers(self) -> None:
        self._agreed = {}
        self._marks, self._shared, self.only_on_workers = {}, set(), set()

    def forget(self, names: set[str]) -> None:
        """The workers' values of these names, and of any model, can no longer be trusted."""
        self._marks = {
            name: mark
            for name, mark in self._marks.items()
            if name in self.only_on_workers or not (name in names or mark.stateful)
        }

    def prepare(self, names: CellNames) -> Shipment:
        shipment, packs, marks = Shipment(), {}, {}
        self._offered = self._process.read()
        shipment.state = self._process.changes(self._agreed, self._offered)
        libraries = {setting.module for setting in self._process.settings.values()}
        shipment.libraries = frozenset(libraries & sys.modules.keys())
        read: dict[str, Any] = {}
        usage, seen = names.usage, set(self._packer.reserved)
        while pending := usage.reads - seen:
            name = min(pending)
            seen.add(name)
            if name in self.only_on_workers:
                made_with = self._made_with.get(name, Usage())
                usage |= Usage(made_with.reads & self._packer.reserved, made_with.words)
            if name.startswith("__") or not self._has(name):
                continue
            packed, marks[name] = self._mark(name, read)
            if isinstance(packed, Packed):
                packs[name] = packed
                usage |= packed.usage
            elif marks[name] != self._marks.get(name):
                shipment.withheld[name] = _cannot_travel(name, self._namespace[name], packed)
        for name in sorted(shipment.withheld.keys() - names.assigns):
            raise shipment.withheld[name]
        shipment.usage = usage
        for framework in self._packer.frameworks:
            if (mode := framework.mode_for(usage)) is not None:
                shipment.modes[framework.name] = mode
        if shipment.modes != self._last.modes:
            self.forget(set())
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
        return shipment

    def sent(self, shipment: Shipment) -> None:
        self._last = Shipment(usage=shipment.usage, modes=shipment.modes)
        self._agreed = self._offered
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
        self._made_with.update(dict.fromkeys([*stayed, *uneven], self._last.usage))
        read: dict[str, Any] = {}
        for name in {*loaded, *stayed, *uneven, *returns.deleted}:
            self._marks.pop(name, None)
            if name in self._namespace and name not in uneven:
                self._marks[name] = self._mark(name, read)[1]
        self._take_settings(returns.state)
        return result, stayed

    def _take_settings(self, changes: State) -> None:
        """This comes last, since rebuilding a model draws random numbers and layers' names."""
        self._process.expect(changes)
        self._process.settle()
        for name in changes:
            if not self._process.settings[name].in_lockstep:
                self._agreed[name] = self._process.entries(self._process.settings[name])

    def restore(self, payloads: dict[str, Packed]) -> set[str]:
        """Take in a model's snapshot. Returns the names that the session now has from it."""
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
        return packed, packed.fingerprint()


def _cannot_travel(name: str, value: Any, error: Exception) -> TravelError:
    advice = "Create it inside the cell; it then stays on the workers for later cells."
    if isinstance(error, UnpicklableError) and error.advice:
        advice = error.advice
    return TravelError(
        f"The cell needs `{name}` ({type(value).__name__}), which cannot be sent to the workers: "
        f"{error}. {advice}"
    )
