"""What the agent and the session kernel tell each other over pipes, beside Jupyter's messages.

The agent writes the orders to the kernel's standard input, once. The kernel writes reports to a
pipe of their own, as a line of JSON each.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

from glue_ray_magics.common.wire_name import WireName
from glue_ray_magics.link.spec import SessionSpec


@dataclass
class KernelOrders:
    """Tells the kernel that Ray is up. It may hold secrets, hence the pipe."""

    spec: SessionSpec
    variables: dict[str, str]  # with those that were not yet known when the kernel started

    def encode(self) -> bytes:
        return json.dumps(asdict(self), separators=(",", ":")).encode()

    @classmethod
    def decode(cls, data: str) -> KernelOrders:
        given = json.loads(data)
        return cls(SessionSpec(**given["spec"]), given["variables"])


class ReportKind(WireName):
    """A report is known by its first key."""

    CONNECTED = "versions"
    INTERRUPTED = "interrupted"


@dataclass
class Connected:
    """The kernel has connected to Ray, and takes cells."""

    versions: dict[str, str]
    nodes: int


@dataclass
class Interrupted:
    """The kernel's signal handler has run, so the cell is not stuck in native code."""

    interrupted: bool = True


def encode_report(report: Connected | Interrupted) -> bytes:
    return json.dumps(asdict(report)).encode() + b"\n"


def decode_report(line: bytes) -> Connected | Interrupted:
    given = json.loads(line)
    kind = ReportKind(next(iter(given)))
    return Connected(**given) if kind is ReportKind.CONNECTED else Interrupted(**given)
