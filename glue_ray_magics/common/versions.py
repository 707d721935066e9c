"""Versions of Python and of libraries, where the two sides may differ."""

from __future__ import annotations

import re
import sys

_LIBRARIES = ("numpy", "pandas", "pyarrow")


def library_versions() -> dict[str, str]:
    """Major and minor versions of Python and of those libraries that are here. Imports none."""
    versions = {"Python": f"{sys.version_info.major}.{sys.version_info.minor}"}
    for library in _LIBRARIES:
        version = getattr(sys.modules.get(library), "__version__", None) or _on_disk(library)
        if version:
            versions[library] = ".".join(version.split(".")[:2])
    return versions


def _on_disk(library: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def version_of(text: str) -> tuple[int, ...]:
    """A Ray version's major and minor numbers."""
    return tuple(map(int, re.findall(r"\d+", text)[:2]))
