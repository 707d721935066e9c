"""Shows output that a notebook missed, condensed and at a pace that Jupyter passes on.

Jupyter's server drops output beyond 1,000 messages or 1 MB of text a second, and a night's progress
updates are far more than that.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from glue_ray_magics.link.displays import display_id_of
from glue_ray_magics.link.messages import Message, pack

_MESSAGES_PER_SECOND = 500
_TEXT_BYTES_PER_SECOND = 600_000
_JOINED_TEXT_BYTES = 100_000


class Replay:
    """Messages pass through one of these for `%reconnect` and `%session_output`."""

    def __init__(
        self, publish: Callable[[Message], None], sleep: Callable[[float], None] = time.sleep
    ) -> None:
        self._publish = publish
        self._sleep = sleep
        self._updates: dict[str, Message] = {}
        self._streams: list[Message] = []
        self._stream_name = ""
        self._stream_bytes = 0

    def add(self, message: Message) -> None:
        if message.type == "update_display_data":
            # Only a display's last state matters.
            self._updates[display_id_of(message)] = message
        elif message.type == "stream":
            name = message.content()["name"]
            if name != self._stream_name or self._stream_bytes >= _JOINED_TEXT_BYTES:
                self._flush_streams()
            self._streams.append(message)
            self._stream_name = name
            self._stream_bytes += len(message.packed_content)
        else:
            if message.type == "display_data":
                self._updates.pop(display_id_of(message), None)
            self._flush_streams()
            self._send(message, 0)

    def finish(self) -> None:
        self._flush_streams()
        while self._updates:
            self._send(self._updates.pop(next(iter(self._updates))), 0)

    def _flush_streams(self) -> None:
        if self._streams:
            first = self._streams[0]
            text = "".join(each.content()["text"] for each in self._streams)
            first.packed_content = pack({"name": self._stream_name, "text": text})
            self._streams, self._stream_bytes = [], 0
            self._send(first, len(first.packed_content))

    def _send(self, message: Message, text_bytes: int) -> None:
        self._publish(message)
        self._sleep(max(1 / _MESSAGES_PER_SECOND, text_bytes / _TEXT_BYTES_PER_SECOND))
