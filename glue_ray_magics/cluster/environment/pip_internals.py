"""What we use of pip that it does not promise: its copy of `packaging`, and Python's copy of it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING

from glue_ray_magics.link.errors import PackageError

if TYPE_CHECKING:
    from packaging.requirements import Requirement


def bundled_pip() -> Path | None:
    """The wheel that `ensurepip` would install. It runs as it is."""
    bundled = Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
    folders = [bundled, *map(Path, filter(None, [sysconfig.get_config_var("WHEEL_PKG_DIR")]))]
    return next((wheel for folder in folders for wheel in folder.glob("pip-*.whl")), None)


@functools.cache
def requirement_class() -> type[Requirement]:
    found: type[Requirement]
    for package in ("packaging", "pip._vendor.packaging"):
        with contextlib.suppress(ImportError):
            found = importlib.import_module(f"{package}.requirements").Requirement
            return found
    wheel = bundled_pip()
    if wheel is None:
        raise PackageError(
            f"{sys.executable} has neither `packaging` nor pip, so it cannot read requirements. "
            "Install one of them there."
        )
    sys.modules.pop("pip", None)  # a layer's stand-in
    sys.path.insert(0, str(wheel))
    try:
        found = importlib.import_module("pip._vendor.packaging.requirements").Requirement
    finally:
        sys.path.remove(str(wheel))
    return found
