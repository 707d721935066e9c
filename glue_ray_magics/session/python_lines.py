"""Divides a cell into statements, far enough to tell a magic from a `%` in a string or a sum."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

_BLANK = re.compile(r"[\s\u200b\ufeff]*(#|$)")
_ESCAPED = re.compile(r"[\s\u200b\ufeff]*(?:[%!?]|[\w.,()\[\] ]+=\s*[%!])")
_TOKEN = re.compile(r'''"""|\'\'\'|\\.?|["'#()\[\]{}]''')


class Statement(NamedTuple):
    """Where a logical line is among a cell's lines."""

    start: int  # index of its first line
    end: int  # index of the line after its last
    indent: int
    opens_block: bool


def is_blank(line: str) -> bool:
    """Whether the line holds at most a comment."""
    return _BLANK.match(line) is not None


def statements(lines: list[str]) -> Iterator[Statement]:
    """The logical lines. Unlike `tokenize` this accepts anything, IPython's syntax included."""
    index = 0
    while index < len(lines):
        start, line = index, lines[index]
        if is_blank(line):
            index += 1
            continue
        if _ESCAPED.match(line):
            index, opens_block = _end_of_escaped(lines, start), False
        else:
            index, opens_block = _end_of_python(lines, start)
        yield Statement(start, index, len(line) - len(line.lstrip()), opens_block)


def _end_of_escaped(lines: list[str], index: int) -> int:
    while lines[index].endswith("\\") and index + 1 < len(lines):
        index += 1
    return index + 1


def _end_of_python(lines: list[str], start: int) -> tuple[int, bool]:
    quote, depth = "", 0
    for index in range(start, len(lines)):
        code, continued, position = lines[index], False, 0
        while match := _TOKEN.search(code, position):
            token, position = match[0], match.end()
            if token[0] == "\\":
                continued = token == "\\"
            elif quote:
                if token.startswith(quote):
                    quote, position = "", match.start() + len(quote)
            elif token == "#":
                code = code[: match.start()]
            elif token[0] in "\"'":
                quote = token
            else:
                depth += 1 if token in "([{" else -1
        if len(quote) == 1 and not continued:
            quote = ""  # a syntax error, which the session will report
        if not quote and depth <= 0 and not continued:
            return index + 1, code.rstrip().endswith(":")
    return len(lines), False
