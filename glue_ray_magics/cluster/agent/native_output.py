"""What native code and child programs write to the session kernel's descriptors 1 and 2.

The agent reads these rather than the kernel, so that a crash's last output is not lost with it.
"""

from __future__ import annotations

import codecs
import os
from collections import deque

from glue_ray_magics.cluster.chatter import is_chatter
from glue_ray_magics.common.session_log import SessionLog

_READ_BYTES = 2**16


class NativeOutput:
    """Sorts that text into the cell's and the log's. The relay calls it when a pipe has data."""

    def __init__(self, log: SessionLog, show_chatter: bool) -> None:
        self._log = log
        self._show_chatter = show_chatter
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {"stdout": decoder("replace"), "stderr": decoder("replace")}
        self._in_chatter = False
        self._last_errors: deque[str] = deque(maxlen=12)

    def read(self, descriptor: int, name: str) -> str | None:
        """What belongs in the cell, of all that the pipe holds. None once it has closed."""
        try:
            data = os.read(descriptor, _READ_BYTES)
        except BlockingIOError:
            return ""
        if not data:
            return None
        text = self._decoders[name].decode(data)
        if name == "stdout":
            return text
        shown = []
        for line in text.splitlines(keepends=True):
            # TensorFlow ends some of its chatter with an empty line.
            self._in_chatter = is_chatter(line) or (self._in_chatter and not line.strip())
            if self._in_chatter:
                self._log.write(line)
                if not self._show_chatter:
                    continue
            else:
                self._last_errors.append(line)
            shown.append(line)
        return "".join(shown)

    def last_errors(self) -> str:
        return "".join(self._last_errors).rstrip()[-2000:]
