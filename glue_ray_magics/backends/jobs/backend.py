"""Starts, finds and stops sessions as jobs on a Ray cluster."""

from __future__ import annotations

import contextlib
import json
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glue_ray_magics.backends.agent_channel import AgentChannel
from glue_ray_magics.backends.jobs.address import Address
from glue_ray_magics.backends.jobs.dashboard import Dashboard
from glue_ray_magics.backends.jobs.diagnosis import diagnose, require_supported
from glue_ray_magics.backends.jobs.job import SESSION_KEY, TAGS_KEY, Job, has_ended
from glue_ray_magics.backends.wheels import resolve_wheels
from glue_ray_magics.link import session_calls as calls
from glue_ray_magics.link.calls import Caller, ConnectionCaller
from glue_ray_magics.link.errors import (
    ClusterError,
    GlueRayError,
    NoSessionError,
    SessionLostError,
    SessionStartError,
)
from glue_ray_magics.link.frames import LinkBroken
from glue_ray_magics.link.spec import SessionSpec
from glue_ray_magics.session.backend import Channel, Finding, Listener, SessionSummary, id_taken
from glue_ray_magics.transfer.package_files import send_file

if TYPE_CHECKING:
    from glue_ray_magics.settings.settings import Settings

_ACK_SECONDS = 5.0  # each one costs a request, and a spell of quick polling
_EXIT_SECONDS = 30.0
_LISTED_ENDED_SESSIONS = 20


class JobChannel(AgentChannel):
    """The channel to a job's agent. Stopping also waits for Ray to end the job."""

    def __init__(self, job: Job, listener: Listener, minutes: float, session_id: str) -> None:
        super().__init__(
            job.dial,
            listener,
            reconnect_seconds=minutes * 60,
            reconnect_hint=f"When the cluster is in reach again, run %reconnect {session_id}",
            ack_seconds=_ACK_SECONDS,
        )
        self._job = job

    def stop(self, *, wait: bool) -> list[str]:
        last_message = super().stop(wait=wait)
        if wait:
            with contextlib.suppress(LinkBroken):
                self._job.wait_until_ended(_EXIT_SECONDS)
        return last_message


class JobsBackend:
    """The `Backend` for `%cluster URL`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._address = Address.parse(settings["cluster"])
        self._authority = settings["cluster_ca"]
        self.place = self._address.url

    def start(self, spec: SessionSpec, listener: Listener) -> Channel:
        listener.on_progress(f"Reaching {self.place}")
        with self._reach() as dashboard, tempfile.TemporaryDirectory() as folder:
            requirements = resolve_wheels(spec.requirements, self._settings, Path(folder))
            job = Job(dashboard, spec.session_id)
            # Ray keeps an ended job's id too.
            if self._settings["session_id"] and job.details():
                raise id_taken(spec.session_id)
            channel = self._channel(job, listener, spec.session_id)
            opened = False
            try:
                listener.on_progress("Starting the session's job")
                job.submit(spec.tags)
                job.wait_until_running()
                channel.open()
                opened = True
                sent = _send_files(requirements, channel, listener)
                channel.start(replace(spec, requirements=sent))
            except BaseException as error:
                _abandon(job, channel if opened else None)
                if isinstance(error, SessionLostError):
                    cause = str(error).partition("\nIts variables are gone")[0]
                    raise SessionStartError(f"The session could not start. {cause}") from error
                raise
        return self._placed(channel)

    def attach(self, session_id: str, listener: Listener) -> Channel:
        with self._reach() as dashboard:
            job, details = self._find(dashboard, session_id)
            if has_ended(details):
                raise NoSessionError(f"Session {session_id} ended because {job.reason(details)}.")
            # Attaching would take the session from the notebook that is starting it.
            if details["status"] == "PENDING":
                raise NoSessionError("That session is still starting. Try again in a moment.")
            channel = self._channel(job, listener, session_id)
            channel.open()
            channel.join()
        return self._placed(channel)

    def list_sessions(self) -> list[SessionSummary]:
        with self._reach() as dashboard:
            ours = [
                details
                for details in dashboard.jobs()
                if details.get("submission_id") and SESSION_KEY in (details.get("metadata") or {})
            ]
            ours.sort(key=lambda details: details.get("start_time") or 0)
            ended = [details for details in ours if has_ended(details)][-_LISTED_ENDED_SESSIONS:]
            shown = [details for details in ours if not has_ended(details) or details in ended]
            return [_summary(dashboard, details) for details in shown]

    def stop(self, session_id: str) -> list[str]:
        with self._reach() as dashboard:
            job, details = self._find(dashboard, session_id)
            if has_ended(details):
                return []
            last_message: list[str] = []
            try:
                with _calling(job) as agent:
                    last_message = calls.LAST_MESSAGE.ask(agent, {})
                    calls.STOP.ask(agent, {})
                stopped = job.wait_until_ended(_EXIT_SECONDS)
            except (LinkBroken, GlueRayError):
                stopped = False
            if not stopped:
                job.stop()
                if not job.wait_until_ended(_EXIT_SECONDS):
                    raise ClusterError(
                        f"Ray was asked to stop job {job.id}, and has not yet. "
                        "Look at it on the dashboard's Jobs page."
                    )
            return last_message

    def logs(self, session_id: str) -> str:
        with self._reach() as dashboard:
            job, details = self._find(dashboard, session_id)
            running = ""
            if not has_ended(details):
                # The agent moves its log to the job's only as it ends.
                with contextlib.suppress(LinkBroken, GlueRayError), _calling(job) as agent:
                    running = calls.LOGS.ask(agent, {})
            return job.log() + running

    def diagnose(self) -> list[Finding]:
        return diagnose(self._address, self._authority)

    @contextlib.contextmanager
    def _reach(self) -> Iterator[Dashboard]:
        try:
            dashboard = Dashboard(self._address, self._authority)
            require_supported(dashboard.ray_version())
            yield dashboard
        except LinkBroken as fault:
            raise ClusterError(str(fault)) from None

    def _find(self, dashboard: Dashboard, session_id: str) -> tuple[Job, dict[str, Any]]:
        job = Job(dashboard, session_id)
        if details := job.details():
            return job, details
        raise NoSessionError(
            f"{self.place} has no session {session_id}. If its head was restarted, the session "
            "was lost. %list_sessions shows those that it has."
        )

    def _channel(self, job: Job, listener: Listener, session_id: str) -> JobChannel:
        return JobChannel(job, listener, self._settings["reconnect_timeout"], session_id)

    def _placed(self, channel: JobChannel) -> JobChannel:
        channel.info.place = channel.info.dashboard_url = self.place
        return channel


def _send_files(requirements: list[str], channel: Channel, listener: Listener) -> list[str]:
    def put_part(digest: str, number: int, part: bytes) -> None:
        listener.on_progress("Sending package files to the cluster")
        calls.PACKAGE_PART.ask_with_buffers(channel, {"digest": digest, "number": number}, [part])

    return [send_file(requirement, put_part) for requirement in requirements]


def _abandon(job: Job, channel: JobChannel | None) -> None:
    """If the cluster is out of reach or this process exits, the agent's time limits end it."""
    if channel:
        channel.stop(wait=False)
    else:
        threading.Thread(target=_stop_once_started, args=[job], daemon=True).start()


def _stop_once_started(job: Job) -> None:
    """Ray ignores a request to stop a job that it has only just accepted."""
    with contextlib.suppress(LinkBroken, GlueRayError):
        if not job.details():
            job.forget_source()
            return
        try:
            job.wait_until_running(_EXIT_SECONDS)
            with _calling(job) as agent:
                calls.STOP.ask(agent, {})
        except (LinkBroken, SessionStartError):
            job.stop()


@contextlib.contextmanager
def _calling(job: Job) -> Iterator[Caller]:
    """For calls that must not take the session over."""
    with contextlib.closing(job.dial()) as connection:
        yield ConnectionCaller(connection)


def _summary(dashboard: Dashboard, details: dict[str, Any]) -> SessionSummary:
    session_id, status = details["metadata"][SESSION_KEY], details["status"]
    try:
        tags = {str(k): str(v) for k, v in json.loads(details["metadata"][TAGS_KEY]).items()}
    except (KeyError, ValueError, AttributeError):
        tags = {}
    ended = has_ended(details)
    return SessionSummary(
        session_id,
        state={"PENDING": "STARTING", "SUCCEEDED": "STOPPED"}.get(status, status),
        created=(details.get("start_time") or 0) / 1000,
        tags=tags,
        ended=ended,
        reason=Job(dashboard, session_id).reason(details) if ended else "",
    )
