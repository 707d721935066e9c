"""Looks a dotted name up in the source of the installed Ray, or in ours.

Importing would take many seconds, and much of Ray cannot be imported without a framework that only
the session will have.
"""

from __future__ import annotations

import ast
import enum
import functools
import importlib.util
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_READ_PACKAGES = ("ray", "glue_ray_magics")
_EMPTY_BASES = ("object", "ABC", "abc.ABC", "Generic")
_MAKERS = ("__new__", "__init__")
_MOST_HOPS = 12  # modules import names from each other in circles


class Presence(enum.IntEnum):
    """What the source shows of a name. Where it is bound in several ways, the best counts."""

    MISSING = 0  # or left as a stub that only raises
    UNKNOWN = 1
    FOUND = 2


def look_up(name: str, hops: int = 0) -> Presence:
    module, *path = name.split(".")
    if module not in _READ_PACKAGES or _spec(module) is None or hops > _MOST_HOPS:
        return Presence.UNKNOWN
    return _in_module(module, path, hops + 1)


@functools.cache
def _spec(module: str) -> ModuleSpec | None:
    parent, _, last = module.rpartition(".")
    if not parent:
        return importlib.util.find_spec(module)
    folders = getattr(_spec(parent), "submodule_search_locations", None)
    # By its last part alone, or a folder without __init__.py would need its parent imported.
    spec = PathFinder.find_spec(last, list(folders)) if folders else None
    if spec and spec.origin is None:
        spec.submodule_search_locations = [str(Path(each, last)) for each in folders or ()]
    return spec


@functools.cache
def _source(module: str) -> list[ast.stmt] | None:
    """None for a compiled module."""
    origin = getattr(_spec(module), "origin", None)
    if origin is None:
        return []
    try:
        return ast.parse(Path(origin).read_bytes()).body if origin.endswith(".py") else None
    except (OSError, SyntaxError):
        return None


def _in_module(module: str, path: Sequence[str], hops: int) -> Presence:
    body = _source(module)
    if body is None:
        return Presence.UNKNOWN if path else Presence.FOUND
    if any(isinstance(statement, ast.Raise) for statement in body):
        return Presence.MISSING
    if not path:
        return Presence.FOUND
    child = f"{module}.{path[0]}"
    if not _spec(child):
        return _best(_bindings(module, body, path, hops))
    found = _in_module(child, path[1:], hops)
    if found is Presence.FOUND:
        return found
    # The package may give the module's name to something else. Its `__getattr__` only imports it.
    plain = [each for each in _executed(body) if getattr(each, "name", "") != "__getattr__"]
    return max(found, _best(_bindings(module, plain, path, hops)))


def _best(answers: Iterable[Presence]) -> Presence:
    best = Presence.MISSING
    for answer in answers:
        if (best := max(best, answer)) is Presence.FOUND:
            break
    return best


def _bindings(
    module: str, body: list[ast.stmt], path: Sequence[str], hops: int
) -> Iterator[Presence]:
    """An answer for each statement of a module or a class that may bind the path's first part."""
    name, *rest = path
    opaque = Presence.UNKNOWN if rest else Presence.FOUND
    for statement in _executed(body):
        if isinstance(statement, ast.ImportFrom):
            origin = _absolute(module, statement)
            for alias in statement.names:
                if alias.name == "*":
                    yield look_up(".".join([origin, *path]), hops)
                elif (alias.asname or alias.name) == name and (origin, alias.name) != (
                    module,
                    name,
                ):
                    found = look_up(".".join([origin, alias.name, *rest]), hops)
                    yield opaque if found is Presence.UNKNOWN else found
        elif isinstance(statement, ast.Import):
            if any((each.asname or each.name.split(".")[0]) == name for each in statement.names):
                yield opaque
        elif isinstance(statement, ast.ClassDef):
            if statement.name == name:
                yield _in_class(module, statement, rest, hops)
        elif isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef)):
            if statement.name == name:
                yield Presence.MISSING if _is_stub(statement) else opaque
            elif statement.name == "__getattr__" and _may_supply(statement, body, name):
                yield Presence.UNKNOWN
        elif isinstance(statement, (ast.Assign, ast.AnnAssign)):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            if any(getattr(n, "id", None) == name for each in targets for n in ast.walk(each)):
                yield opaque


def _executed(body: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements that may run as the body does, whichever way its branches go."""
    for statement in body:
        if isinstance(statement, ast.If):
            for_types = ast.unparse(statement.test).endswith("TYPE_CHECKING")
            yield from _executed([*([] if for_types else statement.body), *statement.orelse])
        elif isinstance(statement, ast.Try):
            handled = (each for handler in statement.handlers for each in handler.body)
            yield from _executed([*statement.body, *handled, *statement.orelse])
        elif isinstance(statement, ast.With):
            yield from _executed(statement.body)
        else:
            yield statement


def _absolute(module: str, statement: ast.ImportFrom) -> str:
    is_package = getattr(_spec(module), "submodule_search_locations", None) is not None
    package = module if is_package else module.rpartition(".")[0]
    return importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)


def _in_class(module: str, owner: ast.ClassDef, path: Sequence[str], hops: int) -> Presence:
    if not path:
        makers = (each for each in owner.body if getattr(each, "name", "") in _MAKERS)
        return Presence.MISSING if any(map(_is_stub, makers)) else Presence.FOUND
    if own := list(_bindings(module, owner.body, path, hops)):
        return max(own)
    if path[0].startswith("_") or owner.keywords:  # a decorator or a metaclass may add it
        return Presence.UNKNOWN
    bases = (ast.unparse(base).partition("[")[0] for base in owner.bases)
    return _best(
        _inherited(f"{module}.{base}", path, hops) for base in bases if base not in _EMPTY_BASES
    )


def _inherited(base: str, path: Sequence[str], hops: int) -> Presence:
    if look_up(base, hops) is Presence.MISSING:  # one of Python's own, such as Exception
        return Presence.UNKNOWN
    return look_up(".".join([base, *path]), hops)


def _is_stub(function: ast.stmt) -> bool:
    """Ray leaves many a removed name in place, to raise a DeprecationWarning."""
    body = [each for each in getattr(function, "body", ()) if not isinstance(each, ast.Expr)]
    return bool(body) and ast.unparse(body[0]).startswith("raise DeprecationWarning")


def _may_supply(hook: ast.AST, body: list[ast.stmt], name: str) -> bool:
    """A `__getattr__` that ends by raising is taken to know only names that stand beside it."""
    if not isinstance(getattr(hook, "body", [None])[-1], ast.Raise):
        return True
    nodes = (node for statement in body for node in ast.walk(statement))
    return any(isinstance(node, ast.Constant) and node.value == name for node in nodes)
