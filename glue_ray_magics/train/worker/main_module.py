"""A worker's `__main__`, where `pickle` and process pools look up the notebook's names."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

# Ray's own script is still running in the module that ours replaces.
_replaced: list[ModuleType] = []


def install(before_lookup: Callable[[str], None]) -> dict[str, Any]:
    """Returns the new module's namespace. Code that runs in that does not call `before_lookup`."""

    class Main(ModuleType):
        """A pickle names classes that its cell never mentions, so that were never sent."""

        def __getattribute__(self, name: str) -> Any:
            if not name.startswith("__"):
                before_lookup(name)
            return super().__getattribute__(name)

    _replaced.append(sys.modules["__main__"])
    main = sys.modules["__main__"] = Main("__main__")
    return vars(main)
