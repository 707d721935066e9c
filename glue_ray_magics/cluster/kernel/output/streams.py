"""`sys.stdout` and `sys.stderr` in the session kernel."""

from __future__ import annotations

from collections.abc import Callable
from threading import current_thread, main_thread

from ipykernel.iostream import OutStream

from glue_ray_magics.cluster.chatter import is_chatter
from glue_ray_magics.common.session_log import SessionLog


class CellStream(OutStream):
    """ipykernel makes two of these. They send the frameworks' chatter to the session's log."""

    chatter_log: SessionLog | None = None
    # Run once, before the main thread next writes.
    before_next_write: Callable[[], None] | None = None

    def fileno(self) -> int:
        # The agent shows what is written to these in the cell.
        return 1 if self.name == "stdout" else 2

    def write(self, string: str) -> int:
        if (first := CellStream.before_next_write) and current_thread() is main_thread():
            CellStream.before_next_write = None
            first()
        if self.name == "stderr" and self.chatter_log and _is_chatter_line(string):
            self.chatter_log.write(string)
        else:
            super().write(string)
        return len(string)


def _is_chatter_line(text: object) -> bool:
    return isinstance(text, str) and text.find("\n") == len(text) - 1 and is_chatter(text)
