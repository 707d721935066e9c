"""Starts, finds and stops sessions as jobs on a Ray cluster."""

from __future__ import annotations

import contextlib
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glue_ray_magics.backends.jobs.channel import EXIT_SECONDS, JobChannel
from glue_ray_magics.backends.jobs.job import Job, has_ended
from glue_ray_magics.backends.jobs.provider import Cluster, Provider
from glue_ray_magics.backends.wheels import resolve_wheels
from glue_ray_magics.link import session_calls as calls
from glue_ray_magics.link.calls import Caller, ConnectionCaller
from glue_ray_magics.link.connection import Connection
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


class JobsBackend:
    """The `Backend` for every Ray cluster. Its provider says where a session's cluster is."""

    def __init__(self, settings: Settings, provider: Provider) -> None:
        self._settings = settings
        self._provider = provider
        self.place = provider.place

    def start(self, spec: SessionSpec, listener: Listener) -> Channel:
        with tempfile.TemporaryDirectory() as folder:
            # A mistake in these must show before a cluster is made.
            requirements = resolve_wheels(spec.requirements, self._settings, Path(folder))
            with _faults_as_errors(), self._provider.create(spec, listener) as cluster:
                return self._start_job(cluster, replace(spec, requirements=requirements), listener)

    def attach(self, session_id: str, listener: Listener) -> Channel:
        with _faults_as_errors():
            cluster = self._provider.find(session_id)
            job, details = self._find(cluster, session_id)
            if has_ended(details):
                raise NoSessionError(f"Session {session_id} ended because {job.reason(details)}.")
            # Attaching would take the session from the notebook that is starting it.
            if details["status"] == "PENDING":
                raise NoSessionError("That session is still starting. Try again in a moment.")
            channel = self._channel(cluster, job, listener)
            channel.open()
            channel.join()
            cluster.watch(listener)
        return self._placed(channel, cluster)

    def dial(self, session_id: str) -> Connection:
        return self._find(self._provider.find(session_id), session_id)[0].dial()

    def list_sessions(self) -> list[SessionSummary]:
        with _faults_as_errors():
            return self._provider.list_sessions()

    def stop(self, session_id: str) -> list[str]:
        with _faults_as_errors():
            cluster = self._provider.find(session_id)
            if cluster.ends_with_session:
                last_message = []
                with contextlib.suppress(LinkBroken, GlueRayError):
                    last_message = _ask_to_stop(Job(cluster.dashboard(), session_id))
                cluster.delete()
                return last_message
            job, details = self._find(cluster, session_id)
            return [] if has_ended(details) else _stop_job(job)

    def logs(self, session_id: str) -> str:
        with _faults_as_errors():
            job, details = self._find(self._provider.find(session_id), session_id)
            running = ""
            if not has_ended(details):
                # The agent moves its log to the job's only as it ends.
                with contextlib.suppress(LinkBroken, GlueRayError), _calling(job) as agent:
                    running = calls.LOGS.ask(agent, {})
            return job.log() + running

    def diagnose(self) -> list[Finding]:
        return self._provider.diagnose()

    def _start_job(self, cluster: Cluster, spec: SessionSpec, listener: Listener) -> Channel:
        job = Job(cluster.dashboard(), spec.session_id)
        # Ray keeps an ended job's id too.
        if self._settings["session_id"] and job.details():
            raise id_taken(spec.session_id)
        channel = self._channel(cluster, job, listener)
        opened = False
        try:
            listener.on_progress("Starting the session's job")
            job.submit(spec.tags, ends_cluster=cluster.ends_with_session)
            job.wait_until_running(self._settings["start_timeout"] * 60)
            channel.open()
            opened = True
            sent = _send_files(spec.requirements, channel, listener)
            channel.start(replace(spec, requirements=sent))
        except BaseException as error:
            if cluster.ends_with_session:
                channel.detach()
            else:
                _abandon(job, channel if opened else None)
            if isinstance(error, SessionLostError):
                cause = str(error).partition("\nIts variables are gone")[0]
                raise SessionStartError(f"The session could not start. {cause}") from error
            raise
        return self._placed(channel, cluster)

    def _find(self, cluster: Cluster, session_id: str) -> tuple[Job, dict[str, Any]]:
        job = Job(cluster.dashboard(), session_id)
        if details := job.details():
            return job, details
        raise NoSessionError(
            f"{self.place} has no session {session_id}. If its head was restarted, the session "
            "was lost. %list_sessions shows those that it has."
        )

    def _channel(self, cluster: Cluster, job: Job, listener: Listener) -> JobChannel:
        return JobChannel(cluster, job, listener, self._settings["reconnect_timeout"])

    def _placed(self, channel: JobChannel, cluster: Cluster) -> JobChannel:
        channel.info.place, channel.info.dashboard_url = self.place, cluster.browser_url
        return channel


@contextlib.contextmanager
def _faults_as_errors() -> Iterator[None]:
    """A reply names the error's class, and the providers' own kinds are not public."""
    try:
        yield
    except (LinkBroken, ClusterError) as fault:
        raise ClusterError(str(fault)) from None


def _ask_to_stop(job: Job) -> list[str]:
    with _calling(job) as agent:
        last_message = calls.LAST_MESSAGE.ask(agent, {})
        # An agent may end before its answer has been read.
        with contextlib.suppress(LinkBroken):
            calls.STOP.ask(agent, {})
    return last_message


def _stop_job(job: Job) -> list[str]:
    last_message: list[str] = []
    with contextlib.suppress(LinkBroken, GlueRayError):
        last_message = _ask_to_stop(job)
        if job.wait_until_ended(EXIT_SECONDS):
            return last_message
    job.stop()
    if not job.wait_until_ended(EXIT_SECONDS):
        raise ClusterError(
            f"Ray was asked to stop job {job.id}, and has not yet. "
            "Look at it on the dashboard's Jobs page."
        )
    return last_message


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
            job.wait_until_running(EXIT_SECONDS)
            with _calling(job) as agent:
                calls.STOP.ask(agent, {})
        except (LinkBroken, SessionStartError):
            job.stop()


@contextlib.contextmanager
def _calling(job: Job) -> Iterator[Caller]:
    """For calls that must not take the session over."""
    with contextlib.closing(job.dial()) as connection:
        yield ConnectionCaller(connection)
