"""What the two sides agree on to talk through a Ray dashboard's port.

Up: the notebook stores each record with Ray's package upload; the agent takes it out of the
cluster's key-value store. An attachment begins with a handshake, under a key that the agent polls.

Down: the agent lists its unacknowledged records in a file in Ray's log folder, a line each, and
the notebook polls that through the log API. A large record has a file to itself, so that it is
fetched once. Ray's streaming log API is no use: proxies buffer it, and every closed stream leaks.
"""

from __future__ import annotations

import binascii
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from glue_ray_magics.link.frames import LinkBroken

LINK_VERSION = 1
ENDING_MARK = "glue-ray session ended: "  # in the job's log, before a JSON object

# Older Ray puts a "1" before every chunk of a log, wherever that falls, so our text has none.
_HIDE_ONES = bytes.maketrans(b"1", b"-")
_SHOW_ONES = bytes.maketrans(b"-", b"1")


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

    def encode(self) -> bytes:
        return json.dumps({"version": LINK_VERSION, **vars(self)}).encode()

    @classmethod
    def decode(cls, data: bytes) -> Handshake:
        try:
            body = json.loads(data)
            handshake = cls(body["attachment"], body["certificate"])
            valid = (
                re.fullmatch("[0-9a-f]{16}", handshake.attachment)
                and handshake.certificate.isascii()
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
