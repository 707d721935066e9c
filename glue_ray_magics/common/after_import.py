"""Acts on a module once a cell imports it. Importing Ray Train ourselves would take seconds."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    @contextlib.contextmanager
    def around(module: ModuleType) -> Iterator[None]:
        yield
        action(module)

    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, around))


def after_any_import(
    names: Sequence[str],
    action: Callable[[ModuleType], None],
    during: Callable[
        [ModuleType], contextlib.AbstractContextManager[object]
    ] = contextlib.nullcontext,
) -> None:
    """For modules that import each other: acts on each only once all those begun are complete.

    Each one's own code runs inside `during`.
    """
    waiting = list(names)
    under_way: list[ModuleType] = []

    def act(failed: str | None = None) -> None:
        while not under_way and (
            done := [name for name in waiting if name in sys.modules and name != failed]
        ):
            waiting.remove(done[0])
            action(sys.modules[done[0]])

    @contextlib.contextmanager
    def tracked(module: ModuleType) -> Iterator[None]:
        under_way.append(module)
        try:
            yield
        finally:
            under_way.remove(module)

    @contextlib.contextmanager
    def around(module: ModuleType) -> Iterator[None]:
        try:
            with tracked(module), during(module):
                yield
        except Exception:
            act(failed=module.__name__)  # Those that it imported stay, and may be used.
            raise
        act()

    sys.meta_path[:0] = [_Finder(name, around) for name in names]
    act()


class _Finder:
    """Lets Python's other finders load the module `name`, inside `around`."""

    def __init__(
        self, name: str, around: Callable[[ModuleType], contextlib.AbstractContextManager[None]]
    ) -> None:
        self._name = name
        self._around = around

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, found), None)
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_act(module: ModuleType) -> None:
                with self._around(module):
                    run(module)

            spec.loader.exec_module = run_and_act  # type: ignore[method-assign]
        return spec
