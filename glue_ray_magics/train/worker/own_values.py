"""Which of a cell's names plainly hold one rank's own value, and so are no forgotten total.

That is told by where a value comes from, never by what it is called.
"""

from __future__ import annotations

import ast
import datetime
import os
import time
import types
from typing import Any

from glue_ray_magics.train.core.names import names_in

_CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "thread_time")
_PROCESS_FUNCTIONS = (
    *(getattr(time, f"{clock}{unit}") for clock in _CLOCKS for unit in ("", "_ns")),
    datetime.datetime.now,
    os.getpid,
)
# As libraries spell a process's number, and CUDA's stopwatch.
_PROCESS_ATTRIBUTES = {
    *("rank", "local_rank", "global_rank", "get_rank", "process_index", "local_process_index"),
    "elapsed_time",
}
_PROCESS_VARIABLES = {"RANK", "LOCAL_RANK", "GROUP_RANK"}
_CONVERSIONS = {"int", "float", "round", "abs", "min", "max", "total_seconds", "timestamp"}


def names_in_cell(source: str, namespace: dict[str, Any]) -> set[str]:
    """A loop's batches, what `shard.sum` is given, timings, and what is computed from `rank`."""
    found: set[str] = set()
    values: dict[str, list[ast.expr]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.For):
            found |= names_in(node.target)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("shard.sum", "shard.gather"):
            found.update(*map(names_in, node.args))
        elif isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign)) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                is_added = isinstance(node, ast.AugAssign)
                value = ast.BinOp(target, ast.Add(), node.value) if is_added else node.value
                for name in _assigned_by(target):
                    values.setdefault(name, []).append(value)
    return found | _about_the_process(values, namespace)


def _assigned_by(target: ast.expr) -> set[str]:
    while isinstance(target, (ast.Subscript, ast.Attribute)):
        target = target.value
    return names_in(target)


def _about_the_process(values: dict[str, list[ast.expr]], namespace: dict[str, Any]) -> set[str]:
    """The names whose every assignment, a constant's aside, is arithmetic on such a value."""
    known = {"rank"}

    def is_source(node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            function = _resolved(node.func, namespace)
            is_builtin = isinstance(function, types.BuiltinFunctionType)
            return (is_builtin and function in _PROCESS_FUNCTIONS) or is_source(node.func)
        if isinstance(node, ast.Subscript):
            return isinstance(node.slice, ast.Constant) and node.slice.value in _PROCESS_VARIABLES
        return isinstance(node, ast.Attribute) and node.attr in _PROCESS_ATTRIBUTES

    def inputs(node: ast.AST, name: str) -> list[bool] | None:
        """For each, whether it is about the process. None if a function may add rows to them."""
        if is_source(node):
            return [True]
        if isinstance(node, ast.Name):
            return [] if node.id in (name, *_CONVERSIONS) else [node.id in known]
        if isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] not in _CONVERSIONS:
            return None
        parts = [inputs(child, name) for child in ast.iter_child_nodes(node)]
        return None if None in parts else [each for part in parts for each in part or ()]

    def qualifies(name: str) -> bool:
        verdicts = []
        for value in values[name]:
            given = inputs(value, name)
            if given is None:
                return False
            if given:  # A running total must have nothing else added to it.
                verdicts.append(all(given) if name in names_in(value) else any(given))
        return bool(verdicts) and all(verdicts)

    while more := set(filter(qualifies, values.keys() - known)):
        known |= more
    return known


def _resolved(node: ast.expr, namespace: dict[str, Any]) -> object:
    """What a dotted name stands for, whichever way it was imported."""
    if isinstance(node, ast.Attribute):
        owner = _resolved(node.value, namespace)
        if isinstance(owner, types.ModuleType):
            return vars(owner).get(node.attr)  # `getattr` may import, warn or raise
        return getattr(owner, node.attr, None) if owner is datetime.datetime else None
    return namespace.get(node.id) if isinstance(node, ast.Name) else None
