"""The classes and functions that are registered with either Keras, for it to save and load."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from glue_ray_magics.train.keras.process_state import KERAS_PACKAGES, custom_object_tables


class _Registration:
    """One registered object. Unpickling this registers it in that process too."""

    def __init__(self, package: str, obj: Any) -> None:
        self.package = package
        self.obj = obj
        self.saved_as: str | None = None
        self.loaded_as: list[str] = []  # none once a later definition has taken its name

    def __reduce__(self) -> tuple[Any, ...]:
        return _register, (self.package, self.obj, self.saved_as, self.loaded_as)


def registrations() -> dict[str, object]:
    found: list[_Registration] = []
    for package in KERAS_PACKAGES:
        if package in sys.modules:
            objects, names = custom_object_tables(package)
            each = {id(obj): _Registration(package, obj) for obj in (*objects.values(), *names)}
            for obj, name in names.items():
                each[id(obj)].saved_as = name
            for name, obj in objects.items():
                each[id(obj)].loaded_as.append(name)
            found += each.values()
    return {
        repr((one.package, id(one.obj), one.saved_as, one.loaded_as)): one
        for one in found
        if not (one.saved_as and _is_keras_own(one.obj))
    }


def _is_keras_own(obj: Any) -> bool:
    return str(getattr(obj, "__module__", "")).partition(".")[0] in KERAS_PACKAGES


def _register(package: str, obj: Any, saved_as: str | None, loaded_as: list[str]) -> None:
    importlib.import_module(package)
    objects, names = custom_object_tables(package)
    objects.update(dict.fromkeys(loaded_as, obj))
    if saved_as is not None:
        names[obj] = saved_as
