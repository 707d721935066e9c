"""Has glibc keep freed memory for the next use.

By default it may return large blocks to the system, and their next use takes a fault for each page.
"""

from __future__ import annotations

import ctypes
import functools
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
    """For a training worker, where the faults can add half to a step and make all ranks wait.

    `garbage.free` returns the memory when a model is replaced.
    """
    is_set_by_user = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_set_by_user:
        for setting, value in _SETTINGS.items():
            ctypes.CDLL(None).mallopt(setting, value)


@functools.cache
def let_buffers_be_reused() -> None:
    """For a transfer. It sets nothing, so it also suits the user's own notebook kernel.

    glibc keeps free memory up to twice the largest block that it has seen freed, as it would after
    any NumPy array of this size. See M_MMAP_THRESHOLD in mallopt(3).
    """
    bytes(16 * 2**20)
