"""The part of Glue's API that we use: its operations, its states, and the shapes of its answers.

boto3's own model lacks the states and the fields that Glue uses for Ray, so they are given here.
"""

from __future__ import annotations

from typing import TypedDict

from glue_ray_magics.common.wire_name import WireName


class Operation(WireName):
    """Each is also the IAM action, after `glue:`, that the caller needs."""

    CREATE_SESSION = "CreateSession"
    GET_SESSION = "GetSession"
    LIST_SESSIONS = "ListSessions"
    STOP_SESSION = "StopSession"
    DELETE_SESSION = "DeleteSession"
    RUN_STATEMENT = "RunStatement"
    GET_STATEMENT = "GetStatement"
    LIST_STATEMENTS = "ListStatements"
    CANCEL_STATEMENT = "CancelStatement"
    GET_TAGS = "GetTags"
    TAG_RESOURCE = "TagResource"


class SessionState(WireName):
    """A session's `Status`. One that is not listed here is taken as ready."""

    PROVISIONING = "PROVISIONING"
    READY = "READY"
    FAILED = "FAILED"
    TIMEOUT = "TIMEOUT"
    STOPPING = "STOPPING"
    STOPPED = "STOPPED"


class StatementState(WireName):
    """A statement's `State`. One that is not listed here is taken as a failure."""

    WAITING = "WAITING"
    RUNNING = "RUNNING"
    CANCELLING = "CANCELLING"
    CANCELLED = "CANCELLED"
    AVAILABLE = "AVAILABLE"  # ended; its output's `Status` says how
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"


class _SessionKeys(TypedDict):
    """The keys that every session has."""

    Id: str
    Status: str


class GlueSession(_SessionKeys, total=False):
    """What GetSession and ListSessions say of a session."""

    CreatedOn: float
    ErrorMessage: str
    Role: str
    Command: dict[str, str]
    GlueVersion: str
    DefaultArguments: dict[str, str]
    Connections: dict[str, list[str]]
    WorkerType: str
    NumberOfWorkers: int
    MaxCapacity: float
    Timeout: int
    IdleTimeout: int


class StatementOutput(TypedDict, total=False):
    """What an ended statement gave. results.py reads it."""

    Status: str
    # By MimeType, TextPlain, StdOut, StdErr and Result. The last three may be addresses in S3.
    Data: dict[str, str]
    ErrorName: str
    ErrorValue: str
    Traceback: list[str]


class _StatementKeys(TypedDict):
    """The keys that every statement has."""

    Id: int
    State: str


class Statement(_StatementKeys, total=False):
    """A cell on Glue, as GetStatement and ListStatements describe it."""

    Code: str
    Output: StatementOutput
