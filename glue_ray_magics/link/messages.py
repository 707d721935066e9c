"""A Jupyter message on its way between the two kernels."""

from __future__ import annotations

import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from glue_ray_magics.link.frames import Bytes, Frame


def pack(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def new_header(message_type: str) -> dict[str, Any]:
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
    channel: str  # shell, iopub, stdin or control
    header: dict[str, Any]
    parent: dict[str, Any]
    # Most content is only passed on, and may be large, so it stays packed.
    packed_content: Bytes
    metadata: dict[str, Any] = field(default_factory=dict)
    buffers: Sequence[Bytes] = ()

    @classmethod
    def create(
        cls, channel: str, message_type: str, content: dict[str, Any], parent: dict[str, Any]
    ) -> Message:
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

    def content(self) -> dict[str, Any]:
        content: dict[str, Any] = json.loads(str(self.packed_content, "utf-8", "replace"))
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
        return Frame("message", body, [self.packed_content, *self.buffers])

    @classmethod
    def from_frame(cls, frame: Frame) -> Message:
        body = frame.body
        content, *buffers = frame.buffers
        return cls(
            body["channel"], body["header"], body["parent"], content, body["metadata"], buffers
        )
