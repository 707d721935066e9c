"""What the session and its workers tell each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Union

from glue_ray_magics.train.core.names import Usage
from glue_ray_magics.train.core.packing import Packed

# The name under which the value of a cell's last expression comes back.
RESULT = "<result>"
# How a path begins that the session reads and writes in S3.
S3 = "s3://"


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
    LOSE = "lose"
    REGROUP = "regroup"
    EXPECT_GUESTS = "expect_guests"


class Wait(Enum):
    """What a rank is blocked on."""

    PEERS = "peers"  # certainly on other ranks
    LEADER = "leader"  # on rank 0, which does what one process would, for however long
    STEP = "step"  # inside a framework's step, and so perhaps on other ranks


class Standing(Enum):
    """Whose loss a rank could survive, where it is now."""

    OUTSIDE = "outside"  # in the cell's own code
    ENTERING = "entering"  # waiting for the others to begin a call such as `fit`
    NEEDS_ALL = "needs all"  # in a call where each rank has rows of its own
    NEEDS_LEADER = "needs rank 0"  # in a call that cannot be run again
    NEEDS_NONE = "needs none"


class Guests(Enum):
    """What the session tells rank 0 of workers that have come during a fit."""

    SPARE = "spare"  # They need an `Invitation`.
    READY = "ready"  # They have the model, and wait for the others to regroup.


@dataclass(frozen=True)
class Recovery:
    """What a cell's fits do about losses."""

    survives: bool = False  # whether they go on when a worker is lost
    is_stored: bool = False  # whether their points outlive the session
    resumes: bool = False  # whether each first asks for a point to resume from
    may_grow: bool = False  # whether the group started with fewer workers than it wants
    seconds: float = 60.0  # between the points within an epoch

    @property
    def takes_points(self) -> bool:
        return self.survives or self.is_stored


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
    recovery: Recovery = Recovery()
    joined: frozenset[str] = frozenset()  # see `Framework.needs_all_ranks`
    guest_of: int | None = None  # in an `Invitation`: the number of the call to take steps in
    request_id: str = ""  # of the front end's request, by which an `Output` widget captures
    figure_options: dict[str, Any] = field(default_factory=dict)  # from `%config InlineBackend`
    to_widget: JupyterMessage | None = None  # handled in place of `source`, which made the widget


@dataclass
class Progress:
    """How far rank 0 is within an epoch."""

    epoch: int
    step: int
    samples: int  # on all ranks, since the epoch began
    seconds: float
    logs: dict[str, float]
    # Of `seconds`, those spent waiting for batches and on exchanges. The first step is left out.
    input_seconds: float = 0.0
    exchange_seconds: float = 0.0
    divided_seconds: float = 0.0  # the time that those two are part of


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
class JupyterMessage:
    """A display, an error or a widget's message from rank 0, or the front end's to a widget."""

    kind: str  # Jupyter's `msg_type`
    content: dict[str, Any]  # only what JSON has
    metadata: dict[str, Any] = field(default_factory=dict)
    buffers: list[bytes] = field(default_factory=list)


@dataclass
class InputWanted:
    """Asks for a line from the user. The answer is None if there is none yet."""

    call: str  # the same on all ranks that make this call, so that the user is asked once
    prompt: str
    is_secret: bool
    may_prompt: bool


@dataclass
class Notice:
    """A line for the user, from us."""

    text: str


@dataclass
class FitStarted:
    """Opens a fit's panel."""

    model: str
    first_epoch: int
    epochs: int  # 0 if that is not known
    steps: int | None
    visible: bool
    snapshot: Snapshot | None = None  # of a model that the session does not have yet
    number: int = 0  # among the cell's fits, from 1, if it can resume
    takes_guests: bool = False
    is_loop: bool = False  # a loop of the cell's own, which nothing can resume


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
class LoopKept:
    """Renews what outlives a death in a cell's own loop."""

    payloads: dict[str, Packed]
    names: tuple[str, ...]  # of the models and optimizers; the rest is what their code reads
    moment: str  # as in "as of {moment}"


@dataclass
class FitEnded:
    """Closes the open panel."""

    stopped_early: bool
    snapshot: Snapshot | None


@dataclass
class ResumePoint:
    """All that a fit needs to go on from here, as `plain_values` that only its framework reads."""

    fit: int  # see `FitStarted.number`
    attempt: str  # tells the points of one pass through an epoch from another pass's
    epoch: int
    steps: int  # of that epoch
    has_ended: bool
    tree: Any
    arrays: list[Any]

    @property
    def is_within_epoch(self) -> bool:
        return self.steps > 0 and not self.has_ended

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self.arrays)


@dataclass
class PointsWanted:
    """Asks for a fit's points, in order, and for the folder that keeps them, if one does."""

    fit: int


@dataclass
class Resumed:
    """Says where a call has gone on from, as a sentence that may follow a notice of a loss."""

    text: str


@dataclass
class Regroup:
    """Asks for a new roster. It comes, as `Regrouped`, once all ranks have asked."""

    call: int  # among the cell's shared calls
    can_stay: bool  # in that call, if rank 0 does
    admits_guests: bool


@dataclass
class Regrouped:
    """The answer to `Regroup`."""

    roster: Roster | None  # None for a guest that is to leave
    starts_again: bool


@dataclass
class Invitation:
    """Rank 0's answer to `Guests.SPARE`: a cell that brings the model, or why there is none."""

    cell: Cell | str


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
    own_lines: str  # of the trace: those in the user's code
    is_shortened: bool  # whether the trace says more than those and the message
    # An error that only says that some other rank failed.
    is_echo: bool = False
    is_ours: bool = False


@dataclass
class Finished:
    """A rank's last event in a cell."""

    assigned: set[str]
    failure: Failure | None = None
    totals: dict[str, bytes] = field(default_factory=dict)  # see `worker/totals.py`


@dataclass
class Question:
    """An event whose sender waits until the session has dealt with it."""

    number: int
    event: Event


# All that a worker sends in answer to a poll.
Event = Union[
    Text,
    JupyterMessage,
    InputWanted,
    Notice,
    PanelNote,
    FitStarted,
    EpochEnded,
    LoopKept,
    FitEnded,
    ResumePoint,
    PointsWanted,
    Resumed,
    Regroup,
    Invitation,
    WriteFiles,
    ReadFiles,
    NameWanted,
    Finished,
    Question,
]


@dataclass(repr=False)
class Shown:
    """Stands in the session for a last value that cannot travel, and looks like it."""

    data: dict[str, Any]  # by MIME type
    metadata: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return str(self.data.get("text/plain", ""))

    def _repr_mimebundle_(self, **_: object) -> tuple[dict[str, Any], dict[str, Any]]:
        return self.data, self.metadata


@dataclass
class Returns:
    """What a cell left on rank 0."""

    payloads: dict[str, Packed] = field(default_factory=dict)
    deleted: list[str] = field(default_factory=list)
    stayed: dict[str, str] = field(default_factory=dict)  # why; empty if not worth a notice
    shown: Shown | None = None
    state: dict[str, dict[Any, Any]] = field(default_factory=dict, repr=False)  # as in `Cell`
    registrations: dict[str, Packed] = field(default_factory=dict)
    directory: str | None = None  # if the cell has changed it
