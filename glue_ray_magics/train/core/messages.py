"""What the session and its workers tell each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Union

from glue_ray_magics.train.core.names import Usage
from glue_ray_magics.train.core.packing import Packed

# The name under which the value of a cell's last expression comes back.
RESULT = "<result>"


class Call(Enum):
    """The session's calls to a worker. Each value is the method of `Worker` that answers."""

    PROCESS_ID = "process_id"
    HAS_IMPORTED = "has_imported"
    JOIN = "join"
    BEGIN = "begin"
    POLL = "poll"
    COLLECT = "collect"
    SALVAGE = "salvage"
    HOLD = "hold"
    STOP_AT = "stop_at"
    IS_SOUND = "is_sound"


class Wait(Enum):
    """What a rank is blocked on."""

    PEERS = "peers"  # certainly on other ranks
    LEADER = "leader"  # on rank 0, which does what one process would, for however long
    STEP = "step"  # inside a framework's step, and so perhaps on other ranks


@dataclass(frozen=True)
class Roster:
    """Who works together: for each rank, its worker's slot in the session's `Group`."""

    number: int  # tells this roster's messages from an earlier one's
    slots: tuple[int, ...]
    members: int  # The first this many run the cell. The rest are guests, who only take steps.


@dataclass
class Cell:
    """One cell, with all that the workers lack to run it. The session sends it to each."""

    number: int
    source: str
    filename: str
    scope: bool
    checks: bool  # whether steps are compared with one process's
    directory: str  # the session's working directory
    payloads: dict[str, Packed]  # the names that the workers lack or hold an older value of
    drop: list[str]  # the names that the session no longer has
    imports: list[str]  # submodules that the session has imported
    usage: Usage
    modes: dict[str, str]  # by framework; see `Framework.mode_for`
    bring_back: set[str] | None  # None for all
    # Libraries' process-wide settings. They include environment variables, so are never shown.
    state: dict[str, dict[Any, Any]] = field(default_factory=dict, repr=False)
    libraries: frozenset[str] = frozenset()  # those with settings that the session has imported
    home: str = ""  # the session's own folder
    registrations: dict[str, Packed] = field(default_factory=dict)  # those that the workers lack
    on_request: frozenset[str] = frozenset()  # the session's other names; see `NameWanted`


@dataclass
class Progress:
    """How far rank 0 is within an epoch."""

    epoch: int
    step: int
    samples: int  # on all ranks, since the epoch began
    seconds: float
    logs: dict[str, float]


@dataclass
class Status:
    """What a rank is doing. `moves` grows whenever it finishes a step or hears from its peers."""

    moves: int = 0
    activity: str = "starting"
    blocked: Wait | None = None
    line: str = ""
    progress: Progress | None = None


@dataclass
class Text:
    """Something that a rank printed."""

    stream: str
    text: str


@dataclass
class Display:
    """Something that rank 0 displayed, by MIME type."""

    bundle: dict[str, Any]


@dataclass
class Notice:
    """A line for the user, from us."""

    text: str


@dataclass
class FitStarted:
    """Opens a fit's panel."""

    model: str
    first_epoch: int
    epochs: int
    steps: int | None
    visible: bool
    snapshot: Snapshot | None = None  # of a model that the session does not have yet


@dataclass
class PanelNote:
    """A line for the open panel, which is not worth a notice."""

    text: str


@dataclass
class Snapshot:
    """A model as of the end of an epoch. After the first, only its variables are sent."""

    payloads: dict[str, Packed] | None
    values: dict[str, Any]


@dataclass
class EpochEnded:
    """Adds an epoch to the open panel, and renews the model that outlives a death."""

    progress: Progress
    snapshot: Snapshot | None


@dataclass
class FitEnded:
    """Closes the open panel."""

    stopped_early: bool
    snapshot: Snapshot | None


@dataclass
class WriteFiles:
    """Files for the session's disk: for each path, the offset to write at and the bytes."""

    files: dict[str, tuple[int, bytes]]
    keep: str | None = None  # a path that must not exist yet


@dataclass
class ReadFiles:
    """Asks for a file or a folder on the session's disk."""

    path: str


@dataclass
class NameWanted:
    """Asks for a name that was looked up in `__main__`, and for those that its code reads."""

    name: str


@dataclass
class Failure:
    """The exception that ended a cell on one rank."""

    kind: str
    message: str
    trace: str
    # An error that only says that some other rank failed.
    is_echo: bool = False
    is_ours: bool = False


@dataclass
class Finished:
    """A rank's last event in a cell."""

    assigned: set[str]
    failure: Failure | None = None


@dataclass
class Question:
    """An event whose sender waits until the session has dealt with it."""

    number: int
    event: Event


# All that a worker sends in answer to a poll.
Event = Union[
    Text,
    Display,
    Notice,
    PanelNote,
    FitStarted,
    EpochEnded,
    FitEnded,
    WriteFiles,
    ReadFiles,
    NameWanted,
    Finished,
    Question,
]


@dataclass
class Returns:
    """What a cell left on rank 0."""

    payloads: dict[str, Packed] = field(default_factory=dict)
    deleted: list[str] = field(default_factory=list)
    stayed: dict[str, str] = field(default_factory=dict)  # why; empty if not worth a notice
    result_text: str | None = None  # for a last value that cannot travel
    state: dict[str, dict[Any, Any]] = field(default_factory=dict, repr=False)  # as in `Cell`
    registrations: dict[str, Packed] = field(default_factory=dict)
    directory: str | None = None  # if the cell has changed it
