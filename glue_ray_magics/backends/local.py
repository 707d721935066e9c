"""Sessions on an embedded Ray cluster, on this machine."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import glue_ray_magics
from glue_ray_magics.backends.agent_channel import AgentChannel, session_ended
from glue_ray_magics.backends.wheels import resolve_wheels
from glue_ray_magics.common import local_sessions
from glue_ray_magics.common.local_sessions import (
    AGENT_SOCKET,
    Record,
    RecordState,
    load_record,
    load_records,
)
from glue_ray_magics.common.session_log import SessionLog
from glue_ray_magics.link.calls import (
    Answer,
    KernelCaller,
    SocketCaller,
)
from glue_ray_magics.link.connection import Connection, SocketConnection
from glue_ray_magics.link.errors import (
    ClusterError,
    NoSessionError,
    SessionStartError,
)
from glue_ray_magics.link.frames import Bytes, Json, LinkBroken
from glue_ray_magics.link.session_calls import ADOPT, AGENT_METHODS, STOP
from glue_ray_magics.link.spec import SessionSpec
from glue_ray_magics.session.backend import Channel, Finding, Listener, SessionSummary, id_taken
from glue_ray_magics.settings.settings import Settings
from glue_ray_magics.settings.table import Scope

_END_SECONDS = 20.0
_NO_RAY = "Install it with `pip install 'ray[default,data,train,tune]'`, or use %cluster URL."


class LocalChannel(AgentChannel):
    """The channel to an embedded session's agent, over its Unix socket."""

    def __init__(self, record: Record, listener: Listener) -> None:
        self._record = record
        reconnect_hint = "Come back to it with %reconnect and its id."
        super().__init__(
            self._dial,
            listener,
            reconnect_seconds=10,
            reconnect_hint=reconnect_hint,
            ack_seconds=0.05,
        )

    def call(
        self, method: str, arguments: Json | None = None, buffers: Sequence[Bytes] = ()
    ) -> Answer:
        if method in AGENT_METHODS:
            return super().call(method, arguments, buffers)
        # Going round the agent halves the copies that a transfer makes.
        return KernelCaller(Path(self._record.folder)).call(method, arguments, buffers)

    def stop(self, *, wait: bool) -> list[str]:
        last_message = super().stop(wait=wait)
        if wait:
            _wait_until_gone(self._record)
        return last_message

    def _dial(self) -> Connection:
        try:
            return SocketConnection.dial(Path(self._record.folder, AGENT_SOCKET))
        except LinkBroken:
            latest = load_record(self._record.key) or self._record
            if latest.ended or not latest.is_running():
                raise session_ended(latest.reason or "its agent was killed") from None
            raise


class LocalBackend:
    """The `Backend` for `%cluster local`, which is the default."""

    place = local_sessions.PLACE

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def start(self, spec: SessionSpec, listener: Listener) -> Channel:
        if not _ray_version():
            raise SessionStartError(f"A session on this machine needs Ray. {_NO_RAY}")
        if self._settings["session_id"] and any(
            each.session_id == spec.session_id and not each.ended for each in self.list_sessions()
        ):
            raise id_taken(spec.session_id)
        try:
            key = secrets.token_hex(4)
            folder = local_sessions.short_temporary_folder() / (local_sessions.FOLDER_PREFIX + key)
            record = Record(key, str(folder), time.time())
            launcher = self._spawn(record)
        except OSError as error:
            raise SessionStartError(f"The session could not start: {error}.") from error
        channel = LocalChannel(record, listener)
        try:
            _wait_for_agent(launcher)
            channel.open()
            requirements = resolve_wheels(spec.requirements, self._settings, folder / "wheels")
            channel.start(replace(spec, requirements=requirements))
        except BaseException:
            channel.detach()
            _abandon(launcher, record)
            raise
        return channel

    def attach(self, session_id: str, listener: Listener) -> Channel:
        channel = LocalChannel(_find(session_id), listener)
        channel.open()
        channel.join()
        ADOPT.ask(channel, {"pid": os.getpid()})
        return channel

    def dial(self, session_id: str) -> Connection:
        return SocketConnection.dial(Path(_find(session_id).folder, AGENT_SOCKET))

    def list_sessions(self) -> list[SessionSummary]:
        return [_summarize(record) for record in load_records() if record.session_id]

    def stop(self, session_id: str) -> list[str]:
        _stop(_find(session_id))
        return []

    def logs(self, session_id: str) -> str:
        return SessionLog(_find(session_id).log_folder).read()

    def diagnose(self) -> list[Finding]:
        version = _ray_version()
        findings = [Finding("Ray", bool(version), version or f"not installed. {_NO_RAY}")]
        for check, find in (
            ("Temporary folder", local_sessions.short_temporary_folder),
            ("Records and logs", local_sessions.records_folder),
        ):
            try:
                free = shutil.disk_usage(folder := find()).free / 2**30
                advice = "" if free >= 1 else "; make room for at least 1 GiB"
                findings.append(
                    Finding(check, not advice, f"{folder}, {free:.1f} GiB free{advice}")
                )
            except OSError as error:
                findings.append(Finding(check, False, f"{error}; set TMPDIR to a writable folder"))
        return findings

    def _spawn(self, record: Record) -> subprocess.Popen[bytes]:
        variables = {**os.environ, local_sessions.MARKER: record.folder}
        if "%profile" in self._settings.given_in(Scope.AWS_ACCESS):
            # Keys in the environment would go before the profile.
            for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
                variables.pop(name, None)
        if self._settings.is_set("profile"):
            variables["AWS_PROFILE"] = self._settings["profile"]
        if self._settings.is_set("region"):
            variables["AWS_REGION"] = variables["AWS_DEFAULT_REGION"] = self._settings["region"]
        return subprocess.Popen(
            [
                *(sys.executable, "-m", "glue_ray_magics.cluster.embedded.main"),
                *(record.key, os.getcwd(), str(os.getpid())),
            ],
            env=variables,
            # From here it finds this very package, and none of the user's modules.
            cwd=Path(glue_ray_magics.__file__).parent.parent,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )


def _ray_version() -> str | None:
    try:
        return importlib.metadata.version("ray")
    except importlib.metadata.PackageNotFoundError:
        return None


def _wait_for_agent(launcher: subprocess.Popen[bytes]) -> None:
    """The agent closes its standard error once it listens, or else writes there why not."""
    errors = launcher.communicate()[1].decode(errors="replace").strip()
    if "Traceback" in errors:
        raise SessionStartError(
            f"The session's agent could not start: {errors.splitlines()[-1]}\n"
            "`glue-ray doctor` checks what a session needs."
        )


def _abandon(launcher: subprocess.Popen[bytes], record: Record) -> None:
    """Undo a start. The launcher exits once it has forked the reaper, so that may be running."""
    assert launcher.stderr
    launcher.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired, ClusterError):
        if not launcher.stderr.closed:
            launcher.communicate(timeout=_END_SECONDS)
        _stop(record)


def _stop(record: Record) -> None:
    # An agent that does not answer has ended already, or fails the wait below.
    with contextlib.suppress(LinkBroken):
        STOP.ask(SocketCaller(Path(record.folder, AGENT_SOCKET)), {})
    _wait_until_gone(record)


def _find(session_id: str) -> Record:
    for record in reversed(load_records()):
        if record.session_id == session_id:
            return record
    raise NoSessionError(f"This machine has no session {session_id}. %list_sessions lists them.")


def _summarize(record: Record) -> SessionSummary:
    state, reason = record.state, record.reason
    if not record.ended and not record.is_running():
        state, reason = RecordState.FAILED.value, "its agent was killed"
    ended = state in (RecordState.STOPPED, RecordState.FAILED)
    return SessionSummary(record.session_id, state, record.created, record.tags, ended, reason)


def _wait_until_gone(record: Record) -> None:
    deadline = time.monotonic() + _END_SECONDS
    while record.is_running():
        if time.monotonic() > deadline:
            raise ClusterError(
                f"The session in {record.folder} has not stopped. See %session_logs."
            )
        time.sleep(0.02)
