"""Keeps libraries' process-wide settings in step between the session and its workers.

A setting of a library that this process has not imported waits here, and is written once something
else imports it. So a seed reaches a cell that begins with `import tensorflow`, and a cell that
does not pays nothing for it.
"""

from __future__ import annotations

import contextlib
import pickle
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from glue_ray_magics.common.after_import import after_any_import
from glue_ray_magics.common.cloud_pickle import cloudpickle
from glue_ray_magics.train.core.framework import Framework
from glue_ray_magics.train.core.settings import Entries, Setting, common_settings

# Entries by setting. They are plain data, which can be compared and imports nothing.
State = dict[str, Entries]

_PLAIN = (type(None), bool, int, str, bytes)


class _Pickled(NamedTuple):
    """An entry's value that is not plain data."""

    data: bytes


class ProcessState:
    """This process's settings. The session's mirror has one, and so has each worker."""

    def __init__(self, frameworks: Sequence[Framework]) -> None:
        own = [setting for framework in frameworks for setting in framework.settings()]
        # The generators come last, since writing another setting may draw from them.
        self.settings = {setting.name: setting for setting in (*own, *common_settings())}
        self._waiting: State = {}
        self._is_watching = False

    def read(self) -> State:
        return {name: self.entries(setting) for name, setting in self.settings.items()}

    def entries(self, setting: Setting) -> Entries:
        entries = {}
        for key, value in setting.read().items() if setting.module in sys.modules else ():
            try:
                entries[key] = encode(value)
            except Exception:
                continue  # An option that cannot be pickled stays as each process has it.
        return {**entries, **self._waiting.get(setting.name, {})}

    def changes(self, before: State, now: State) -> State:
        """What another process needs, if it was in step with `before`."""
        found = {}
        for name, entries in now.items():
            earlier = {} if self.settings[name].in_lockstep else before.get(name, {})
            if entries != earlier:
                found[name] = {**dict.fromkeys(earlier.keys() - entries), **_new(earlier, entries)}
        return found

    def expect(self, changes: State) -> None:
        """Keep these for `settle`."""
        for name, entries in changes.items():
            self._waiting[name] = {**self._waiting.get(name, {}), **entries}

    def settle(self) -> None:
        """Write what is waiting, as far as its libraries have been imported."""
        for name, setting in self.settings.items():
            if name in self._waiting and setting.module in sys.modules:
                self._write(setting)
        if self._waiting:
            self.watch_imports()

    def watch_imports(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            modules = {setting.module for setting in self.settings.values()} - sys.modules.keys()
            after_any_import(sorted(modules), self.imported, self.importing)

    @contextlib.contextmanager
    def importing(self, module: ModuleType) -> Iterator[None]:
        """Entered while a library that has settings is imported."""
        yield

    def imported(self, module: ModuleType) -> None:
        for name, setting in self.settings.items():
            if name in self._waiting and setting.module == module.__name__:
                self._write(setting)

    def _write(self, setting: Setting) -> None:
        wanted = self._waiting.pop(setting.name)
        try:
            differing = _new(self.entries(setting), wanted)
            if differing:
                setting.write({key: decode(value) for key, value in differing.items()})
        except KeyboardInterrupt:
            self._waiting.setdefault(setting.name, wanted)
            raise
        except Exception as error:
            # This may be inside the user's import, which must not fail for it.
            print(
                f"Could not carry {setting.name} between the session and its workers "
                f"({type(error).__name__}: {error}). Set what you need in this cell.",
                file=sys.stderr,
            )


def _new(before: Entries, now: Entries) -> Entries:
    return {key: value for key, value in now.items() if key not in before or before[key] != value}


def encode(value: Any) -> Any:
    # Not a number is unequal to itself, so it is compared as bytes.
    if type(value) in _PLAIN or (type(value) is float and value == value):
        return value
    if type(value) is list and all(type(item) in (*_PLAIN, float) for item in value):
        return list(value)
    return _Pickled(cloudpickle.dumps(value))


def decode(value: Any) -> Any:
    return pickle.loads(value.data) if isinstance(value, _Pickled) else value
