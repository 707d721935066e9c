"""What the user's code that has called us looks like: its line, its locals and its loops."""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from glue_ray_magics.common.user_modules import is_installed
from glue_ray_magics.train.core.names import names_in

# With one of these, a loop converts NumPy batches for itself.
_CONVERSIONS = {"from_numpy", "tensor", "Tensor", "FloatTensor", "LongTensor", "astype"}

_is_installed = functools.lru_cache(maxsize=4096)(is_installed)


def is_users(frame: FrameType) -> bool:
    return not _is_installed(frame.f_code.co_filename)


def frames() -> Iterator[FrameType]:
    """The user's, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if is_users(frame):
            yield frame
        frame = frame.f_back


def line() -> int:
    return next((frame.f_lineno for frame in frames()), 0)


def place() -> tuple[tuple[str, int], ...]:
    """Tells one call from another, also where both pass through the same function."""
    return tuple((frame.f_code.co_filename, frame.f_lineno) for frame in frames())


def local_values() -> dict[str, Any]:
    functions = [frame for frame in frames() if frame.f_code.co_name != "<module>"]
    return {
        f"{frame.f_code.co_name}:{name}": value
        for frame in functions
        for name, value in frame.f_locals.items()
    }


@functools.lru_cache(maxsize=64)
def _loops_in(source: str) -> list[ast.For]:
    with contextlib.suppress(SyntaxError):
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.For)]
    return []


def _loops() -> Iterator[tuple[ast.For, FrameType]]:
    """The `for` statements that the call is in, innermost first."""
    for frame in frames():
        loops = _loops_in("".join(linecache.getlines(frame.f_code.co_filename)))
        for loop in reversed(loops):
            if loop.lineno <= frame.f_lineno <= (loop.end_lineno or 0):
                yield loop, frame


def converts_its_batches() -> bool:
    """Whether the loop that is beginning was written for NumPy arrays."""
    for loop, _ in _loops():
        names = names_in(loop.target)
        calls = (node for node in ast.walk(loop) if isinstance(node, ast.Call))
        for call in calls:
            if isinstance(call.func, ast.Attribute) and call.func.attr in _CONVERSIONS:
                given = call.func.value if call.func.attr == "astype" else [*call.args, call][0]
                while isinstance(given, ast.Subscript):
                    given = given.value
                if isinstance(given, ast.Name) and given.id in names:
                    return True
        break
    return False


def planned_epochs() -> int:
    """The length of the `range` whose loop is around the one that is beginning; else 0."""
    for loop, frame in list(_loops())[1:2]:
        calls = [node for node in ast.walk(loop.iter) if isinstance(node, ast.Call)]
        # With no other call in it, evaluating it again has no effects.
        if calls and ast.unparse(calls[-1].func) == "range":
            with contextlib.suppress(Exception):
                return len(eval(ast.unparse(calls[-1]), frame.f_globals, dict(frame.f_locals)))
    return 0
