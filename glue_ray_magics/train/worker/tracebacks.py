"""Describes a cell's exception twice: by the user's lines and the cause, and in full."""

from __future__ import annotations

import linecache
import os
import re
import textwrap
from collections.abc import Iterator
from traceback import StackSummary, TracebackException

import ray

import glue_ray_magics
from glue_ray_magics.common.long_errors import clipped
from glue_ray_magics.common.user_modules import is_installed
from glue_ray_magics.link.errors import GlueRayError
from glue_ray_magics.train.core.messages import Failure

# Frames that a user need never see: ours, and the wrapper that Ray puts around an actor's methods.
_HIDDEN = (glue_ray_magics.__path__[0], os.path.join(*ray.__path__, "util"))
# TensorFlow and Ray put whole stacks into their messages. A frame may have its code below it.
_QUOTED_FRAME = re.compile(r'^( *)File "(.+)", line \d+, in .*\n(?:\1 +\S.*\n)*\n?', re.MULTILINE)
_EMPTY_STACK = re.compile(
    r"\Ain user code:\s+\w+: | defined at \(most recent call last\):(?=\n+\S)"
)


def describe(error: BaseException, hints: list[str], is_echo: bool) -> Failure:
    whole = TracebackException.from_exception(error)
    whole.stack[:] = [frame for frame in whole.stack if not frame.filename.startswith(_HIDDEN)]
    # The summary's text, since `str(error)` runs the user's code and may raise in turn.
    said = clipped(str(whole).strip())
    message, trace = _without_quoted_stacks(said), clipped("".join(whole.format()))
    own_lines = clipped("".join([*reversed(list(_causes(whole))), _own_frames(whole)]))
    notes = getattr(whole, "__notes__", None)
    notes = [clipped(str(note)) for note in notes] if isinstance(notes, list) else []
    is_group = bool(getattr(whole, "exceptions", None))
    return Failure(
        type(error).__name__,
        "\n".join([message, *notes, *hints]),
        trace,
        trace if is_group else own_lines,
        not is_group and trace.count('File "') > f"{own_lines}{message}".count('File "'),
        is_echo,
        isinstance(error, GlueRayError),
    )


def is_a_cell(filename: str) -> bool:
    """A file in Python's cache of sources has a modification time, and a cell has none."""
    entry = linecache.cache.get(filename, ())
    return len(entry) == 4 and entry[1] is None


def _is_users(filename: str) -> bool:
    if is_installed(filename) or "__autograph_generated_file" in filename:
        return False
    return os.path.isabs(filename) or is_a_cell(filename)


def _own_frames(error: TracebackException) -> str:
    frames = StackSummary.from_list([each for each in error.stack if _is_users(each.filename)])
    return "".join(["Traceback (most recent call last):\n", *frames.format()]) if frames else ""


def _causes(error: TracebackException) -> Iterator[str]:
    """From the latest back. A library that wraps an error mostly repeats its message."""
    told = str(error)
    while earlier := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
        frames, said = _own_frames(earlier), str(earlier)
        is_repeated = said in told
        if frames or (error.__cause__ and not is_repeated):
            heading = next(line for line in earlier.format_exception_only() if line[0] != " ")
            heading = heading.partition(":")[0] if is_repeated else clipped(heading)
            yield f"{frames}{_without_quoted_stacks(heading.strip())}\n\nThat led to:\n\n"
        told, error = f"{told}\n{said}", earlier


def _without_quoted_stacks(message: str) -> str:
    kept = _QUOTED_FRAME.sub(lambda frame: frame[0] * _is_users(frame[2]), message)
    if kept == message:
        return message
    first, newline, rest = _EMPTY_STACK.sub("", kept).partition("\n")
    paragraphs = re.split(r"\n\s*\n", first + newline + textwrap.dedent(rest))
    return "\n\n".join(dict.fromkeys(paragraphs))
