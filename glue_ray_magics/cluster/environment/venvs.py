"""Virtual environments of the running interpreter, made without a subprocess."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_INTERPRETER_NAMES = ("python", "python3", f"python{_VERSION}")
# Installers use the second form when the interpreter's path is long or has a space.
_PYTHON_SHEBANG = re.compile(rb"#!/bin/sh\n'''exec' .*\n' '''\n|#!.*/python[\d.]*\b.*\n")

_PATHS_MODULE = """\
import os, site, sys

for folder in {first!a}:
    site.addsitedir(folder)
for folder, is_site in {inherited!a}:
    if folder in sys.path or not os.path.exists(folder):
        continue
    if is_site:
        site.addsitedir(folder)
    else:
        sys.path.append(folder)
"""
PATHS_MODULE_NAME = "_glue_ray_paths"


@dataclass(frozen=True)
class VirtualEnv:
    """The paths and files of a virtual environment: a session's layer, or a cached set."""

    root: Path

    @property
    def bin(self) -> Path:
        return self.root / "bin"

    @property
    def python(self) -> Path:
        return self.bin / "python"

    @property
    def site(self) -> Path:
        threading_mark = "t" if "t" in sys.abiflags else ""
        return self.root / "lib" / f"python{_VERSION}{threading_mark}" / "site-packages"

    def create(self) -> None:
        self.site.mkdir(parents=True, exist_ok=True)
        self.bin.mkdir(exist_ok=True)
        executable = os.path.realpath(sys.executable)
        for name in _INTERPRETER_NAMES:
            replace_with_link(self.bin / name, executable)
        replace_with_link(self.root / "lib64", "lib")
        (self.root / "pyvenv.cfg").write_text(
            f"home = {_home(executable)}\n"
            "include-system-site-packages = false\n"
            f"version = {_VERSION}.{sys.version_info.micro}\n",
            encoding="utf-8",
        )

    def inherit(
        self, first: Sequence[Path], inherited: Sequence[Path], then_import: str | None = None
    ) -> list[Path]:
        """Put these folders on the interpreter's path, and return the files that do so.

        A .pth file is read in the locale's encoding, and twice, so the work is in a module.
        """
        text = _PATHS_MODULE.format(
            first=[str(folder) for folder in first],
            inherited=[(str(folder), folder.name.endswith("-packages")) for folder in inherited],
        )
        if then_import:
            text += f"__import__({then_import!a})\n"
        module = self.site / f"{PATHS_MODULE_NAME}.py"
        module.write_text(text, encoding="ascii")
        hook = module.with_suffix(".pth")
        hook.write_text(f"import {PATHS_MODULE_NAME}\n", encoding="ascii")
        return [module, hook]

    def scripts(self) -> Iterator[Path]:
        return (path for path in self.bin.iterdir() if path.name not in _INTERPRETER_NAMES)

    def write_script(self, name: str, source: bytes) -> None:
        """Add a command that runs Python source in this environment."""
        # The shell runs the second line, and Python reads it as a string.
        header = f"#!/bin/sh\n'''exec' {shlex.quote(str(self.python))} \"$0\" \"$@\"\n' '''\n"
        script = self.bin / name
        script.unlink(missing_ok=True)  # it may be a link into the cache
        script.write_bytes(os.fsencode(header) + source)
        script.chmod(0o755)


def python_source(script: Path) -> bytes | None:
    """An installed command without the lines that name its interpreter, if it is Python."""
    if not script.is_file():
        return None
    with script.open("rb") as file:
        start = file.read(8192)
        shebang = _PYTHON_SHEBANG.match(start)
        return start[shebang.end() :] + file.read() if shebang else None


def replace_with_link(link: Path, target: str | Path) -> None:
    link.unlink(missing_ok=True)
    link.symlink_to(target)


def _home(executable: str) -> str:
    """The folder from which Python finds its standard library."""
    settings = Path(sys.prefix, "pyvenv.cfg")
    if not executable.startswith(os.path.realpath(sys.prefix) + os.sep) or not settings.exists():
        return os.path.dirname(executable)
    # The running environment holds a copy of the interpreter, not a link to it.
    home = re.search(r"^home\s*=\s*(.+)$", settings.read_text(encoding="utf-8"), re.MULTILINE)
    return home[1].strip() if home else os.path.dirname(executable)
