"""Recognises code that only assigns literals or sets %env, and so can run in both kernels."""

from __future__ import annotations

import ast
import builtins
import contextlib
import re
import warnings
from typing import Any

from IPython.utils.capture import capture_output

from glue_ray_magics.session.python_lines import statements

_SET_ENV = re.compile(r"\s*%(?:env|set_env)\s+[^\s=]+(?:\s*=|\s+\S)")
# Nearly all ordinary cells fail this at their first statement, and are never parsed.
_LIKELY_START = re.compile(
    r"(?:[^\S\n]*(?:#.*)?\n)*[^\S\n]*"
    r"""(?:%(?:set_)?env\s|[\w(\[][^\n=.]*=\s*(?:[-+.\d"'(\[{\\]|\w{1,2}["']|\w+\s*[=(]"""
    r"|True|False|None))"
)
_CLEARLY_CODE = re.compile(r"^(?:(?:import|from|def|class|for|with|if) |[\w.]+\()", re.MULTILINE)


class LocalCopies:
    """Runs such code in the notebook kernel, for the router, which runs it on the session too.

    Reading a large cell takes seconds, so that is put off until its names may be needed here.
    """

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._waiting: list[str] = []

    def run(self, source: str) -> None:
        self.catch_up()
        self._run_quietly(source)

    def put_off(self, source: str) -> None:
        """Takes any code without magics."""
        self._waiting = [*(each for each in self._waiting if each != source), source]

    def catch_up(self) -> None:
        while self._waiting:
            if only_sets_values(self._waiting[0]):
                self._run_quietly(self._waiting[0])
            del self._waiting[0]

    def _run_quietly(self, source: str) -> None:
        # The session reports any error.
        with capture_output(), contextlib.suppress(Exception):
            try:
                self._shell.ex(source)
            except SyntaxError:  # it needs IPython's reading, which is several times slower
                self._shell.run_cell(source, silent=True)


def only_sets_values(source: str) -> bool:
    if not _LIKELY_START.match(source):
        return False
    if '"""' not in source and "'''" not in source and _CLEARLY_CODE.search(source):
        return False
    lines = source.replace("\r\n", "\n").split("\n")
    indents = set()
    for statement in statements(lines):
        indents.add(statement.indent)
        text = "\n".join(lines[statement.start : statement.end]).lstrip()
        if not _SET_ENV.match(text) and not _assigns_literals(text):
            return False
    return len(indents) == 1


def _assigns_literals(text: str) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return all(map(_is_literal_assignment, ast.parse(text).body))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False


def _is_literal_assignment(node: ast.stmt) -> bool:
    if isinstance(node, ast.Assign):
        return all(map(_is_names, node.targets)) and _is_literal(node.value)
    if isinstance(node, ast.AnnAssign) and node.value is not None:
        return _is_names(node.target) and _is_builtin(node.annotation) and _is_literal(node.value)
    return False


def _is_names(node: ast.expr) -> bool:
    if isinstance(node, (ast.Tuple, ast.List)):
        return all(map(_is_names, node.elts))
    return isinstance(node, ast.Name)


def _is_builtin(annotation: ast.expr) -> bool:
    """An annotation is evaluated, and the session's imports are unknown to the notebook kernel."""
    return not any(
        isinstance(node, ast.Call)
        or (isinstance(node, ast.Name) and not hasattr(builtins, node.id))
        for node in ast.walk(annotation)
    )


def _is_literal(node: ast.expr | None) -> bool:
    if isinstance(node, (ast.List, ast.Tuple, ast.Set)):
        return all(map(_is_literal, node.elts))
    if isinstance(node, ast.Dict):
        return all(map(_is_literal, [*node.keys, *node.values]))
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, (ast.UAdd, ast.USub)):
        return isinstance(node.operand, ast.Constant)
    if isinstance(node, ast.Call):  # how papermill writes the floats that have no literal
        return ast.unparse(node) in ("float('nan')", "float('inf')", "float('-inf')")
    return isinstance(node, ast.Constant)
