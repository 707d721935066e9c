"""Judges the packages that a notebook asks for, and those that it imports."""

from __future__ import annotations

import importlib.util
import itertools
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from glue_ray_magics.cli.migrate_findings import Coverage, Problem
from glue_ray_magics.cli.migrate_names import ray_version
from glue_ray_magics.common.glue_packages import GLUE_PACKAGES
from glue_ray_magics.common.redact import redact
from glue_ray_magics.common.requirement_lines import requirement_lines
from glue_ray_magics.settings.settings import Settings

_PIP_INSTALL = re.compile(r"\bpip[\d.]*\s+(?:-\S+\s+)*install\s+(.*)")
_FILE_OPTION = re.compile(r"(?:-r|--requirement\b=?)\s*(.*)")


class PackageChecker:
    """Remembers what one notebook installs, cell by cell. Paths are relative to the notebook."""

    def __init__(self, settings: Settings, coverage: Coverage) -> None:
        self._settings = settings
        self._coverage = coverage
        self._named: set[str] = set()
        self._files: set[str] = set()

    def judge_requirements(self, texts: Iterable[str]) -> Iterator[Problem]:
        for text in texts:
            try:
                wanted = Requirement(text)
            except InvalidRequirement:
                continue  # a path, a URL or an option, which only the installer can judge
            if wanted.marker and not wanted.marker.evaluate({"extra": ""}):
                continue
            name, version = canonicalize_name(wanted.name), ray_version()
            self._named.add(name)
            if name != "ray" or version is None:
                continue
            if wanted.url or not wanted.specifier.contains(version, prereleases=True):
                yield Problem(
                    f"{redact(text)} cannot be met by Ray {version}, which is installed here, and "
                    "a session never changes its Ray. Leave the version out.",
                    stops=self._settings["cluster"] == "local",
                )

    def judge_command(self, command: str) -> Iterator[Problem]:
        """A shell command, which may be one of pip's."""
        for match in _PIP_INSTALL.finditer(command):
            try:
                words = shlex.split(match[1], comments=True)
            except ValueError:
                words = match[1].split()
            for word, following in itertools.pairwise([*words, ""]):
                if option := _FILE_OPTION.fullmatch(word):
                    yield from self.judge_file(option[1] or following)
                elif re.search("[${]", word):
                    self._coverage.skip("pip's arguments that come from variables")
            yield from self.judge_requirements(words)

    def judge_file(self, file: str) -> Iterator[Problem]:
        if os.path.abspath(file) in self._files:
            return
        self._files.add(os.path.abspath(file))
        try:
            lines = requirement_lines(file)
        except (OSError, ValueError):
            self._coverage.skip(redact(file))  # a cell may write it, or it is a URL
            return
        for line in lines:
            if option := _FILE_OPTION.fullmatch(line):
                yield from self.judge_file(os.path.join(os.path.dirname(file), option[1]))
            else:
                yield from self.judge_requirements([re.split(r"\s+--|\s*\\$", line)[0]])

    def judge_import(self, module: str) -> Problem | None:
        """`module` is a top-level one."""
        if module in sys.stdlib_module_names or (module == "ray" and ray_version()):
            return None
        self._coverage.libraries.add(module)
        if canonicalize_name(module) in self._named or self._is_here(module):
            return None
        if module not in GLUE_PACKAGES:
            return Problem(
                f"{module} is not installed here. Unless the notebook's packages or files bring "
                "it, add its package to %additional_python_modules.",
                stops=False,
            )
        lacking = f"Glue provided {module}, and it is not installed here."
        if self._settings.installs_glue_packages:
            return Problem(f"{lacking} The session installs it from your package index.", False)
        return Problem(
            f"{lacking} Add it to %additional_python_modules, or begin with %glue_packages on.",
            stops=self._settings["cluster"] == "local",
        )

    def _is_here(self, module: str) -> bool:
        folders = filter(None, (".", self._settings["working_dir"]))
        beside = (os.path.join(each, module + end) for each in folders for end in ("", ".py"))
        return (
            any(map(os.path.exists, beside))
            or module in sys.modules
            or importlib.util.find_spec(module) is not None
        )
