"""A worker's prints and displays, on their way to the session."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from glue_ray_magics.train.core.messages import JupyterMessage, Text
from glue_ray_magics.train.core.rank import Rank

_rank: Rank | None = None
_pid = os.getpid()


class _Stream(io.TextIOBase):
    """Stands for stdout or stderr. During a cell, its text goes to the session."""

    encoding = "utf-8"

    def __init__(self, name: str, original: TextIO) -> None:
        self._name = name
        self._original = original

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if (rank := current_rank()) is None:
            return self._original.write(text)
        rank.outbox.send(Text(self._name, text))
        return len(text)

    def writable(self) -> bool:
        return True

    def flush(self) -> None:
        self._original.flush()

    def fileno(self) -> int:
        return self._original.fileno()


@contextlib.contextmanager
def captured(rank: Rank) -> Iterator[None]:
    global _rank
    # The streams stay in place afterwards, for logging handlers that a cell has made.
    if not isinstance(sys.stdout, _Stream):
        sys.stdout = _Stream("stdout", sys.stdout)
    if not isinstance(sys.stderr, _Stream):
        sys.stderr = _Stream("stderr", sys.stderr)
    _rank = rank
    try:
        yield
    finally:
        _rank = None


def current_rank() -> Rank | None:
    """None between cells, and in a forked child: nobody polls for what those send."""
    return _rank if os.getpid() == _pid else None


def publish(message: JupyterMessage) -> None:
    """Every rank displays the same things, so only rank 0's are shown."""
    if (rank := current_rank()) is not None and rank.is_chief:
        rank.outbox.send(message)
