"""The recorded conversation, read and written without the package's own code for frames."""

import io
import json
import re
import struct
from dataclasses import dataclass

from tests.released.examples import RECORDED

_PREFIX = struct.Struct("!3sHI")
_MAGIC_AND_VERSION = b"GR\x01"
# What differs between two runs of one release: ids, times, the user and the installed libraries.
_VARYING = re.compile(
    rb'("(?:client|id|session_id|msg_id|session|date|username|glue_ray_sender|engine|started)":)'
    rb'(?:"[^"]*"|\d+)|("versions":)\{[^}]*\}'
)


@dataclass
class RawFrame:
    text: bytes
    buffers: list

    @classmethod
    def create(cls, kind, body, buffers=()):
        return cls(json.dumps([kind, body], separators=(",", ":")).encode(), list(buffers))

    @property
    def kind(self):
        return json.loads(self.text)[0]

    @property
    def body(self):
        return json.loads(self.text)[1]

    def encode(self):
        sizes = struct.pack(f"!{len(self.buffers)}I", *map(len, self.buffers))
        prefix = _PREFIX.pack(_MAGIC_AND_VERSION, len(self.buffers), len(self.text))
        return b"".join([prefix, sizes, self.text, *self.buffers])

    def steady(self):
        """The frame with a mark in place of each value that varies."""
        return RawFrame(_VARYING.sub(rb'\1\2"*"', self.text), self.buffers)


def read_frames(file):
    while prefix := file.read(_PREFIX.size):
        magic, count, text_size = _PREFIX.unpack(prefix)
        assert magic == _MAGIC_AND_VERSION
        sizes = struct.unpack(f"!{count}I", file.read(4 * count))
        yield RawFrame(file.read(text_size), [file.read(size) for size in sizes])


def recorded_bytes(direction):
    return (RECORDED / "session" / f"{direction}.frames").read_bytes()


def recorded_frames(direction):
    return list(read_frames(io.BytesIO(recorded_bytes(direction))))


def exchanges():
    """Each frame from the notebook with what the agent sent for it. Acks depend on timing."""
    caused = {}
    for frame in recorded_frames("from_agent"):
        if "seq" not in frame.body:
            cause = frame.kind, frame.body.get("id") or frame.body.get("n")
        caused.setdefault(cause, []).append(frame)

    def replies_to(frame):
        if frame.kind == "attach":
            return caused["welcome", None]
        if frame.kind == "call":
            return caused["answer", frame.body["id"]]
        return caused["received", frame.body["n"]] if "n" in frame.body else []

    return [(each, replies_to(each)) for each in recorded_frames("to_agent") if each.kind != "ack"]
