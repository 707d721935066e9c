"""The calls that ask about a session or change how it lives, with their arguments and answers."""

from __future__ import annotations

from typing import TypedDict

from glue_ray_magics.link.calls import Call, Method, NoArguments
from glue_ray_magics.link.history_calls import CELL_OUTPUT, CELLS, CellSummary


class KeepArguments(TypedDict):
    """Whether the session outlives its notebook, as `%keep_session` says."""

    keep: bool


class TagsArguments(TypedDict):
    """Tags to add to the session's, as `%%tags` gives them."""

    tags: dict[str, str]


class AdoptArguments(TypedDict):
    """The notebook kernel that an embedded session ends with from now on, unless it is kept."""

    pid: int


class PackagePartArguments(TypedDict):
    """Which piece of a local wheel or source archive the call's one buffer is."""

    digest: str
    number: int


class Status(TypedDict, total=False):
    """What `%status` shows. A back end gives the keys that it knows."""

    state: str
    kept: bool
    tags: dict[str, str]
    nodes_asked: int
    idle_seconds_left: float | None
    seconds_left: float
    last_cell: CellSummary | None
    details: dict[str, str]  # further rows, by label
    # The session kernel gives the rest. Each list is the amount in use and the total.
    cpu: list[float]
    gpu: list[float]
    object_store: list[float]
    memory: list[float]
    nodes_alive: int
    dashboard_url: str
    dashboard_token_file: str | None


# Every agent answers these. The Glue back end answers STATUS and TAGS itself.
KEEP = Call[KeepArguments, None](Method.KEEP)
LOGS = Call[NoArguments, str](Method.LOGS)
STATUS = Call[NoArguments, Status](Method.STATUS)
STOP = Call[NoArguments, None](Method.STOP)
TAGS = Call[TagsArguments, None](Method.TAGS)

# Only an embedded session's agent answers this,
ADOPT = Call[AdoptArguments, None](Method.ADOPT)
# and only a job's agent these.
LAST_MESSAGE = Call[NoArguments, list[str]](Method.LAST_MESSAGE)
PACKAGE_PART = Call[PackagePartArguments, None](Method.PACKAGE_PART)

# The session kernel answers all others, so a notebook on its machine may ask it directly.
AGENT_METHODS = frozenset(
    call.method for call in (ADOPT, CELLS, CELL_OUTPUT, KEEP, LOGS, STATUS, STOP, TAGS)
)

# The agent asks this of the session kernel, for STATUS.
USAGE = Call[NoArguments, Status](Method.USAGE)
