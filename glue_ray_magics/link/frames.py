"""The link's unit: a JSON object and raw buffers.

On the wire a frame is

    "GR" | version (1 byte) | buffer count (2) | JSON length (4) | a length (4) per buffer
    | JSON | the buffers

with big-endian numbers. Nothing here unpickles.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Union

Bytes = Union[bytes, bytearray, memoryview]
# An object whose keys another project defines, such as a Jupyter header, or that is not yet read.
Json = dict[str, Any]

VERSION = 1
MAX_FRAME_BYTES = 160 * 2**20
_MAGIC = b"GR"
_PREFIX = struct.Struct("!2sBHI")


class LinkBroken(Exception):
    """This connection is over. The session may well be alive, and a new connection may work."""


class BadFrame(LinkBroken):
    """The bytes are not a frame that we accept."""


@dataclass
class Frame:
    """All that a connection carries. frame_kinds.py lists the kinds and their bodies."""

    kind: str
    body: Json = field(default_factory=dict)
    buffers: Sequence[Bytes] = ()

    def pieces(self) -> list[Bytes]:
        """The frame's bytes, without copying its buffers."""
        text = json.dumps([self.kind, self.body], separators=(",", ":")).encode()
        sizes = [memoryview(buffer).nbytes for buffer in self.buffers]
        total = len(text) + sum(sizes)
        if total > MAX_FRAME_BYTES or len(sizes) > 0xFFFF:
            raise ValueError(f"{total} bytes in {len(sizes)} buffers are too much for one frame")
        prefix = _PREFIX.pack(_MAGIC, VERSION, len(sizes), len(text))
        return [prefix + struct.pack(f"!{len(sizes)}I", *sizes) + text, *self.buffers]

    def byte_views(self) -> list[memoryview]:
        """Its pieces that are not empty, in a form whose length and slices count bytes."""
        views = (memoryview(piece) for piece in self.pieces())
        return [view.cast("B") for view in views if view.nbytes]

    def encode(self) -> bytes:
        return b"".join(self.pieces())


def read_frame(read_exactly: Callable[[int], Bytes]) -> Frame:
    """Read one frame. `read_exactly(n)` returns n bytes or raises LinkBroken."""
    magic, version, count, text_size = _PREFIX.unpack(read_exactly(_PREFIX.size))
    if magic != _MAGIC:
        raise BadFrame("the data is not a frame")
    if version != VERSION:
        raise BadFrame(f"the frame has version {version}, and this side reads version {VERSION}")
    sizes = struct.unpack(f"!{count}I", read_exactly(4 * count))
    if text_size + sum(sizes) > MAX_FRAME_BYTES:
        raise BadFrame(f"the frame is larger than {MAX_FRAME_BYTES} bytes")
    try:
        kind, body = json.loads(bytes(read_exactly(text_size)))
    except (ValueError, TypeError, RecursionError) as error:
        raise BadFrame("the frame's JSON is damaged") from error
    if not isinstance(kind, str) or not isinstance(body, dict):
        raise BadFrame("the frame's JSON has the wrong shape")
    return Frame(kind, body, [read_exactly(size) for size in sizes])


def frame_in(data: memoryview) -> Frame:
    """The one frame that `data` holds. Its buffers are views of that."""
    rest = data

    def take(size: int) -> memoryview:
        nonlocal rest
        if size > len(rest):
            raise BadFrame("the frame is cut short")
        taken, rest = rest[:size], rest[size:]
        return taken

    frame = read_frame(take)
    if rest:
        raise BadFrame("the frame is followed by stray bytes")
    return frame
