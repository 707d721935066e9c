"""Shows what goes wrong in a `%%distributed` cell by the user's lines, and not by ours."""

from __future__ import annotations

import functools
import re
import sys
import traceback
from types import CodeType
from typing import Any

from glue_ray_magics.link.errors import error_lines
from glue_ray_magics.link.messages import Mark
from glue_ray_magics.train.errors import WorkerError

_BLANK_LINES = re.compile(r"(?:[^\S\n]*\n)*")


def lines_above(shell: Any, body: str) -> int:
    """How many lines the editor has above the first that is not blank in a cell magic's body."""
    request = shell.get_parent() if hasattr(shell, "kernel") else {}
    code: str = request.get("content", {}).get("code", "").rstrip()
    blank = _BLANK_LINES.match(body)
    assert blank is not None
    rest = body[blank.end() :].rstrip()
    if not (rest and code.endswith(rest)):  # Code, not the editor, has called the magic.
        return 1 + blank[0].count("\n")
    taken_off = int(request["metadata"].get(Mark.LINES_ABOVE, 0))
    return taken_off + code.count("\n") - rest.count("\n")


def interrupt_at(own_lines: str) -> KeyboardInterrupt:
    """Of that very class, by whose name front ends know a stop."""
    interrupt = KeyboardInterrupt()
    lines = [*own_lines.splitlines(), *error_lines(interrupt)]
    vars(interrupt)["_render_traceback_"] = lambda: lines
    return interrupt


def register(shell: Any, magic: CodeType) -> None:
    show_syntax_error, show_last_error = shell.showsyntaxerror, shell.find_line_magic("tb")

    def without_our_frames(filename: Any = None, running_compiled_code: bool = False) -> None:
        # To IPython, the body's syntax error is one that a running program has raised.
        frames = traceback.walk_tb(sys.exc_info()[2])
        is_the_bodys = any(frame.f_code is magic for frame, _ in frames)
        show_syntax_error(filename, running_compiled_code and not is_the_bodys)

    @functools.wraps(show_last_error)
    def in_full(line: str) -> None:
        error = getattr(sys, "last_value", None)
        if isinstance(error, WorkerError) and error.trace:
            print(error.trace, end="")
        else:
            show_last_error(line)

    shell.showsyntaxerror = without_our_frames
    shell.register_magic_function(in_full, "line", "tb")
