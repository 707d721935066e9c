"""Holds a large array once on each machine, however many workers there are.

The session stores its memory in Ray apart from the cell. One worker on each machine fetches it into
a file that lives in memory and has no name, and all of them map that copy-on-write. So a worker
that writes to the array gets its own copy of the pages it touches, and nobody else sees the change.
The memory is freed with the last array that maps it, however the workers end.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import ray

from glue_ray_magics.train.core.packing import Packed
from glue_ray_magics.train.core.rank import GroupChangedError, Rank

LEAST_BYTES = 4 * 2**20
_MOST_ARRAYS = 64  # of one cell, since each mapping keeps a file descriptor
_PURPOSE = "receiving large arrays"


@dataclass(frozen=True)
class Stored:
    """Stands in `Packed.buffers` for memory that is in Ray's object store."""

    name: str
    reference: Any


def store(payloads: Mapping[str, Packed]) -> dict[str, Packed]:
    """Called in the session, for what goes to all ranks. Names that share memory store it once."""

    def key(buffer: Any) -> tuple[int, int]:
        return buffer.nbytes, buffer.ctypes.data

    buffers = (buffer for packed in payloads.values() for buffer in packed.buffers)
    large = {key(buffer): buffer for buffer in buffers if buffer.nbytes >= LEAST_BYTES}
    stored = {
        each: Stored(f"glue-ray-{uuid.uuid4().hex}", ray.put(large[each]))
        for each in sorted(large)[-_MOST_ARRAYS:]
    }
    return {
        name: replace(packed, buffers=[stored.get(key(each), each) for each in packed.buffers])
        for name, packed in payloads.items()
    }


def fetch(payloads: Mapping[str, Packed], rank: Rank) -> dict[str, Packed]:
    """Undoes `store`. Every rank must call it."""
    buffers = [buffer for packed in payloads.values() for buffer in packed.buffers]
    stored = {each.name: each for each in buffers if isinstance(each, Stored)}
    paths: dict[str, str] = {}
    with contextlib.ExitStack() as stack:
        # After a loss each fetches for itself, and the cell's next shared call mends the group.
        with contextlib.suppress(GroupChangedError):
            paths = _share(stored, rank, stack) if stored else {}
        fetched = {
            name: replace(packed, buffers=[_opened(each, paths) for each in packed.buffers])
            for name, packed in payloads.items()
        }
        if stored:
            with contextlib.suppress(GroupChangedError):
                rank.exchange(_PURPOSE, None)  # A file must stay open until all have mapped it.
    return fetched


def _share(stored: dict[str, Stored], rank: Rank, stack: contextlib.ExitStack) -> dict[str, str]:
    """The path of each array's file on this machine. None is made for a worker that is alone."""
    machine = _machine()
    machines = rank.exchange(_PURPOSE, machine)
    first, paths = machines.index(machine), {}
    if machine is not None and machines.count(machine) > 1 and rank.index == first:
        for name, each in stored.items():
            with contextlib.suppress(OSError):
                file = stack.enter_context(_memory_file(name))
                file.write(ray.get(each.reference))
                file.flush()
                paths[name] = f"/proc/{os.getpid()}/fd/{file.fileno()}"
    return dict(rank.exchange(_PURPOSE, paths)[first])


def _opened(buffer: Any, paths: dict[str, str]) -> Any:
    if not isinstance(buffer, Stored):
        return buffer
    if buffer.name in paths:
        with contextlib.suppress(OSError), open(paths[buffer.name], "rb") as file:
            # If its owner has failed meanwhile, the path may lead to another file.
            if buffer.name in os.readlink(f"/proc/self/fd/{file.fileno()}"):
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return ray.get(buffer.reference)  # which `Packer.unpack` copies


def _memory_file(name: str) -> BinaryIO:
    return open(vars(os)["memfd_create"](name), "wb")  # only Linux has it


def _machine() -> str | None:
    """The same for processes that can open each other's files in /proc. None if none can."""
    if hasattr(os, "memfd_create"):
        with contextlib.suppress(OSError):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text()
            return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    return None
