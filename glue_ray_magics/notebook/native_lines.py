"""Keeps TensorFlow's start-up lines out of a cell in which we, not the user, import it."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator

from glue_ray_magics.common.routine_lines import is_routine

_STDERR = 2


@contextlib.contextmanager
def without_routine_ones() -> Iterator[None]:
    """TF_CPP_MIN_LOG_LEVEL would not do: it is read once, and would hide real errors for good."""
    with tempfile.TemporaryFile("w+", errors="replace") as written:
        original = os.dup(_STDERR)
        try:
            os.dup2(written.fileno(), _STDERR)
            yield
        finally:
            os.dup2(original, _STDERR)
            os.close(original)
            written.seek(0)
            sys.stderr.writelines(line for line in written if line.strip() and not is_routine(line))
