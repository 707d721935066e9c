"""Finds the imports that are written in a cell, or in a script that it gives to `%run`."""

from __future__ import annotations

import ast
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from glue_ray_magics.common.cell_syntax import catches_failed_import, shell_call


class CellImport(NamedTuple):
    """A top-level module that a statement imports."""

    module: str
    optional: bool  # a `try` of the cell's own would catch its failure


def imports_in(
    node: ast.AST, to_python: Callable[[str], str], optional: bool = False
) -> Iterator[CellImport]:
    """Those in functions and under `%%distributed` count too, since they may run on a worker."""
    if isinstance(node, ast.Import):
        yield from (CellImport(each.name.partition(".")[0], optional) for each in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
        yield CellImport(node.module.partition(".")[0], optional)
    elif call := shell_call(node):
        try:
            tree = ast.parse(_code_run_by(call, to_python))
        except (SyntaxError, ValueError, OSError):
            return  # the magic reports it
        yield from imports_in(tree, to_python, optional)
    else:
        guarded = catches_failed_import(node)
        # Only statements are visited, so a long literal costs nothing.
        for field in ("body", "handlers", "cases", "orelse", "finalbody"):
            for child in getattr(node, field, ()):
                yield from imports_in(child, to_python, optional or (guarded and field == "body"))


def _code_run_by(call: list[str], to_python: Callable[[str], str]) -> str | bytes:
    """IPython shows us the body of its other magics, such as `%%time`, when it runs them."""
    if call[:2] == ["run_cell_magic", "distributed"]:
        return to_python(call[-1])
    if call[:2] == ["run_line_magic", "run"]:
        for word in shlex.split(call[-1]):
            if word.endswith(".py"):
                return Path(word).expanduser().read_bytes()
    return ""
