"""Calls: questions to a session that are not Jupyter messages, such as status and transfers.

A call whose answer was lost is sent again, so every call must be safe to repeat.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from glue_ray_magics.link.frames import Bytes


class Answer(NamedTuple):
    value: Any = None  # JSON
    buffers: Sequence[Bytes] = ()


Handler = Callable[[dict[str, Any], Sequence[Bytes]], Answer]


class Caller(Protocol):
    def call(
        self, method: str, arguments: dict[str, Any] | None = None, buffers: Sequence[Bytes] = ()
    ) -> Answer:
        """Wait for the answer, or raise the GlueRayError that the handler raised.

        Several threads may call at once.
        """
