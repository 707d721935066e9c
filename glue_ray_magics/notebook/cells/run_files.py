"""Reads the notebook that a `%run` names, if its magics need the notebook kernel.

The router then runs its cells as it runs the user's. Any other `%run` is left to IPython.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from glue_ray_magics.link.errors import SettingError
from glue_ray_magics.notebook.cells.cell_reader import MagicCall, Part, Where, read_cell
from glue_ray_magics.notebook.controller import Controller
from glue_ray_magics.notebook.magics.arguments import split_arguments

_VARIABLE = re.compile(r"[{$]")
_EXPRESSION = re.compile(r"\{(?!\w+\})")

# IPython's `%run` does these two things around a file. It is source, since the session needs it.
_ENTER = """\
import contextlib, os
from IPython.utils.contexts import preserve_keys
from IPython.utils.syspathcontext import prepended_to_syspath
shell = get_ipython()
shell.meta.glue_ray_run = undo = contextlib.ExitStack()
undo.enter_context(preserve_keys(shell.user_ns, "__file__"))
for name in names:
    undo.enter_context(prepended_to_syspath(os.path.dirname(os.path.realpath(name))))
    shell.user_ns["__file__"] = name
"""
LEAVE_FILES = "get_ipython().meta.glue_ray_run.close()"


@dataclass(frozen=True)
class RunFile:
    """An `.ipynb` or `.ipy` file."""

    name: str  # as typed, which is also how the session finds it
    cells: list[str]


def enter_files(names: list[str]) -> str:
    """To run in a kernel before code of the last of these files, as `LEAVE_FILES` is after it."""
    return f"exec({_ENTER!r}, {{'names': {names!r}}})"


def without_value(source: str) -> str:
    """`%run` shows no cell's last value. A cell magic's body must stay as it is."""
    return source if source.lstrip().startswith("%%") else f"{source}\npass"


class RunFiles:
    """Reads cells for the router, and the files that they `%run`."""

    def __init__(
        self, controller: Controller, line_magics: Collection[str], cell_magics: Collection[str]
    ) -> None:
        self._controller = controller
        self._line_magics, self._cell_magics = line_magics, cell_magics

    def read_cell(self, text: str, within: tuple[Path, ...] = ()) -> list[Part]:
        def takes_run(argument: str) -> bool:
            if _VARIABLE.search(argument) and ".py" not in argument:
                return not self._controller.running()  # the lines above may yet set it
            return self.find(argument, within) is not None

        return read_cell(text, self._line_magics, self._cell_magics, takes_run)

    def find(self, argument: str, within: tuple[Path, ...] = ()) -> RunFile | None:
        """`within` are the files that led here."""
        name = self._file_name(argument)
        if not name.lower().endswith((".ipynb", ".ipy")):
            return None
        path = Path(self._controller.settings["working_dir"] or "", name).resolve()
        if path in within:
            raise SettingError(f"%run {name} would never end: that file runs itself.")
        cells = _cells(path)
        parts = [part for cell in cells for part in self.read_cell(cell, (*within, path))]
        needs_us = any(isinstance(each, MagicCall) or each.where is Where.LOCAL for each in parts)
        return RunFile(name, cells) if needs_us else None

    def all_parts(self, text: str) -> Iterator[Part]:
        """The cell's parts, with those of each file in place of its `%run`."""
        for part in self.read_cell(text):
            if isinstance(part, MagicCall) and part.is_run and (file := self.find(part.argument)):
                for cell in file.cells:
                    yield from self.all_parts(cell)
            else:
                yield part

    def _file_name(self, argument: str) -> str:
        # Once a session runs, the variable that is meant may be the session's.
        if self._controller.running() and _VARIABLE.search(argument):
            return ""
        # Filling in an expression runs it, and IPython will do that again.
        if _EXPRESSION.search(argument):
            return ""
        try:
            words = split_arguments(argument, self._controller.namespace)
        except SettingError:
            return ""
        return os.path.expanduser(next((word for word in words if not word.startswith("-")), ""))


def _cells(path: Path) -> list[str]:
    """Empty for a file that cannot be read here, of which IPython's own `%run` will tell."""
    try:
        if path.suffix.lower() == ".ipy":
            return [path.read_text(encoding="utf-8")]
        cells = json.loads(path.read_bytes())["cells"]
        return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    except (OSError, ValueError, LookupError, TypeError):
        return []
