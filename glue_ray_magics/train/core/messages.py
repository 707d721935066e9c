"""What the session and its workers tell each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from glue_ray_magics.train.core.packing import Packed

# The name under which the value of a cell's last expression comes back.
RESULT = "<result>"


@dataclass
class Cell:
    number: int
    source: str
    filename: str
    scope: bool
    directory: str  # the session's working directory
    parcel: dict[str, Packed]  # the names that the workers lack or hold an older value of
    drop: list[str]  # the names that the session no longer has
    imports: list[str]  # submodules that the session has imported
    reads: set[str]
    bring_back: set[str] | None  # None for all


@dataclass
class Progress:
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
    # "peers": certainly waiting for other ranks. "graph": in a step, so perhaps waiting.
    blocked: str | None = None
    line: str = ""
    progress: Progress | None = None


@dataclass
class Text:
    stream: str
    text: str


@dataclass
class Display:
    bundle: dict[str, Any]


@dataclass
class Notice:
    text: str


@dataclass
class FitStarted:
    model: str
    first_epoch: int
    epochs: int
    steps: int | None
    visible: bool
    snapshot: Snapshot | None = None  # of a model that the session does not have yet


@dataclass
class Snapshot:
    """A model as of the end of an epoch. After the first, only its variables are sent."""

    parcel: dict[str, Packed] | None
    values: dict[str, Any]


@dataclass
class EpochEnded:
    progress: Progress
    snapshot: Snapshot | None


@dataclass
class FitEnded:
    stopped_early: bool
    snapshot: Snapshot | None


@dataclass
class WriteFiles:
    """Files for the session's disk: for each path, the offset to write at and the bytes."""

    files: dict[str, tuple[int, bytes]]
    keep: str | None = None  # a path that must not exist yet


@dataclass
class ReadFiles:
    path: str


@dataclass
class Failure:
    kind: str
    message: str
    trace: str
    # An error that only says that some other rank failed.
    is_echo: bool = False
    is_ours: bool = False


@dataclass
class Finished:
    assigned: set[str]
    steps: int
    failure: Failure | None = None


@dataclass
class Question:
    """An event whose sender waits until the session has dealt with it."""

    number: int
    event: Any


@dataclass
class Returns:
    """What a cell left on rank 0."""

    parcel: dict[str, Packed] = field(default_factory=dict)
    deleted: list[str] = field(default_factory=list)
    stayed: dict[str, str] = field(default_factory=dict)  # why; empty if not worth a notice
    result_text: str | None = None  # for a last value that cannot travel
