"""Applies the tables of `names` and `patches` to one of Ray's modules.

This runs in the middle of Ray's own circular imports, so it imports nothing of Ray, and our
implementations are loaded only when they are first called.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections import defaultdict
from types import ModuleType
from typing import Any

from glue_ray_magics.legacy import names, notice, ray_private
from glue_ray_magics.legacy.names import OldName
from glue_ray_magics.legacy.patches import PATCHES, Patch

_NAMES: dict[str, dict[str, OldName]] = defaultdict(dict)
for _row in names.TABLE:
    if _row.ours or _row.removed:
        for _module, _attribute in _row.places():
            _NAMES[_module][_attribute] = _row

_PATCHES: dict[str, list[Patch]] = defaultdict(list)
for _patch in PATCHES:
    _PATCHES[_patch.module].append(_patch)

MODULES = frozenset([*_NAMES, *_PATCHES, *names.PROVIDING_MODULES])


def adapt(module: ModuleType) -> None:
    if module.__name__ in ("ray.train", "ray.tune"):
        ray_private.require_patched_modules()
    for patch in _PATCHES.get(module.__name__, ()):
        _apply(patch, module)
    rows = _NAMES.get(module.__name__, {})
    members = {name: row for name, row in rows.items() if "." in name}
    for name, row in members.items():
        owner_name, member = name.split(".")
        owner = vars(module).get(owner_name)
        if owner is not None and not any(member in vars(base) for base in owner.__mro__):
            setattr(owner, member, _OldMember(row))
    if len(rows) > len(members):
        _add_attributes(module, {name: row for name, row in rows.items() if name not in members})


@functools.cache
def load(reference: str) -> Any:
    """Import `module` or `module:attribute` from this package."""
    module_name, _, attribute = reference.partition(":")
    module = importlib.import_module(f"{__package__}.{module_name}")
    return functools.reduce(getattr, attribute.split("."), module) if attribute else module


def _provide(row: OldName) -> Any:
    if row.ours is None:
        raise AttributeError(row.error_message())
    notice.note_use(row.name)
    return load(row.ours)


def _add_attributes(module: ModuleType, rows: dict[str, OldName]) -> None:
    fallback = vars(module).get("__getattr__")

    overridden = [name for name, row in rows.items() if row.overrides and name in vars(module)]
    rays_own = {name: vars(module).pop(name) for name in overridden}

    def __getattr__(name: str) -> object:
        if name in rays_own and _ray_is_asking():
            return rays_own[name]
        if name in rows:
            return _provide(rows[name])
        if fallback is not None:
            return fallback(name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = __getattr__


def _ray_is_asking() -> bool:
    """Some releases import their own stub of a removed name, which is no use of it."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return bool(frame.f_globals.get("__name__", "").startswith("ray."))


class _OldMember:
    """A removed method or property of one of Ray's classes."""

    def __init__(self, row: OldName) -> None:
        self._row = row

    def __get__(self, instance: object, owner: type | None = None) -> object:
        # Ray and abc walk over the members of classes, which is not a use.
        if instance is None:
            return self
        return _provide(self._row).__get__(instance, owner)


def _apply(patch: Patch, module: ModuleType) -> None:
    owner_name, _, name = patch.target.rpartition(".")
    owner: Any = vars(module).get(owner_name) if owner_name else module
    if owner is None:
        ray_private.on_missing_target(patch.module, patch.target)
        return
    if patch.kind == "class method":
        _wrap_class_method(owner, name, patch.around)
        return
    original = getattr(owner, name, None) if owner_name else vars(module).get(name)

    def wrapper(*args: object, **kwargs: object) -> object:
        return load(patch.around)(original, *args, **kwargs)

    if original is None:
        ray_private.on_missing_target(patch.module, patch.target)
        if patch.kind == "added function":
            wrapper.__module__, wrapper.__qualname__ = module.__name__, name
            setattr(owner, name, wrapper)
        return
    if name == "__new__":
        # inspect.signature(cls) reads __new__ first, and should go on showing Ray's arguments.
        owner.__new__ = staticmethod(functools.wraps(owner.__init__)(wrapper))
        return
    functools.update_wrapper(wrapper, original)
    setattr(owner, name, wrapper)
    if not owner_name:
        # When Ray was imported first, its packages already hold the function under this name.
        for holder_name, holder in list(sys.modules.items()):
            if holder_name.startswith("ray.") and vars(holder).get(name) is original:
                setattr(holder, name, wrapper)


def _wrap_class_method(owner: type, name: str, around: str) -> None:
    found = (vars(base)[name] for base in owner.__mro__ if name in vars(base))
    original = getattr(next(found, None), "__func__", None)

    def wrapper(cls: type, /, *args: object, **kwargs: object) -> object:
        return load(around)(original, cls, *args, **kwargs)

    wrapper.__name__ = name
    if original is not None:
        functools.update_wrapper(wrapper, original)
    setattr(owner, name, classmethod(wrapper))
