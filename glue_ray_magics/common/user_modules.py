"""The user's own modules in this process: where they were found, and which have been reloaded."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__)))
)


def is_installed(path: str) -> bool:
    """Whether a file is Python's, ours or an installed package's."""
    return f"-packages{os.sep}" in path or path.startswith(_LIBRARIES)


@dataclass
class _Loaded:
    """A module as it was when it was first seen, or last reloaded."""

    spec: object
    stamp: tuple[object, ...]
    parts: list[object]


class UserModules:
    """Finds reloads by their effect, since `%autoreload` may patch functions in place instead."""

    def __init__(self) -> None:
        self.reloads: dict[str, int] = {}  # how many each module has had
        self.outdated_copies: set[str] = set()  # of which running workers hold an earlier file
        self.folders: dict[str, None] = {}  # that modules were imported from, in order
        self._seen = set(sys.modules)
        self._count = len(sys.modules)
        self._loaded: dict[str, _Loaded] = {}
        self._is_due = True
        self._lock = threading.RLock()  # Ray Data submits its tasks from a thread

    def expect_reloads(self) -> None:
        """Makes the next `look` ask the disk too, which is too slow to do for every task."""
        self._is_due = True

    def note_edit(self, name: str, is_copied: bool) -> None:
        """A module's file has been replaced, which counts even if only workers have imported it."""
        self.reloads[name] = self.reloads.get(name, 0) + 1
        if is_copied:
            self.outdated_copies.add(name)

    def look(self) -> None:
        with self._lock:
            is_due, self._is_due = self._is_due, False
            for name, loaded in list(self._loaded.items()):
                names = _names_of(name)
                if is_due or names.get("__spec__") is not loaded.spec:
                    self._compare(name, names, loaded)
            self.note_imports()

    def note_imports(self) -> None:
        with self._lock:
            if len(sys.modules) == self._count:
                return
            present = set(sys.modules)
            new, self._seen, self._count = present - self._seen, present, len(present)
            for name in sorted(new - self._loaded.keys()):
                names = _names_of(name)
                file = names.get("__file__")
                if isinstance(file, str) and file.endswith(".py") and not is_installed(file):
                    self._loaded[name] = _describe(names)
                    for ending in (f"/{name}.py", f"/{name}/__init__.py"):
                        if file.endswith(ending) and os.path.isabs(file):
                            self.folders[file.removesuffix(ending)] = None

    def _compare(self, name: str, names: Mapping[str, Any], loaded: _Loaded) -> None:
        if "__file__" not in names:
            return
        if _stamp(names) == loaded.stamp:
            loaded.spec = names.get("__spec__")
            return
        now = _describe(names)
        if now.spec is not loaded.spec or list(map(id, now.parts)) != list(map(id, loaded.parts)):
            self._loaded[name] = now
            self.reloads[name] = self.reloads.get(name, 0) + 1
            # Python trusts bytecode whose source has the same size and second, as a quick edit may.
            with contextlib.suppress(OSError):
                os.remove(names.get("__cached__") or "")


def _names_of(name: str) -> Mapping[str, Any]:
    module = sys.modules.get(name)
    if not issubclass(type(module), ModuleType):
        return {}
    # Not getattr, which would wake lazy modules.
    names: Mapping[str, Any] = object.__getattribute__(module, "__dict__")
    return names


def _stamp(names: Mapping[str, Any]) -> tuple[object, ...]:
    try:
        found = os.stat(names["__file__"])
    except (OSError, TypeError):
        return ()
    return names["__file__"], found.st_mtime_ns, found.st_size


def _describe(names: Mapping[str, Any]) -> _Loaded:
    parts = list(_parts(list(names.values()), names.get("__name__"), set()))
    return _Loaded(names.get("__spec__"), _stamp(names), parts)


def _parts(values: list[Any], module: str | None, seen: set[int]) -> Iterator[object]:
    """The functions, classes and code among these values, of which a reload replaces some."""
    for value in values:
        kind, inner = type(value), []
        if id(value) in seen:
            continue
        seen.add(id(value))
        if kind is FunctionType:
            yield value.__code__
            inner = [vars(value).get("__wrapped__")]
        elif kind in (staticmethod, classmethod):
            inner = [value.__func__]
        elif kind is property:
            inner = [value.fget, value.fset]
        elif issubclass(kind, type) and value.__module__ == module:
            inner = list(vars(value).values())
        elif callable(value):
            yield value
        yield from _parts(inner, module, seen)
