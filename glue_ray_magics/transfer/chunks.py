"""The bytes of a transfer, as one stream that crosses the link in checked chunks.

Chunks may arrive in any order, and more than once.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import mmap
from collections.abc import Iterator, Sequence
from typing import Protocol

from glue_ray_magics.link.errors import TransferError
from glue_ray_magics.link.frames import Bytes

try:
    from zlib_ng.zlib_ng import crc32  # the same sums, several times sooner
except ImportError:  # a cluster need not have it
    from zlib import crc32

MAX_TRANSFER_BYTES = 4 * 2**30
CHUNK_BYTES = 4 * 2**20
_MAPPED_FROM_BYTES = 2**21


class Readable(Protocol):
    """A part of a `Source`: some memory, or a file."""

    @property
    def size(self) -> int: ...

    def read(self, start: int, stop: int) -> Bytes: ...


class Writable(Protocol):
    """A part of a `Sink`: some memory, or a file."""

    @property
    def size(self) -> int: ...

    def write(self, start: int, data: memoryview) -> None: ...


class Memory:
    """A part of the stream that is in memory. Reading it copies nothing."""

    def __init__(self, content: Bytes | mmap.mmap) -> None:
        self.view = memoryview(content)
        self.size = self.view.nbytes

    @classmethod
    def allocate(cls, size: int) -> Memory:
        if size < _MAPPED_FROM_BYTES:
            return cls(bytearray(size))
        # A bytearray would be zeroed first, a small page at a time, which takes longer than the
        # transfer itself.
        try:
            mapped = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise TransferError(f"There is no room for {format_size(size)}: {error}.") from error
        with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
            mapped.madvise(mmap.MADV_HUGEPAGE)
        return cls(mapped)

    def read(self, start: int, stop: int) -> Bytes:
        return self.view[start:stop]

    def write(self, start: int, data: memoryview) -> None:
        self.view[start : start + len(data)] = data


class _Stream:
    """Parts laid end to end and cut into chunks, in the same way on both sides."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._starts = [0, *itertools.accumulate(sizes)]
        self.size = self._starts[-1]
        self.chunk_count = -(-self.size // CHUNK_BYTES)

    def chunk_size(self, chunk: int) -> int:
        return min(CHUNK_BYTES, self.size - chunk * CHUNK_BYTES)

    def _spans(self, chunk: int) -> Iterator[tuple[int, int, int]]:
        """Each part that the chunk touches, with the start and stop within that part."""
        if not 0 <= chunk < self.chunk_count:
            raise TransferError(f"The transfer has no chunk {chunk}.")
        position = chunk * CHUNK_BYTES
        end = position + self.chunk_size(chunk)
        while position < end:
            part = bisect.bisect_right(self._starts, position) - 1
            stop = min(end, self._starts[part + 1])
            yield part, position - self._starts[part], stop - self._starts[part]
            position = stop


class Source(_Stream):
    """The sender's side. Several threads may read chunks at once."""

    def __init__(self, parts: Sequence[Readable]) -> None:
        super().__init__([part.size for part in parts])
        self._parts = parts

    def read(self, chunk: int) -> tuple[Bytes, int]:
        """The chunk and its checksum."""
        pieces = [self._parts[part].read(start, stop) for part, start, stop in self._spans(chunk)]
        data = pieces[0] if len(pieces) == 1 else b"".join(pieces)
        return data, crc32(data)


class Sink(_Stream):
    """The receiver's side. Several threads may write chunks at once."""

    def __init__(self, parts: Sequence[Writable]) -> None:
        super().__init__([part.size for part in parts])
        self._parts = parts
        self._received: set[int] = set()

    def write(self, chunk: int, data: Bytes, checksum: int) -> bool:
        """False if the chunk is damaged, and must be sent again."""
        spans = list(self._spans(chunk))
        if chunk in self._received:
            return True
        rest = memoryview(data)
        if len(rest) != self.chunk_size(chunk) or crc32(rest) != checksum:
            return False
        for part, start, stop in spans:
            self._parts[part].write(start, rest[: stop - start])
            rest = rest[stop - start :]
        self._received.add(chunk)
        return True

    def require_whole(self) -> None:
        if missing := self.chunk_count - len(self._received):
            raise TransferError(f"{missing} chunks never arrived, so nothing was changed.")


def refuse_beyond_limit(size: int, what: str) -> None:
    if size > MAX_TRANSFER_BYTES:
        raise TransferError(
            f"{what} comes to at least {format_size(size)}, and one transfer takes at most "
            f"{format_size(MAX_TRANSFER_BYTES)}. Move it in parts, or through shared storage "
            "such as S3."
        )


def format_size(size: float) -> str:
    if size < 1024:
        return f"{size:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB"):
        size /= 1024
        if size < 1024 or unit == "TiB":
            break
    return f"{size:.1f} {unit}"
