"""Which packages a list of folders holds.

Names and versions come from folder names, so a cache hit opens no package's metadata.
"""

from __future__ import annotations

import os
import re
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path


def canonical_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


@dataclass
class Distribution:
    """An installed package, read from its metadata without importing it."""

    name: str  # canonical
    version: str
    location: Path  # its .dist-info or .egg-info

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @cached_property
    def requires(self) -> list[str]:
        if self.location.suffix == ".dist-info":
            return _header_values(self.location, "Requires-Dist")
        from importlib.metadata import PathDistribution

        return PathDistribution(self.location).requires or []

    @cached_property
    def extras(self) -> set[str]:
        return set(map(canonical_name, _header_values(self.location, "Provides-Extra")))


class Inventory:
    """The packages in some folders. As on `sys.path`, an earlier folder hides a later one."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = list(paths)
        self._found: dict[str, Distribution] = {}
        for folder in self.paths:
            for distribution in _distributions_in(folder):
                self._found.setdefault(distribution.name, distribution)

    def __iter__(self) -> Iterator[Distribution]:
        return iter(self._found.values())

    def get(self, name: str) -> Distribution | None:
        """The version that an import would find."""
        return self._found.get(canonical_name(name))


def base_paths() -> list[Path]:
    """Where the running interpreter finds packages, other than in the standard library."""
    library = sysconfig.get_path("stdlib")
    # The first two are on the path only because of how this process was started.
    left_out = {os.getcwd(), os.path.dirname(os.path.abspath(sys.argv[0])), library}
    paths = [Path(entry) for entry in dict.fromkeys(map(os.path.abspath, sys.path))]
    return [
        path
        for path in paths
        if path.name.endswith("-packages")
        or (str(path) not in left_out and any(_distributions_in(path)))
    ]


def _distributions_in(folder: Path) -> Iterator[Distribution]:
    try:
        entries = sorted(os.listdir(folder))
    except OSError:
        return
    for entry in entries:
        stem, suffix = os.path.splitext(entry)
        # pip marks what it failed to remove with a tilde.
        if suffix not in (".dist-info", ".egg-info") or entry.startswith("~"):
            continue
        location = folder / entry
        if named := re.fullmatch(r"([^-]+)-(\d[a-z\d.+!]*)(-py\d.*)?", stem):
            yield Distribution(canonical_name(named[1]), named[2], location)
            continue
        names, versions = (_header_values(location, field) for field in ("Name", "Version"))
        if names and versions:
            yield Distribution(canonical_name(names[0]), versions[0], location)


def _header_values(location: Path, field: str) -> list[str]:
    if location.is_dir():
        location /= "METADATA" if location.suffix == ".dist-info" else "PKG-INFO"
    values = []
    try:
        with location.open(encoding="utf-8", errors="replace") as lines:
            for line in lines:
                if line == "\n":  # the description follows, and is most of the file
                    break
                if line.startswith(field + ":"):
                    values.append(line[len(field) + 1 :].strip())
    except OSError:
        pass
    return values
