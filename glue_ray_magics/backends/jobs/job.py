"""A session's Ray job: what is submitted, and what Ray's account of it means."""

from __future__ import annotations

import contextlib
import json
import re
import shlex
import time
from collections.abc import Callable
from typing import Any

from glue_ray_magics.backends.agent_channel import session_ended
from glue_ray_magics.backends.jobs.dashboard import Dashboard
from glue_ray_magics.backends.jobs.dial import dial
from glue_ray_magics.backends.jobs.source import source_archive
from glue_ray_magics.common.redact import redact, redact_tags
from glue_ray_magics.link.connection import Connection
from glue_ray_magics.link.dashboard.wire import (
    LINK_VERSION,
    LoggedEnding,
    Names,
    package_uri,
)
from glue_ray_magics.link.errors import NotSupportedError, SessionStartError
from glue_ray_magics.link.frames import LinkBroken
from glue_ray_magics.link.job_variables import ENDS_CLUSTER

SESSION_KEY = "glue-ray-session"
TAGS_KEY = "glue-ray-tags"
_LINK_KEY = "glue-ray-link"
_DIAL_SECONDS = 10.0
_FIRST_DIAL_SECONDS = 90.0  # the agent has yet to import Ray, perhaps from a cold disk


def has_ended(details: dict[str, Any]) -> bool:
    return details["status"] not in ("PENDING", "RUNNING")


def job_id(session_id: str) -> str:
    """It is part of URLs and file names; the prefix keeps look-alikes apart."""
    return Names.of(session_id).prefix + re.sub(r"[^\w-]", "_", session_id, flags=re.ASCII)[:80]


class Job:
    """One session's job, which need not exist yet. The back end and its channel call this."""

    def __init__(self, dashboard: Dashboard, session_id: str) -> None:
        self._dashboard = dashboard
        self.session_id = session_id
        self._names = Names.of(session_id)
        self.id = job_id(session_id)
        self._dial_seconds = _DIAL_SECONDS

    def submit(self, tags: dict[str, str], *, ends_cluster: bool) -> None:
        """Anyone with the dashboard can read a job's description, so the spec is not in it."""
        self._dashboard.put_package(self._names.source, source_archive())
        python = '"$(command -v python || command -v python3)"'
        self._dashboard.submit(
            {
                "submission_id": self.id,
                "entrypoint": (
                    # `python -m` looks in its folder first, which could hide our source.
                    f"cd / && exec {python} -m glue_ray_magics.cluster.job "
                    + shlex.quote(self.session_id)
                ),
                "runtime_env": {
                    "py_modules": [package_uri(self._names.source)],
                    "env_vars": {
                        "RAY_JOB_STOP_WAIT_TIME_S": "20",  # time to clean up
                        **({ENDS_CLUSTER: "1"} if ends_cluster else {}),
                    },
                },
                "metadata": {
                    SESSION_KEY: self.session_id,
                    TAGS_KEY: json.dumps(redact_tags(tags)),
                    _LINK_KEY: str(LINK_VERSION),
                },
            }
        )
        self._dial_seconds = _FIRST_DIAL_SECONDS

    def details(self) -> dict[str, Any] | None:
        return self._dashboard.job(self.id)

    def wait_until_running(self, seconds: float) -> None:
        if not self._wait_for(lambda details: details["status"] != "PENDING", seconds):
            raise SessionStartError(
                f"The cluster has not started job {self.id} after {seconds:.0f} seconds. "
                "Look for the cause on its dashboard's Jobs page, or raise %start_timeout."
            )

    def wait_until_ended(self, seconds: float) -> bool:
        return self._wait_for(has_ended, seconds)

    def dial(self) -> Connection:
        details = self._live_details()
        if details["metadata"].get(_LINK_KEY) != str(LINK_VERSION):
            raise NotSupportedError(
                "Another release of glue-ray-magics started that session. Attach with that "
                f"release, or end it with `glue-ray stop {self.session_id}`."
            )
        if not details.get("driver_node_id"):
            raise LinkBroken("the session's job has not started yet")
        seconds, self._dial_seconds = self._dial_seconds, _DIAL_SECONDS
        node = details["driver_node_id"]
        return dial(
            self._dashboard, node, self._names, check_job=self._live_details, seconds=seconds
        )

    def stop(self) -> None:
        """Have Ray end the job, which needs nothing of the agent."""
        self._dashboard.stop_job(self.id)

    def forget_source(self) -> None:
        """Ray removes a package after the last job that used it, but never one that none did."""
        self._dashboard.expire_packages([self._names.source])

    def log(self) -> str:
        return redact(self._dashboard.job_log(self.id))

    def reason(self, details: dict[str, Any]) -> str:
        """Completes "The session ended because ..."."""
        if details["status"] == "STOPPED":
            return "its Ray job was stopped"
        # Asking for a log that was on a lost node can take long, and fail.
        message = str(details.get("message") or "")
        if re.search(r"supervisor actor (has )?died|node.* (died|dead)", message, re.IGNORECASE):
            return "its job died with the cluster's head, which was restarted or ran out of memory"
        if reason := self._logged_reason():
            return reason
        last_lines = "\n".join(message.strip().splitlines()[-8:])
        return f"its Ray job ended as {details['status']}: {redact(last_lines).rstrip('.')}"

    def _logged_reason(self) -> str | None:
        with contextlib.suppress(LinkBroken):
            if ending := LoggedEnding.find(self._dashboard.job_log(self.id)):
                return ending.reason
        return None

    def _live_details(self) -> dict[str, Any]:
        details = self.details()
        if details is None:
            raise session_ended("the cluster's head was restarted, and no longer knows its job")
        if has_ended(details):
            raise session_ended(self.reason(details))
        # The job outlasts its last sweep by a moment, in which a handshake would be left behind.
        if reason := self._logged_reason():
            raise session_ended(reason)
        return details

    def _wait_for(self, condition: Callable[[dict[str, Any]], bool], seconds: float) -> bool:
        began = time.monotonic()
        while (details := self.details()) and not condition(details):
            waited = time.monotonic() - began
            if waited > seconds:
                return False
            time.sleep(min(0.05 + waited / 20, 1.0))
        return True
