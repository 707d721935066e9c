"""What a notebook asks of a new session, and what the session says of itself."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

IDLE_MINUTES = 60.0
KEPT_IDLE_MINUTES = 12 * 60.0
TIMEOUT_MINUTES = 48 * 60.0


@dataclass
class SessionSpec:
    """It can hold secrets, so it travels only in frames: never in a file or a command line."""

    session_id: str
    number_of_workers: int = 2
    min_workers: int | None = None  # None leaves it to the place
    object_memory_head: int | None = None  # percent
    object_memory_worker: int | None = None
    requirements: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)  # for the kernel and every worker
    tags: dict[str, str] = field(default_factory=dict)
    idle_timeout: float | None = None  # minutes; None is the default, which depends on `keep`
    timeout: float = TIMEOUT_MINUTES
    start_timeout: float = 10.0  # minutes, not counting installs
    install_timeout: float = 10.0
    keep: bool = False
    keras_version: int = 2
    framework_logs: bool = False
    legacy_ray: bool = True
    glue_packages: bool = False  # install those that Glue provided when a cell imports one
    notebook_magics: list[str] = field(default_factory=list)  # for hints on the session


@dataclass
class SessionInfo:
    """What a session says of itself when it has started, and to each notebook that attaches."""

    session_id: str
    place: str  # as shown to users: "this machine", a URL without credentials, "AWS Glue (region)"
    nodes: int = 0
    max_nodes: int = 0
    versions: dict[str, str] = field(default_factory=dict)  # such as {"Ray": "2.4.0"}
    dashboard_url: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    kept: bool = False
    head_host: str = ""  # as that machine or pod calls itself
    head_namespace: str = ""  # if it is a pod of Kubernetes
    notes: list[str] = field(default_factory=list)  # shown once, when the session has started

    @classmethod
    def from_body(cls, body: dict[str, Any]) -> SessionInfo:
        # A kept session may have been started by another release.
        return cls(**{each.name: body[each.name] for each in fields(cls) if each.name in body})
