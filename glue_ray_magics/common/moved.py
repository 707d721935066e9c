"""The paths by which users' pickles and kept sessions name our modules, and what each means.

A pickle names a function by its module, so these paths are part of a stored format. They are also
what we write: the other side may be a session that an earlier release started.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_PACKAGE = "glue_ray_magics."
MOVED = {
    "link.array_values": "transfer.array_values",
    "link.pandas_values": "transfer.pandas_values",
    "link.keras_models": "keras_state.models",
    "link.keras_pickling": "keras_state.pickling",
    "link.keras_private": "keras_state.keras_private",
    "train.engine": "keras_state.optimizer_weights",
    # Not in a pickle: a kept session's environment imports it in every new Ray worker.
    "cluster.process_setup": "cluster.nodes.process_setup",
}


class _StoredPaths:
    """The finder and loader through which Python imports a path of the table."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        is_stored = name.startswith(_PACKAGE) and name.removeprefix(_PACKAGE) in MOVED
        return ModuleSpec(name, self) if is_stored else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever its loader has left under the name.
        real = _PACKAGE + MOVED[module.__name__.removeprefix(_PACKAGE)]
        sys.modules[module.__name__] = importlib.import_module(real)


_FINDER = _StoredPaths()


def accept_stored_paths() -> None:
    """Called by each package that a stored path leads through, as Python imports that first."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.append(_FINDER)


def pickle_by_stored_path(name: str) -> None:
    """Called at the end of the module `name`, so that pickles name what it defines as stored."""
    (stored,) = (_PACKAGE + old for old, new in MOVED.items() if _PACKAGE + new == name)
    module = sys.modules[stored] = sys.modules[name]
    for value in vars(module).values():
        if callable(value) and getattr(value, "__module__", None) == name:
            value.__module__ = stored
