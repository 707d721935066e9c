"""Tells framework chatter, which goes to `%session_logs`, from what belongs in the cell.

When in doubt a line stays in the cell.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable

from glue_ray_magics.common.routine_lines import is_harmless, is_routine

# Starts a line of chatter that a worker wrote, so that the session kernel knows it.
MARK = "[glue-ray log] "

_FRAMEWORKS = {"ray", "tensorflow", "absl"}


def is_chatter(line: str) -> bool:
    return line.startswith(MARK) or is_routine(line)


def write_marked(text: str) -> None:
    lines = "".join(f"{MARK}{line}\n" for line in text.splitlines())
    os.write(2, lines.encode(errors="replace"))


_diverting = False


def divert_loggers(sink: Callable[[str], None]) -> None:
    """Send the frameworks' chatter to `sink`, also from loggers that are made later.

    A filter sees the level and the whole of a message, which its printed lines do not show.
    """
    global _diverting
    if _diverting:
        return
    _diverting = True

    def divert(record: logging.LogRecord) -> bool:
        if record.levelno < logging.INFO:
            return True
        try:
            text = record.getMessage()
        except Exception:
            # The handlers report a malformed call, without raising.
            return True
        if record.levelno > logging.INFO and not is_harmless(text):
            return True
        sink(f"{record.levelname} {record.name}: {text}")
        return False

    def watch(logger: logging.Logger) -> None:
        if logger.name.partition(".")[0] in _FRAMEWORKS:
            logger.addFilter(divert)

    class WatchedLogger(logging.getLoggerClass()):  # type: ignore[misc]
        """`logging` has no hook for new loggers but their class."""

        def __init__(self, name: str, level: int = logging.NOTSET) -> None:
            super().__init__(name, level)
            watch(self)

    logging.setLoggerClass(WatchedLogger)
    for existing in list(logging.root.manager.loggerDict.values()):
        if isinstance(existing, logging.Logger):
            watch(existing)
