"""Joins a flood of stream messages into few, without delaying a lone one."""

from __future__ import annotations

import time
from collections.abc import Callable

from glue_ray_magics.link.messages import Message, pack

_HOLD_SECONDS = 0.05
_BATCH_CHARACTERS = 2**20


class StreamBatcher:
    """Stands between the relay and the log. The relay calls `flush` when a batch is due."""

    def __init__(
        self, emit: Callable[[Message], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._emit = emit
        self._clock = clock
        self._quiet_from = 0.0
        self._first: Message | None = None
        self._name = ""
        self._texts: list[str] = []
        self._size = 0

    def add(self, message: Message) -> None:
        """Take any message; their order is kept."""
        if message.type != "stream" or len(message.packed_content) >= _BATCH_CHARACTERS:
            self.flush()
            self._emit(message)
            return
        content = message.content()
        if self._first and (self._first.parent, self._name) != (message.parent, content["name"]):
            self.flush()
        self._first, self._name = self._first or message, content["name"]
        self._texts.append(content["text"])
        self._size += len(content["text"])
        if self._size >= _BATCH_CHARACTERS or self._clock() >= self._quiet_from:
            self.flush()

    def seconds_until_due(self) -> float | None:
        return max(0.0, self._quiet_from - self._clock()) if self._first else None

    def flush(self) -> None:
        message, self._first = self._first, None
        if not message:
            return
        if len(self._texts) > 1:
            message.packed_content = pack({"name": self._name, "text": "".join(self._texts)})
        self._texts, self._size = [], 0
        self._quiet_from = self._clock() + _HOLD_SECONDS
        self._emit(message)
