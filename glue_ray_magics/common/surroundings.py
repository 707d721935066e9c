"""What cells have done to a process's environment variables, import path and working folder.

Only changes are described. So another process that takes them over keeps what its own node gave
it, and learns nothing that this one was merely started with. Every worker imports this, so it
stays light.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import FrozenImporter, ModuleSpec, PathFinder
from types import FrameType

from glue_ray_magics.common.user_modules import UserModules, is_installed

# These describe a node, its devices or a process's place in a group, or the session sets them.
_EACH_PROCESS_OWN = re.compile(
    r"(GLUE_)?RAY_.*|.*_VISIBLE_(DEVICES|CORES|CHIPS|MODULES)|ONEAPI_DEVICE_SELECTOR"
    r"|OMP_NUM_THREADS|TF_NUM_INTRAOP_THREADS|TF_CONFIG|TF_USE_LEGACY_KERAS|MPLBACKEND"
)


class Surroundings:
    """Describes this process's changes, and takes over another's. See `here`.

    Folders are named as the session knows them. On a node that lacks the session's own folder,
    the one that this process started in stands for it, as that holds the copy of `%working_dir`.
    """

    def __init__(self) -> None:
        self.home = self._start = _current_folder()  # where a worker is unless it is told
        self.modules = UserModules()
        self.is_followed = False  # whether the tasks that this process submits get its changes
        self.earlier_reloads = 0  # those of the process whose changes this one has taken over
        self._stands_in = False
        self._entered = self._start
        self._first_values: dict[str, str | None] = {}
        self._first_path = set(sys.path)
        self._provided: set[str] = set()
        self._taken: list[str] = []
        self._finder = _FoundFirst()
        # Every change to `os.environ` calls one of these first. Comparing it whole would tell
        # neither who made a change nor be quick enough for each task.
        vars(os).update(putenv=self._noting(os.putenv), unsetenv=self._noting(os.unsetenv))

    def lead(self) -> None:
        """From now on, tasks follow this process. What Ray has put on its path, it gives them."""
        self._provided |= set(sys.path) - set(self._taken)
        self.is_followed = True

    def provide(self, folder: str) -> None:
        """This folder on the path reaches workers in another way."""
        self._provided.add(folder)

    def variables(self) -> dict[str, str | bool]:
        """False stands for a variable that has been removed."""
        now = ((name, os.environ.get(name), was) for name, was in list(self._first_values.items()))
        return {name: value is not None and value for name, value, was in now if value != was}

    def take_variables(self, variables: Mapping[str, str | bool | None]) -> None:
        """None gives a variable the value that this process started with."""
        for name, given in variables.items():
            value = self._first_values.get(name, os.environ.get(name)) if given is None else given
            if isinstance(value, str):
                os.environ[name] = value
            else:
                os.environ.pop(name, None)

    def path(self) -> dict[str, int]:
        """The added folders: 0 for one at the back, else how far in front of Python's own."""
        entries = list(sys.path)
        anchor = next((n for n, each in enumerate(entries) if each in self._first_path), 0)
        added: dict[str, int] = {}
        # A folder that has left the path may have given a module which a worker still needs.
        for index, entry in enumerate([*entries, *self.modules.folders]):
            if isinstance(entry, str) and not self._is_everywhere(entry, index >= len(entries)):
                added.setdefault(self._in_session(entry), max(anchor - index, 0))
        return added

    def take_path(self, path: Mapping[str, int | None]) -> None:
        """None takes a folder off the path."""
        for given, place in sorted(path.items(), key=lambda each: each[1] or 0):
            entry = self._on_this_node(given)
            for entries in (sys.path, self._finder.folders, self._taken):
                entries[:] = [each for each in entries if each != entry]
            if place is not None:
                sys.path.insert(0 if place else len(sys.path), entry)
                self._taken.append(entry)
            if place and self._finder in sys.meta_path:
                self._finder.folders.insert(0, entry)

    def folder(self) -> str:
        return self._in_session(_current_folder()) or self.home

    def take_home(self, home: str) -> None:
        """On a worker, before it takes anything else."""
        self.home, self._stands_in = home, not os.path.isdir(home)
        if not self._stands_in and home not in sys.path:
            sys.path.append(home)  # a `%working_dir` that was chosen after this worker started
            self._provided.add(home)
        if self._finder not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(FrozenImporter) + 1, self._finder)

    def take_folder(self, folder: str) -> bool:
        """Returns whether this node has it. If not, the process is where it started."""
        local = self._on_this_node(folder)
        exists = os.path.isdir(local)
        if exists or os.path.isdir(self._start):
            os.chdir(local if exists else self._start)
        self._entered = _current_folder()
        # As in a notebook, modules are also found in whichever folder is the current one.
        if "" not in sys.path:
            sys.path.append("")
            self._provided.add("")
        self._finder.searches_current = self._entered != self._start
        return exists

    def moved_to(self) -> str | None:
        """The working folder, if it has changed since `take_folder`."""
        return None if _current_folder() == self._entered else self.folder()

    def _is_everywhere(self, entry: str, is_remembered: bool) -> bool:
        if entry in self._first_path or entry in self._provided:
            return True
        # A package may put a folder of its own on the path, and does so wherever it is imported.
        owner, mark, _ = entry.partition(f"-packages{os.sep}")
        is_packages_own = bool(mark) and f"{owner}-packages" in self._first_path
        return is_packages_own or (is_remembered and entry == self._start)

    def _on_this_node(self, folder: str) -> str:
        return _moved(folder, self.home, self._start) if self._stands_in else folder

    def _in_session(self, folder: str) -> str:
        return _moved(folder, self._start, self.home) if self._stands_in else folder

    def _noting(self, change: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(change)
        def noting(key: str | bytes, *value: object) -> None:
            name = os.fsdecode(key)
            if not (_EACH_PROCESS_OWN.fullmatch(name) or _is_importing_package(sys._getframe())):
                self._first_values.setdefault(name, os.environ.get(name))
            change(key, *value)

        noting.__module__ = "os"  # so that it is pickled by name
        return noting


@functools.cache
def here() -> Surroundings:
    """This process's. Changes count from the first call."""
    return Surroundings()


def is_followed() -> bool:
    return bool(here.cache_info().currsize) and here().is_followed


class _FoundFirst:
    """Ray puts the notebook's folder at the very front of a worker's path, ahead of these."""

    def __init__(self) -> None:
        self.folders: list[str] = []
        self.searches_current = False

    def find_spec(
        self, name: str, package_path: object, target: object = None
    ) -> ModuleSpec | None:
        if package_path is not None:
            return None
        folders = [folder for folder in self.folders if folder in sys.path]
        if self.searches_current and name not in getattr(sys, "stdlib_module_names", ()):
            folders.append("")
        spec = PathFinder.find_spec(name, folders) if folders else None
        return spec if spec and spec.origin else None  # a bare folder hides no module


def _current_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it has been deleted
        return ""


def _moved(folder: str, old: str, new: str) -> str:
    return new + folder[len(old) :] if f"{folder}{os.sep}".startswith(old + os.sep) else folder


def _is_importing_package(frame: FrameType | None) -> bool:
    """What a package sets as it is imported, it sets wherever it is needed."""
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__") == "__main__":
        return False
    return is_installed(frame.f_code.co_filename)
