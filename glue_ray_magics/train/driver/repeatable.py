"""Whether a cell can run again without doing anything twice outside its own process.

That cannot be known of code in general, so only a cell that keeps to libraries which compute, and
to their names which do not write, is taken to be safe.
"""

from __future__ import annotations

import dis
import re
import types
from collections.abc import Iterator
from typing import Any

from glue_ray_magics.train.core.names import Usage
from glue_ray_magics.train.worker.plain_state import functions_within

_COMPUTING = {
    *("__future__", "__main__", "builtins", "collections", "copy", "dataclasses", "functools"),
    *("itertools", "math", "operator", "random", "re", "string", "time", "typing"),
    *("numpy", "pandas", "scipy", "sklearn", "tensorflow", "keras", "tf_keras"),
}
_ACTS = re.compile(
    r"open\w*|exec|eval|__import__|remote|memmap|tofile|mkdir|makedirs|rename|remove|rmtree|gfile"
    r"|(save|write|dump|export)\w*|\w+_writer|\w+Writer|to_(?!numpy|categorical|list|tensor)\w+"
)


def is_repeatable(source: str, usage: Usage, namespace: dict[str, Any]) -> bool:
    """`usage` is that of the cell, and of the session's functions that it uses."""
    values = [namespace[name] for name in usage.reads if name in namespace]
    codes = [compile(source, "<cell>", "exec", dont_inherit=True)]
    for value in values:
        members = vars(value).values() if isinstance(value, type) else [value]
        codes += [f.__code__ for member in members for f in functions_within(member, namespace)]
    modules = {*map(_home, values), *(name for code in codes for name in _imports(code))}
    is_computing = _COMPUTING.issuperset(name.partition(".")[0] for name in modules)
    return is_computing and not any(map(_ACTS.fullmatch, usage.words))


def _home(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__
    is_definition = isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType))
    return str((value if is_definition else type(value)).__module__)


def _imports(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _imports(constant)
