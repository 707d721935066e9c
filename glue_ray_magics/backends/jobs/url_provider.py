"""The provider that makes nothing: a cluster that is there already, at a URL."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from glue_ray_magics.backends.jobs.address import Address
from glue_ray_magics.backends.jobs.dashboard import Dashboard
from glue_ray_magics.backends.jobs.diagnosis import diagnose, require_supported
from glue_ray_magics.backends.jobs.job import SESSION_KEY, TAGS_KEY, Job, has_ended
from glue_ray_magics.backends.jobs.provider import Cluster
from glue_ray_magics.backends.jobs.url_route import UrlRoute
from glue_ray_magics.link.spec import SessionSpec
from glue_ray_magics.session.backend import Finding, Listener, SessionSummary, stored_tags

_LISTED_ENDED_SESSIONS = 20


class SharedCluster(Cluster):
    """Someone else's cluster, which outlasts our sessions."""

    def __init__(self, address: Address, authority: str | None) -> None:
        self.browser_url = address.url
        self._dashboard = Dashboard(UrlRoute(address, authority))
        require_supported(self._dashboard.ray_version())

    def dashboard(self) -> Dashboard:
        return self._dashboard


class UrlProvider:
    """The `Provider` for `%cluster URL`."""

    def __init__(self, url: str, authority: str | None) -> None:
        self._address = Address.parse(url)
        self._authority = authority
        self.place = self._address.url

    @contextlib.contextmanager
    def create(self, spec: SessionSpec, listener: Listener) -> Iterator[Cluster]:
        listener.on_progress(f"Reaching {self.place}")
        yield self.find(spec.session_id)

    def find(self, session_id: str) -> Cluster:
        return SharedCluster(self._address, self._authority)

    def list_sessions(self) -> list[SessionSummary]:
        dashboard = SharedCluster(self._address, self._authority).dashboard()
        ours = [
            details
            for details in dashboard.jobs()
            if details.get("submission_id") and SESSION_KEY in (details.get("metadata") or {})
        ]
        ours.sort(key=lambda details: details.get("start_time") or 0)
        ended = [details for details in ours if has_ended(details)][-_LISTED_ENDED_SESSIONS:]
        shown = [details for details in ours if not has_ended(details) or details in ended]
        return [_summary(dashboard, details) for details in shown]

    def diagnose(self) -> list[Finding]:
        return diagnose(self._address, self._authority)


def _summary(dashboard: Dashboard, details: dict[str, Any]) -> SessionSummary:
    session_id, status = details["metadata"][SESSION_KEY], details["status"]
    ended = has_ended(details)
    return SessionSummary(
        session_id,
        state={"PENDING": "STARTING", "SUCCEEDED": "STOPPED"}.get(status, status),
        created=(details.get("start_time") or 0) / 1000,
        tags=stored_tags(details["metadata"].get(TAGS_KEY, "")),
        ended=ended,
        reason=Job(dashboard, session_id).reason(details) if ended else "",
    )
