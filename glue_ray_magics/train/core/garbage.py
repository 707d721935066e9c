"""Frees replaced models.

A model is full of reference cycles, so only a full collection frees it. Python times those by the
number of new objects and not by their size, and may let many large models pile up first.
"""

from __future__ import annotations

import ctypes
import gc


def free() -> None:
    gc.collect()
    # glibc keeps what it has freed in the middle of its heaps. Other C libraries lack the call.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
