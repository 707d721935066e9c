"""What the agent needs from the place where it runs: this machine, or a Ray job."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from glue_ray_magics.link.calls import Handler
from glue_ray_magics.link.connection import Connection
from glue_ray_magics.link.spec import SessionInfo, SessionSpec


@dataclass
class KernelPlan:
    """How to start the session kernel. It connects with `ray.init(address=RAY_ADDRESS)`."""

    python: Path
    variables: dict[str, str]  # its whole environment; `wait_until_ready` may add to it
    working_dir: Path


@dataclass
class Ending:
    """Why a session ends. The first that the agent hears of is the one that it reports."""

    reason: str  # completes "The session ended because ..."
    failed: bool = False


class Site(Protocol):
    """Only the agent calls it. `EmbeddedSite` and `JobSite` are the two."""

    folder: Path  # private, with a path short enough for sockets; `close` removes it
    log_folder: Path  # outlives the session, so it must never hold what cells print or read
    calls: Mapping[str, Handler]  # answered in the agent, also before the session starts

    def accept(self) -> Connection:
        """Wait for the next attachment."""

    def prepare(
        self, spec: SessionSpec, report: Callable[[str], None], cancelled: threading.Event
    ) -> KernelPlan:
        """Build the environment; after this the agent can import zmq. Raises GlueRayError."""

    def wait_until_ready(
        self, report: Callable[[str], None], cancelled: threading.Event
    ) -> SessionInfo:
        """Finish what can overlap with the session kernel's own start.

        The kernel adds its versions and node count to the result.
        """

    def check(self, kept: bool) -> Ending | None:
        """Called a few times a second: has anything here ended the session?"""

    def save_tags(self, tags: dict[str, str]) -> None:
        """Called when `%%tags` has changed them, so that a list of sessions can show them."""

    def last_message(self) -> list[str]:
        """Lines for whoever stops the session, such as the files that it leaves."""

    def close(self, ending: Ending) -> None:
        """Remove everything of the session but its logs. The agent exits after this."""
