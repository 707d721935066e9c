"""Whether anyone has seeded Python's and NumPy's global generators. Their state does not say."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from glue_ray_magics.common.after_import import after_import

_seeded: dict[str, bool] = {}


@functools.cache
def watch() -> None:
    """Call this before the user's code runs."""
    for name in ("random", "numpy.random"):
        after_import(name, _watch_seed)


def is_seeded(module: str) -> bool:
    return _seeded.get(module, False)


def note(module: str, seeded: bool) -> None:
    _seeded[module] = seeded


def _watch_seed(module: ModuleType) -> None:
    stock, name = module.seed, module.__name__

    @functools.wraps(stock)
    def seed(*args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        note(name, any(value is not None for value in (*args, *kwargs.values())))

    seed.__module__, seed.__qualname__ = name, "seed"  # so that it is pickled by name
    vars(module)["seed"] = seed
