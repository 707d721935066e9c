"""Tells framework chatter, which goes to `%session_logs`, from what belongs in the cell.

When in doubt a line stays in the cell.
"""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable

# Starts a line of chatter that a worker wrote, so that the session kernel knows it.
MARK = "[glue-ray log] "

_FRAMEWORKS = {"ray", "tensorflow", "absl"}

_INFO_LINE = re.compile(
    r"""
      I\d{4}\ \d\d:\d\d:[\d.]+\ +\d+\ [\w.-]+:\d+\]                      # absl and glog
    | \d{4}-\d\d-\d\d\ [\d:.]+:\ I\ \S+:\d+\]                            # older TensorFlow
    | \d{4}-\d\d-\d\d\ [\d:,]+\t(?:INFO|DEBUG)\ [\w.]+:\d+\ --           # Ray, in Python
    | (?:\x1b\[[\d;]*m)*\[\d{4}-\d\d-\d\d\ [\d:,]+\ [DI]\ \d+\ \d+\]     # Ray, in C++
    | INFO:(?:tensorflow|absl):
    | /job:worker/replica:\d+/task:\d+$                                  # the rest of such a line
    """,
    re.VERBOSE,
)

# Warnings that appear in every healthy run, and that users can do nothing about.
_HARMLESS = re.compile(
    "|".join(
        re.escape(text)
        for text in (
            "All log messages before absl::InitializeLog() is called",
            "To enable the following instructions:",
            "To enable them in other operations, rebuild TensorFlow",
            "Unable to register cuDNN factory",
            "Unable to register cuFFT factory",
            "Unable to register cuBLAS factory",
            "computation placer already registered",
            "Could not find cuda drivers on your machine",
            "failed call to cuInit",
            "=== Source Location Trace: ===",
            "stream_executor/cuda/cuda_status.cc:",
            "TF-TRT Warning: ",
            "Falling back to the default Eigen-based implementation",
            "Could not load dynamic library 'libcu",
            "Could not load dynamic library 'libnvinfer",
            "Local rendezvous is aborting with status: OUT_OF_RANGE",
            "does not implement the AsGraphDefInternal() method",
            "Truncating long operator name to",
            "AUTO sharding policy will apply DATA sharding policy",
            "Failed to establish connection to the metrics exporter agent",
            "Failed to establish connection to the event+metrics exporter agent",
            "Ray's object store is configured to use only",
            "has constructor arguments in the object store and max_restarts > 0",
            "Cluster resources are not enough to run any task from",
        )
    )
)


def is_chatter(line: str) -> bool:
    return line.startswith(MARK) or bool(_INFO_LINE.match(line) or _HARMLESS.search(line))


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
        if record.levelno > logging.INFO and not _HARMLESS.search(text):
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
