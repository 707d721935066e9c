"""A worker's prints, displays and plots, on their way to the session."""

from __future__ import annotations

import base64
import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from glue_ray_magics.train.core.messages import Display, Text
from glue_ray_magics.train.core.rank import Rank

_REPRESENTATIONS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
}
_rank: Rank | None = None


class _Stream(io.TextIOBase):
    """Stands for stdout or stderr. During a cell, its text goes to the session."""

    encoding = "utf-8"

    def __init__(self, name: str, original: TextIO) -> None:
        self._name = name
        self._original = original
        self._pid = os.getpid()

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if _rank is None or os.getpid() != self._pid:  # nobody polls a forked child
            return self._original.write(text)
        _rank.outbox.send(Text(self._name, text))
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
        show()
    finally:
        _rank = None


def display(*values: Any) -> None:
    for value in values:
        bundle: dict[str, Any] = {"text/plain": repr(value)}
        for kind, method in _REPRESENTATIONS.items():
            content = getattr(value, method)() if hasattr(type(value), method) else None
            if isinstance(content, (str, bytes)):
                bundle[kind] = content
        if hasattr(type(value), "savefig"):
            image = io.BytesIO()
            value.savefig(image, format="png", bbox_inches="tight")
            bundle["image/png"] = image.getvalue()
        if isinstance(bundle.get("image/png"), bytes):
            bundle["image/png"] = base64.b64encode(bundle["image/png"]).decode()
        if _rank is not None and _rank.is_chief:
            _rank.outbox.send(Display(bundle))


def show(*_: Any, **__: Any) -> None:
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot is not None:
        display(*map(pyplot.figure, pyplot.get_fignums()))
        pyplot.close("all")
