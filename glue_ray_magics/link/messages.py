"""A Jupyter message on its way between the two kernels."""

from __future__ import annotations

import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone

from glue_ray_magics.common.wire_name import WireName
from glue_ray_magics.link.frame_kinds import Kind
from glue_ray_magics.link.frames import Bytes, Frame, Json


class Mark(WireName):
    """The keys that we add to a message's metadata."""

    # On a request that is a user's cell rather than an editor's own: the cell's number.
    EXECUTION_COUNT = "execution_count"
    # On a request that begins with a cell magic: how many of the cell's lines stood above that.
    LINES_ABOVE = "lines_above"
    # On the reply that the agent gives in place of a session kernel that it had to restart.
    KERNEL_RESTARTED = "kernel_restarted"


def pack(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def new_header(message_type: str) -> Json:
    return {
        "msg_id": uuid.uuid4().hex,
        "msg_type": message_type,
        "username": "glue-ray",
        "session": "glue-ray",
        "date": datetime.now(timezone.utc).isoformat(),
        "version": "5.3",
    }


@dataclass
class Message:
    """Both relays and every channel pass these. On the link it is a `message` frame."""

    channel: str  # shell, iopub, stdin or control
    header: Json
    parent: Json
    # Most content is only passed on, and may be large, so it stays packed.
    packed_content: Bytes
    metadata: Json = field(default_factory=dict)
    buffers: Sequence[Bytes] = ()

    @classmethod
    def create(cls, channel: str, message_type: str, content: Json, parent: Json) -> Message:
        return cls(channel, new_header(message_type), parent, pack(content))

    @property
    def type(self) -> str:
        return str(self.header["msg_type"])

    @property
    def id(self) -> str:
        return str(self.header["msg_id"])

    @property
    def parent_id(self) -> str:
        return str(self.parent.get("msg_id", ""))

    def content(self) -> Json:
        content: Json = json.loads(str(self.packed_content, "utf-8", "replace"))
        return content

    def is_idle_status(self) -> bool:
        return self.type == "status" and self.content()["execution_state"] == "idle"

    def to_frame(self) -> Frame:
        body = {
            "channel": self.channel,
            "header": self.header,
            "parent": self.parent,
            "metadata": self.metadata,
        }
        return Frame(Kind.MESSAGE, body, [self.packed_content, *self.buffers])

    @classmethod
    def from_frame(cls, frame: Frame) -> Message:
        body = frame.body
        content, *buffers = frame.buffers
        return cls(
            body["channel"], body["header"], body["parent"], content, body["metadata"], buffers
        )
