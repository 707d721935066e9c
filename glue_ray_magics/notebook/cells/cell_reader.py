"""Divides a cell into our magics and the code between them, and says where the code runs."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import Union

from glue_ray_magics.notebook.cells.literal_cells import only_sets_values
from glue_ray_magics.notebook.magics.arguments import expand, split_arguments
from glue_ray_magics.notebook.magics.spelling import SESSION_MAGICS, SPARK_MAGICS, closest
from glue_ray_magics.session.python_lines import is_blank, statements
from glue_ray_magics.settings.typed_text import drop_comment

__all__ = ["Code", "MagicCall", "Part", "Where", "expand", "read_cell", "split_arguments"]


class Where(Enum):
    """The kernel that a piece of code belongs in. The router has the last word."""

    SESSION = auto()
    BOTH = auto()  # only literal assignments and %env settings
    ENVIRONMENT = auto()  # dotenv: here before a session exists, and on the session after
    LOCAL = auto()


@dataclass(frozen=True)
class MagicCall:
    """A part of a cell that is one of our magics, or was meant as one."""

    name: str
    argument: str
    body: str | None = None  # None for a line magic

    @property
    def is_run(self) -> bool:
        return self.name == "run"


@dataclass(frozen=True)
class Code:
    """A part of a cell for IPython to run."""

    source: str
    where: Where


Part = Union[MagicCall, Code]

_MAGIC_LINE = re.compile(r"\n(?:[^\S\n]|[\u200b\ufeff])*%")  # far quicker to find than "^"
_CODE_LINE = re.compile(r"^[^\S\n]*[^\s#\u200b\ufeff]|^[\u200b\ufeff]+[^\s#]", re.MULTILINE)
_MAGIC = re.compile(r"[\s\u200b\ufeff]*(?P<marks>%%?) ?(?P<name>\w[\w-]*)(?P<argument>.*)")
_EXTENSION_MAGICS = ("load_ext", "reload_ext", "unload_ext")
_EXTENSIONS = {"glue_ray_magics": Where.LOCAL, "dotenv": Where.ENVIRONMENT}


def may_have_magics(text: str) -> bool:
    return "%" in text and _MAGIC_LINE.search(f"\n{text}") is not None


def read_cell(
    text: str,
    line_magics: Collection[str],
    cell_magics: Collection[str],
    takes_run: Callable[[str], bool] = lambda argument: False,
) -> list[Part]:
    """The cell's parts, in order. A cell without our magics is one part, unchanged.

    `takes_run` says of a `%run`, by its argument, whether it counts as one of ours.
    """
    if not may_have_magics(text):
        return [_code(text)] if _CODE_LINE.search(text) else []

    lines = re.split(r"\r\n|\r|\n", text)
    ours = {*line_magics, *cell_magics, "local"}
    parts: list[Part] = []
    code_start: int | None = None  # of the code that is not yet a part
    code_indent, in_block = 0, False

    for statement in statements(lines):
        own_lines = lines[statement.start : statement.end]
        joined = " ".join(line.removesuffix("\\") for line in own_lines)
        nested = in_block and statement.indent > code_indent
        magic = None if nested else _MAGIC.match(joined)
        takes_rest = magic is not None and magic["marks"] == "%%"

        found: list[Part] | None = None
        if magic and takes_rest:
            found = _cell_magic(magic, lines, statement.start, statement.end, ours)
        elif magic and magic["name"] == "run" and takes_run(magic["argument"].strip()):
            found = [MagicCall("run", magic["argument"].strip())]
        elif magic:
            found = _line_magic(magic, statement.start, ours)

        if found is None:
            if code_start is None:
                code_start, code_indent = statement.start, statement.indent
            in_block = nested or statement.opens_block
            continue
        if code_start is not None:
            parts.append(_code(_padded(lines[code_start : statement.start], code_start)))
        parts += found
        code_start, in_block = None, False
        if takes_rest:
            break

    if code_start is not None:
        parts.append(_code(_padded(lines[code_start:], code_start) if parts else text))
    return parts


def _line_magic(magic: re.Match[str], index: int, ours: set[str]) -> list[Part] | None:
    name, argument = magic["name"], magic["argument"].strip()
    if name in ours and argument in ("?", "??"):
        return [Code(f"%{name}{argument}", Where.LOCAL)]
    if _is_for_us(magic, ours):
        return [MagicCall(name, argument)]
    argument = drop_comment(argument)
    where = _EXTENSIONS.get(argument) if name in _EXTENSION_MAGICS else None
    if where or name == "dotenv":
        return [Code(_padded([f"%{name} {argument}".rstrip()], index), where or Where.ENVIRONMENT)]
    return None


def _cell_magic(
    magic: re.Match[str], lines: list[str], start: int, end: int, ours: set[str]
) -> list[Part]:
    name, argument = magic["name"], magic["argument"].strip()
    if name == "local":
        body = [argument, *lines[end:]]
        first = next((index for index, line in enumerate(body) if not is_blank(line)), None)
        return [] if first is None else [Code(_padded(body[first:], end - 1 + first), Where.LOCAL)]
    if _is_for_us(magic, ours):
        return [MagicCall(name, argument, "\n".join(lines[end:]))]
    return [Code("\n".join(lines[start:]), Where.SESSION)]


def _is_for_us(magic: re.Match[str], ours: set[str]) -> bool:
    """Whether we run this magic, or refuse it as Spark's or as a slip."""
    name, label = magic["name"], magic["marks"] + magic["name"]
    if label in SESSION_MAGICS or (name == "distributed" and magic["argument"].startswith("?")):
        return False
    return name in ours or label in SPARK_MAGICS or closest(name, ours) is not None


def _code(source: str) -> Code:
    return Code(source, Where.BOTH if only_sets_values(source) else Where.SESSION)


def _padded(lines: list[str], lines_before: int) -> str:
    """The lines at their place in the cell, so that tracebacks give the cell's line numbers."""
    code = lines[0].lstrip()
    if code.startswith("%%"):  # a cell magic must come first
        return "\n".join(lines)
    # IPython drops leading blank lines, and takes the cell's indentation from its first line.
    filler = lines[0][: -len(code)] + "#"
    return "\n".join([filler] * lines_before + lines)
