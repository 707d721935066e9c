"""Names a call so that every rank which makes it gives it the same name."""

from __future__ import annotations

import collections
import hashlib
import sys
import traceback


class CallNames:
    """Counting calls would not do, since rank 0 makes some that the others do not."""

    def __init__(self, scope: str = "") -> None:
        """Names of different scopes differ."""
        self._scope = scope
        self._counts: collections.Counter[str] = collections.Counter()

    def next(self) -> str:
        """By the lines that led to the caller, and how often they have."""
        frames = traceback.walk_stack(sys._getframe())
        way = " ".join(f"{frame.f_code.co_name}:{line}" for frame, line in frames)
        self._counts[way] += 1
        name = f"{self._scope} {way} {self._counts[way]}".encode()
        return hashlib.md5(name, usedforsecurity=False).hexdigest()
