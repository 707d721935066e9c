"""Each kind of frame between a notebook and an agent, and its body.

    notebook -> agent                        agent -> notebook
    attach                                   welcome, or displaced
    start, message, interrupt, stop {n}      received
    follow, ack                              the log's entries {seq}: progress, ready, message,
                                             notice, gap, stopping, ended
    call                                     answer

The notebook numbers its requests, so one that is sent again is acted on once. The agent numbers the
entries of its log. The bodies of `message` are in messages.py, and of `call` and `answer` in
calls.py.

The other side may be a kept session of another release. So the fields' names stay as they are, a
new field needs a default, and a reader passes over the fields and kinds that it does not know.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from typing import ClassVar, TypeVar

from glue_ray_magics.common.wire_name import WireName
from glue_ray_magics.link.errors import ErrorDescription
from glue_ray_magics.link.frames import Frame, Json
from glue_ray_magics.link.spec import SessionInfo, SessionSpec

# The keys that a frame's number is added under.
REQUEST_NUMBER = "n"
ENTRY_NUMBER = "seq"

B = TypeVar("B", bound="Body")


class Kind(WireName):
    """What `Frame.kind` can be."""

    ATTACH = "attach"
    WELCOME = "welcome"
    DISPLACED = "displaced"
    START = "start"
    MESSAGE = "message"
    INTERRUPT = "interrupt"
    STOP = "stop"
    RECEIVED = "received"
    FOLLOW = "follow"
    ACK = "ack"
    PROGRESS = "progress"
    READY = "ready"
    NOTICE = "notice"
    GAP = "gap"
    STOPPING = "stopping"
    ENDED = "ended"
    CALL = "call"
    ANSWER = "answer"


@dataclass
class Body:
    """The sender calls `to_frame`, and the receiver `of`, once it has seen the frame's kind."""

    kind: ClassVar[Kind]

    def to_frame(self) -> Frame:
        return Frame(self.kind, asdict(self))

    @classmethod
    def of(cls: type[B], frame: Frame) -> B:
        """Raises TypeError or KeyError if a field is missing."""
        known = {each.name for each in fields(cls)}
        return cls(**{name: value for name, value in frame.body.items() if name in known})


@dataclass
class Attach(Body):
    """A notebook's first frame on a connection. A new `client` takes the session over."""

    kind = Kind.ATTACH
    client: str


@dataclass
class Welcome(Body):
    """The agent's reply to `Attach`: where the two sides left off."""

    kind = Kind.WELCOME
    received: int  # the number of this client's last request that the agent has acted on
    after: int  # the last entry that a notebook has confirmed
    info: SessionInfo | None  # None while the session starts
    running: Json | None  # the header of the cell that is running
    last: int  # the newest entry

    @classmethod
    def of(cls, frame: Frame) -> Welcome:
        welcome = super().of(frame)
        welcome.info = SessionInfo.from_body(frame.body["info"]) if welcome.info else None
        return welcome


@dataclass
class Displaced(Body):
    """Another notebook has taken the session over."""

    kind = Kind.DISPLACED


@dataclass
class Start(Body):
    """Asks a new agent, which is of the notebook's own release, to start its session."""

    kind = Kind.START
    spec: SessionSpec

    @classmethod
    def of(cls, frame: Frame) -> Start:
        return cls(SessionSpec(**frame.body["spec"]))


@dataclass
class Interrupt(Body):
    """Asks the agent to interrupt the running cell."""

    kind = Kind.INTERRUPT


@dataclass
class Stop(Body):
    """Asks the agent to end the session. `Stopping` and `Ended` follow."""

    kind = Kind.STOP


@dataclass
class Received(Body):
    """The agent has acted on the requests up to this number, so the notebook may forget them."""

    kind = Kind.RECEIVED
    n: int


@dataclass
class Follow(Body):
    """Asks for the log's entries after this one, and for all that are yet to come."""

    kind = Kind.FOLLOW
    after: int


@dataclass
class Ack(Body):
    """The notebook has shown the entries up to this one, so the agent may forget them."""

    kind = Kind.ACK
    seq: int


@dataclass
class Progress(Body):
    """The session's start has reached this step."""

    kind = Kind.PROGRESS
    step: str


@dataclass
class Ready(Body):
    """The session has started, and takes cells."""

    kind = Kind.READY
    info: SessionInfo

    @classmethod
    def of(cls, frame: Frame) -> Ready:
        return cls(SessionInfo.from_body(frame.body["info"]))


@dataclass
class Notice(Body):
    """A line from the agent for the user, which is no failure."""

    kind = Kind.NOTICE
    text: str


@dataclass
class Gap(Body):
    """Stands for `count` entries up to `seq`, which the log had to drop."""

    kind = Kind.GAP
    seq: int
    count: int


@dataclass
class Stopping(Body):
    """The agent has begun to end the session. A notebook that is exiting waits for no more."""

    kind = Kind.STOPPING


@dataclass
class Ended(Body):
    """The log's last entry."""

    kind = Kind.ENDED
    reason: str  # completes "The session ended because ..."
    error: ErrorDescription | None  # why it could not start
    last_message: list[str]  # lines for whoever stopped it

    def to_frame(self) -> Frame:
        frame = super().to_frame()
        frame.body["farewell"] = frame.body.pop("last_message")  # its name on the wire
        return frame

    @classmethod
    def of(cls, frame: Frame) -> Ended:
        return cls(frame.body["reason"], frame.body["error"], frame.body["farewell"])
