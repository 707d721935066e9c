"""What we use of pip that it does not promise: its copy of `packaging`, and Python's copy of it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from glue_ray_magics.link.errors import PackageError

if TYPE_CHECKING:
    from packaging.requirements import Requirement


def bundled_pip() -> Path | None:
    """The wheel that `ensurepip` would install. It runs as it is."""
    bundled = Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
    folders = [bundled, *map(Path, filter(None, [sysconfig.get_config_var("WHEEL_PKG_DIR")]))]
    return next((wheel for folder in folders for wheel in folder.glob("pip-*.whl")), None)


def parse_requirement(text: str) -> Requirement:
    """Raises ValueError."""
    parsed: Requirement = _requirements_module().Requirement(text)
    return parsed


@functools.cache
def _requirements_module() -> ModuleType:
    for package in ("packaging", "pip._vendor.packaging"):
        with contextlib.suppress(ImportError):
            return importlib.import_module(f"{package}.requirements")
    wheel = bundled_pip()
    if wheel is None:
        raise PackageError(
            f"{sys.executable} has neither `packaging` nor pip, so it cannot read requirements. "
            "Install one of them there."
        )
    sys.modules.pop("pip", None)  # a layer's stand-in
    sys.path.insert(0, str(wheel))
    try:
        return importlib.import_module("pip._vendor.packaging.requirements")
    finally:
        sys.path.remove(str(wheel))
