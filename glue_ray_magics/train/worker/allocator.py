"""Has glibc keep a step's memory for the next step.

By default it may return a step's tensors to the system, and the next step then takes a fault for
each page. That comes and goes, can add half to a step's time, and makes all other ranks wait.
`garbage.free` returns the memory when a model is replaced.
"""

from __future__ import annotations

import ctypes
import os
import platform

# From <malloc.h>.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_SETTINGS = {
    _MMAP_THRESHOLD: 32 * 2**20,  # the most that glibc takes
    _TRIM_THRESHOLD: 256 * 2**20,
    _TOP_PAD: 64 * 2**20,  # the size of a thread's heap, so that an empty one is not dropped
}


def keep_freed_memory() -> None:
    is_set_by_user = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_set_by_user:
        for setting, value in _SETTINGS.items():
            ctypes.CDLL(None).mallopt(setting, value)
