"""One display that shows a transfer's progress, and then its outcome."""

from __future__ import annotations

import html
import time
from typing import Any

from glue_ray_magics.transfer.chunks import format_size

_SECONDS_BETWEEN_UPDATES = 0.3


class Progress:
    """Shows nothing for a transfer that is over at once, until `finish`."""

    def __init__(self, doing: str, total: int) -> None:
        self._doing = doing
        self._total = total
        self._done = 0
        self._started = self._updated = time.monotonic()
        self._handle: Any = None
        self._is_finished = False

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if self._handle and not self._is_finished:
            self._show(f"{self._doing}: {'stopped at' if kind else 'sent'} {self._amount()}.")

    def advance(self, size: int) -> None:
        self._done += size
        now = time.monotonic()
        if now - self._updated >= _SECONDS_BETWEEN_UPDATES:
            self._updated = now
            speed = format_size(self._done / (now - self._started))
            bar = f'<progress value="{self._done}" max="{self._total}"></progress> '
            self._show(f"{self._doing}: {self._amount()}, {speed}/s", bar)

    def finish(self, outcome: str) -> None:
        self._is_finished = True
        self._show(outcome)

    def _amount(self) -> str:
        return f"{format_size(self._done)} of {format_size(self._total)}"

    def _show(self, text: str, bar: str = "") -> None:
        from IPython.display import display

        text = text.encode(errors="replace").decode()  # a file's name need not be valid text
        bundle = {"text/plain": text, "text/html": f"<div>{bar}{html.escape(text)}</div>"}
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)
