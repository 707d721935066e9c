"""What the two sides agree on to talk through a Ray dashboard's port.

Up: the notebook stores each record with Ray's package upload; the agent takes it out of the
cluster's key-value store. An attachment begins with a handshake, under a key that the agent polls.

Down: the agent lists its unacknowledged records in a file in Ray's log folder, a line each, and
the notebook polls that through the log API. A large record has a file to itself, so that it is
fetched once. Ray's streaming log API is no use: proxies buffer it, and every closed stream leaks.

A record's own file is such a line (version 1), or its bytes as they are (version 2). The handshake
names the newest version that the notebook wants. A first release's agent passes over that, and its
notebook names none, so either works with today's other side.
"""

from __future__ import annotations

import binascii
import hashlib
import json
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from glue_ray_magics.link.frames import Bytes, LinkBroken

LINK_VERSION = 1
TEXT_FILES, BINARY_FILES = 1, 2
ENDING_MARK = "glue-ray session ended: "  # in the job's log, before a JSON object

# Older Ray puts a "1" before every chunk of a log, wherever that falls, so our text has none.
_HIDE_ONES = bytes.maketrans(b"1", b"-")
_SHOW_ONES = bytes.maketrans(b"-", b"1")
_OLD_RAY_CHUNK_BYTES = 2**16
# Whatever treats a file as text, or strips its colours, changes this too.
_BINARY_MARK = b"GR%c\r\n\x1b[0m" % BINARY_FILES + bytes(range(256))
_BINARY_HEAD = struct.Struct(f"!{len(_BINARY_MARK)}sI")


@dataclass(frozen=True)
class Names:
    """A session's keys and files. They all begin with `prefix`, and no other session's do."""

    prefix: str

    @classmethod
    def of(cls, session_id: str) -> Names:
        return cls(f"glue-ray-{hashlib.sha256(session_id.encode()).hexdigest()[:20]}-")

    @property
    def source(self) -> str:
        return f"{self.prefix}source.zip"

    @property
    def handshake(self) -> str:
        # The key is part of the protocol: a kept session of any release watches this one.
        return f"{self.prefix}knock.zip"

    @property
    def recipe(self) -> str:
        return f"{self.prefix}recipe.zip"

    def file_part(self, digest: str, number: int) -> str:
        return f"{self.prefix}file-{digest}-{number}.zip"

    def attachment(self, attachment: str) -> str:
        return f"{self.prefix}{attachment}-"

    def up_record(self, attachment: str, number: int) -> str:
        return f"{self.attachment(attachment)}{number}.zip"

    def probe(self, attachment: str) -> str:
        return f"{self.attachment(attachment)}probe.zip"

    def down_list(self, attachment: str) -> str:
        return f"{self.attachment(attachment)}list.frames"

    def down_record(self, attachment: str, number: int) -> str:
        return f"{self.attachment(attachment)}{number}.frames"


def package_uri(name: str) -> str:
    """Also the key under which Ray stores the package."""
    return f"gcs://{name}"


@dataclass(frozen=True)
class Handshake:
    """A request for an attachment. It holds no secret."""

    attachment: str
    certificate: str
    files: int = TEXT_FILES

    def encode(self) -> bytes:
        return json.dumps({"version": LINK_VERSION, **vars(self)}).encode()

    @classmethod
    def decode(cls, data: bytes) -> Handshake:
        try:
            body = json.loads(data)
            handshake = cls(body["attachment"], body["certificate"], body.get("files", TEXT_FILES))
            valid = (
                re.fullmatch("[0-9a-f]{16}", handshake.attachment)
                and handshake.certificate.isascii()
                and handshake.files >= TEXT_FILES
            )
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise LinkBroken("the handshake is damaged") from error
        if not valid or body.get("version") != LINK_VERSION:
            raise LinkBroken("the handshake is not one of this release's")
        return handshake


@dataclass(frozen=True)
class LoggedEnding:
    """The last line of a job's log, where a notebook learns why an agent that is gone ended."""

    reason: str
    failed: bool

    def encode(self) -> str:
        return f"{ENDING_MARK}{json.dumps(vars(self))}\n"

    @classmethod
    def find(cls, log: str) -> LoggedEnding | None:
        _, mark, rest = log.rpartition(ENDING_MARK)
        try:
            body = json.loads(rest.partition("\n")[0] if mark else "")
            return cls(str(body["reason"]), bool(body["failed"]))
        except (ValueError, TypeError, KeyError):
            return None


def encode_line(number: int, record: bytes) -> bytes:
    """In a list, an empty record stands for one that has its own file."""
    line = b"@%d %s.\n" % (number, binascii.b2a_base64(record, newline=False))
    return line.translate(_HIDE_ONES)


def decode_lines(text: bytes, first: int) -> Iterator[tuple[int, bytes]]:
    """The whole lines numbered `first` or more. The last may be half written, or cut off."""
    for line in text.translate(_SHOW_ONES, delete=b"1").split(b"\n"):
        head, _, body = line.partition(b" ")
        if head[:1] != b"@" or not head[1:].isdigit() or not body.endswith(b"."):
            return
        if int(head[1:]) >= first:
            try:
                yield int(head[1:]), binascii.a2b_base64(body[:-1])
            except binascii.Error as error:
                raise LinkBroken("a record is damaged") from error


def encode_binary_file(record: Sequence[Bytes]) -> list[Bytes]:
    """Both are in pieces."""
    return [_BINARY_HEAD.pack(_BINARY_MARK, sum(map(len, record))), *record]


def decode_file(content: bytes, number: int) -> Bytes:
    """The record in a file of either version, as Ray's log API gives it."""
    if content.startswith((b"@", b"1@")):
        for _, record in decode_lines(content, number):
            return record
        raise LinkBroken("an answer was cut short; proxies must pass answers of 1 MB")
    view = memoryview(content)
    if content.startswith(b"1"):
        starts = range(1, len(view), _OLD_RAY_CHUNK_BYTES + 1)
        view = memoryview(b"".join(view[each : each + _OLD_RAY_CHUNK_BYTES] for each in starts))
    head, payload = view[: _BINARY_HEAD.size], view[_BINARY_HEAD.size :]
    if head != _BINARY_HEAD.pack(_BINARY_MARK, len(payload)):
        raise LinkBroken("an answer was changed or cut short on its way")
    return payload
