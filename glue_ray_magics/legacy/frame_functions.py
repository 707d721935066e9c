"""Tells whether a function was written for the DataFrames that `map_batches` once gave.

Today's default is a dict of arrays. Only two signs count: the batch is annotated as a DataFrame,
or it is used in a way that would fail on a dict of arrays.
"""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from types import CodeType


def expects_dataframe(function: Any) -> bool:
    code_owner, batch = _batch_parameter(function)
    if batch is None:
        return False
    annotation = batch.annotation
    if annotation is pd.DataFrame or (
        isinstance(annotation, str) and annotation in ("pd.DataFrame", "pandas.DataFrame")
    ):
        return True
    code = getattr(code_owner, "__code__", None)
    # A function that asks what it was given may be ready for both.
    if code is None or {"isinstance", "hasattr", "type"} & set(code.co_names):
        return False
    return _uses_as_dataframe(list(_steps(code)), batch.name)


def _batch_parameter(function: Any) -> tuple[Any, inspect.Parameter | None]:
    is_class = isinstance(function, type)
    target = function.__call__ if is_class else function
    try:
        parameters = list(inspect.signature(target, follow_wrapped=False).parameters.values())
    except (TypeError, ValueError):
        return None, None
    return target, next(iter(parameters[is_class:]), None)


def _steps(code: CodeType) -> Iterator[tuple[str, Any]]:
    """The bytecode, in terms that are the same from one Python to the next."""
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        if "_FAST" in name or name.endswith("_DEREF"):
            # Newer Pythons fuse two of these into one instruction.
            verbs = [word for word in name.split("_") if word in ("LOAD", "STORE")]
            yield from zip(verbs, value if isinstance(value, tuple) else [value])
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            # From Python 3.12 the two are one instruction, whose lowest bit tells them apart.
            fused = sys.version_info >= (3, 12) and (instruction.arg or 0) & 1
            yield "ATTRIBUTE", f"{value}()" if name == "LOAD_METHOD" or fused else value
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]"):
            yield "INDEX", None
        else:
            yield name, value


def _uses_as_dataframe(steps: list[tuple[str, Any]], batch: str) -> bool:
    for index, step in enumerate(steps):
        if step == ("STORE", batch):
            return False
        if step != ("LOAD", batch):
            continue
        verbs, values = zip(*steps[index + 1 : index + 4], ("END", None))
        if verbs[0] == "ATTRIBUTE" and _only_on(values[0], pd.DataFrame, dict):
            return True
        if verbs[:3] == ("LOAD_CONST", "INDEX", "ATTRIBUTE") and _only_on(
            values[2], pd.Series, np.ndarray
        ):
            return True
    return False


def _only_on(attribute: str, old: type, todays: type) -> bool:
    name = attribute.removesuffix("()")
    # A dict has `values` too, but as a method.
    return hasattr(old, name) and (attribute == "values" or not hasattr(todays, name))
