"""What code in the user's own modules mentions. It travels by name, so pickling never sees it."""

from __future__ import annotations

import functools
import sys
from pathlib import Path
from types import FunctionType, ModuleType

from glue_ray_magics.common.user_modules import is_installed
from glue_ray_magics.train.core import names


def words_behind(root: object, words: frozenset[str] = frozenset()) -> frozenset[str]:
    """The words of a function or class, and of those that it uses.

    Of a module, the attributes that `words` name are followed.
    """
    found: set[str] = set()
    pending, seen = [(root, words)], set()
    while pending:
        value, mentioned = pending.pop()
        value = getattr(value, "__func__", value) if type(value) in _WRAPPERS else value
        if id(value) in seen or not _is_from_a_users_file(value):
            continue
        seen.add(id(value))
        if isinstance(value, FunctionType):
            usage = names.usage_of(value.__code__)
            found |= usage.words
            pending += [(value.__globals__.get(name), usage.words) for name in usage.reads]
        elif isinstance(value, type):
            pending += [(each, mentioned) for each in (*vars(value).values(), *value.__bases__)]
        else:
            pending += [(vars(value).get(name), mentioned) for name in mentioned]
    return frozenset(found)


def is_users_class(cls: type) -> bool:
    return cls.__module__ == "__main__" or _is_from_a_users_file(cls)


_WRAPPERS = (staticmethod, classmethod)


def _is_from_a_users_file(value: object) -> bool:
    if isinstance(value, (FunctionType, type)):
        value = sys.modules.get(value.__module__)
    path = vars(value).get("__file__") if isinstance(value, ModuleType) else None
    if path is None or is_installed(path):
        return False
    return not _has_metadata(vars(value)["__name__"].partition(".")[0])


@functools.cache
def _has_metadata(package: str) -> bool:
    """As `pip install --target` leaves beside a library, in a folder of any name."""
    folders = getattr(sys.modules.get(package), "__path__", ())
    return any(any(Path(each).parent.glob(f"{package}-*.dist-info")) for each in folders)
