"""What gives a session its cluster. `JobsBackend` runs the session there, whoever made it.

Every method may raise LinkBroken for a fault that may pass, and GlueRayError for any other.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Protocol

from glue_ray_magics.backends.jobs.dashboard import Dashboard
from glue_ray_magics.link.spec import SessionSpec
from glue_ray_magics.session.backend import Finding, Listener, SessionSummary


class Cluster(ABC):
    """One session's cluster. The defaults suit a cluster that we did not make."""

    ends_with_session = False
    browser_url: str | None = None  # of the dashboard, if a browser can open it

    @abstractmethod
    def dashboard(self) -> Dashboard:
        """Raises NoSessionError if the cluster is not up yet, or no longer."""

    def watch(self, listener: Listener) -> None:  # noqa: B027
        """Tell the notebook that has attached of troubles with the nodes, until `release`."""

    def release(self) -> None:  # noqa: B027
        """The notebook has let go. The cluster stays as it is."""

    def loss(self) -> str | None:
        """Called when the session cannot be reached. Completes "The session ended because ...".

        A cluster of ours that has lost its session for good is deleted.
        """
        return None

    def details(self) -> dict[str, str]:
        """More rows for `%status`."""
        return {}

    def delete(self) -> None:  # noqa: B027
        """Called when the session is stopped, if the cluster `ends_with_session`."""


class Provider(Protocol):
    """A kind of place that has clusters. Building one reaches nothing."""

    place: str

    def create(self, spec: SessionSpec, listener: Listener) -> AbstractContextManager[Cluster]:
        """A cluster that takes jobs. If this or the block raises, what was made is deleted."""

    def find(self, session_id: str) -> Cluster:
        """The cluster of a session that any notebook started."""

    def list_sessions(self) -> list[SessionSummary]:
        """Running and recently ended sessions."""

    def diagnose(self) -> list[Finding]:
        """Check, for `glue-ray doctor`, whether a session could start here. Creates nothing."""
