"""The import hook: it adapts Ray's modules as they load, and supplies those that are gone."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# The rest of Ray is imported by every worker, which should not pay for our tables.
_LIBRARIES = (
    "ray.air",
    "ray.data",
    "ray.train",
    "ray.tune",
    "ray.serve",
    "ray.rllib.agents",
    "ray.util.sgd",
    "ray.util.ml_utils",
)


def install() -> None:
    """Turn the layer on in this process, before or after Ray is imported. Idempotent."""
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Finder())
    for name, module in list(sys.modules.items()):
        if module is not None and _concerns_us(name):
            _adapt(module)


def _concerns_us(module_name: str) -> bool:
    return module_name.startswith(_LIBRARIES) and not _ray_has_old_names()


@functools.cache
def _ray_has_old_names() -> bool:
    folders = sys.modules["ray"].__path__
    return any(os.path.exists(os.path.join(folder, "air", "checkpoint.py")) for folder in folders)


def _adapt(module: ModuleType) -> None:
    from glue_ray_magics.legacy import adapting

    adapting.adapt(module)


class _Finder:
    """First on `sys.meta_path`. It passes on every module that the tables do not name."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not _concerns_us(name):
            return None
        from glue_ray_magics.legacy import adapting, names

        removed = names.removed(name)
        if removed is None and name not in adapting.MODULES:
            return None
        spec = None if removed and removed.overrides else PathFinder.find_spec(name, path, target)
        if spec is not None:
            if spec.loader is not None:
                spec.loader = _AdaptingLoader(spec.loader)  # type: ignore[assignment]
            return spec
        if removed is not None:
            # `from ray.train import Trainer` ends here too, after the attribute was not found.
            # With `name=` set, Python would put its own message in place of this one.
            raise ModuleNotFoundError(removed.error_message())
        if name in names.PROVIDING_MODULES:
            return ModuleSpec(name, _AdaptingLoader(None), is_package=True)  # type: ignore[arg-type]
        return None


class _AdaptingLoader:
    """Runs Ray's own loader, if the module still exists, and then adapts the module."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if self._loader is not None:
            self._loader.exec_module(module)
        _adapt(module)

    def __getattr__(self, name: str) -> Any:
        # Tracebacks and importlib.resources ask a module's loader for source and data.
        return getattr(self._loader, name)
