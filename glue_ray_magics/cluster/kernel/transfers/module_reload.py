"""Bringing imported modules up to date after their files have changed."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import os
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any


def imported_from(folders: Collection[Path]) -> dict[str, Path]:
    """The modules that were found in these folders, with their files."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name == "__main__" or not issubclass(type(module), ModuleType):
            continue
        # Not getattr, which would wake lazy modules.
        file = object.__getattribute__(module, "__dict__").get("__file__")
        places = [f"{folder}/{name.replace('.', '/')}" for folder in folders]
        starts = tuple(place + ending for place in places for ending in (".", "/__init__."))
        if isinstance(file, str) and os.path.abspath(file).startswith(starts):
            found[name] = Path(os.path.abspath(file))
    return found


def reload_changed(
    folders: Collection[Path], changed: Collection[Path], namespace: dict[str, Any]
) -> list[str]:
    """Reload the changed modules and those that import them, and return notices."""
    modules = imported_from(folders)
    outdated = {name for name, file in modules.items() if file in changed}
    imports = (
        {name: set(_imports(name, file)) for name, file in modules.items()} if outdated else {}
    )
    while more := {name for name in imports if imports[name] & outdated} - outdated:
        outdated |= more

    reloaded, notices = [], []
    for name in _dependencies_first([name for name in modules if name in outdated], imports):
        if not modules[name].exists():
            notices.append(f"{name} is stale: its file is gone, and it stays imported.")
            continue
        if modules[name].suffix != ".py":
            notices.append(f"{name} is stale: a compiled module changes only in a new session.")
            continue
        module = sys.modules[name]
        before = dict(vars(module))
        try:
            importlib.reload(module)
        except (Exception, SystemExit) as error:
            vars(module).clear()
            vars(module).update(before)
            notices.append(f"{name} is stale: reloading it raised {type(error).__name__}: {error}")
            continue
        reloaded.append(name)
        if stale := _rebind(before, vars(module), namespace):
            notices.append(
                f"Stale, if taken from {name}: {', '.join(stale)}. Run that import again."
            )
    if reloaded:
        notices.insert(0, f"Reloaded {', '.join(reloaded)}.")
    return notices


def _dependencies_first(names: list[str], imports: dict[str, set[str]]) -> list[str]:
    ordered: list[str] = []
    seen: set[str] = set()

    def visit(name: str) -> None:
        if name not in seen:
            seen.add(name)
            for other in names:
                if other in imports[name]:
                    visit(other)
            ordered.append(name)

    for name in names:
        visit(name)
    return ordered


def _imports(name: str, file: Path) -> Iterator[str]:
    """Every name that the module's source might import as a module."""
    package = name if file.stem == "__init__" else name.rpartition(".")[0]
    try:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), package
                )
                parts = [f"{source}.{alias.name}" for alias in node.names]
                yield from parts
                if not all(part in sys.modules for part in parts):
                    yield source
    except (OSError, SyntaxError, ValueError, ImportError):
        return


def _rebind(before: dict[str, Any], after: dict[str, Any], namespace: dict[str, Any]) -> list[str]:
    """Follow `from module import name` in cells, and return the names where that is only a guess.

    A function or class can only have come from the module. A number may be the user's own.
    """
    replaced = {
        id(old): after[key]
        for key, old in before.items()
        if callable(old) and key in after and after[key] is not old and _is_own(old, before)
    }
    stale = []
    for key, value in list(namespace.items()):
        if id(value) in replaced:
            namespace[key] = replaced[id(value)]
        elif key in before and value is before[key] and not key.startswith("_"):
            new = after.get(key, value)
            is_simple = type(value) is type(new) and isinstance(value, (int, float, str, bytes))
            if callable(value) and callable(new):
                namespace[key] = new
            elif new is not value and not (is_simple and new == value):
                stale.append(key)
    return stale


def _is_own(value: object, module_names: dict[str, Any]) -> bool:
    return bool(getattr(value, "__module__", None) == module_names["__name__"])
