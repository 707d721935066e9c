"""The Glue back end."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import cached_property
from typing import cast

from glue_ray_magics.backends.glue import create_request, sessions
from glue_ray_magics.backends.glue.api import GlueApi
from glue_ray_magics.backends.glue.channel import GlueChannel
from glue_ray_magics.backends.glue.faults import AwsError
from glue_ray_magics.backends.glue.model import (
    GlueSession,
    Operation,
    SessionState,
)
from glue_ray_magics.backends.glue.status import session_info, session_summary
from glue_ray_magics.link.connection import Connection
from glue_ray_magics.link.errors import GlueRayError, NoSessionError, NotSupportedError
from glue_ray_magics.link.spec import SessionInfo, SessionSpec
from glue_ray_magics.session.backend import Finding, Listener, SessionSummary, id_taken
from glue_ray_magics.settings.settings import Settings

_NO_AGENT = (
    "On Glue, a cell's output comes when it ends, and there is no completion, widgets, "
    "%%distributed or transfer of values and files."
)


class GlueBackend:
    """The `Backend` for `%cluster glue`. It reaches AWS only when it is first asked something."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.place = f"AWS Glue ({settings['region'] or 'no region'})"

    @cached_property
    def _api(self) -> GlueApi:
        return GlueApi(self._settings)

    def start(self, spec: SessionSpec, listener: Listener) -> GlueChannel:
        request = create_request.settings_request(self._settings, spec)
        listener.on_progress("Checking the AWS credentials")
        request |= create_request.caller_fields(self._settings, self._api, spec.tags)
        if self._settings["session_id"]:
            self._refuse_taken_id(spec.session_id)
        with sessions.started(self._api, request, listener.on_progress) as session:
            # Glue's description may leave out what it was asked for.
            info = session_info(cast(GlueSession, {**request, **session}), self.place)
            info.tags, info.notes = request["Tags"], [_NO_AGENT]
            if ignored := create_request.ignored_settings(self._settings):
                info.notes.append(f"No effect on Glue for Ray: {', '.join(ignored)}.")
            return self._channel(info, listener, request.get("Timeout"))

    def attach(self, session_id: str, listener: Listener) -> GlueChannel:
        session = sessions.find(self._api, session_id)
        if not _runs_ray(session):
            raise NoSessionError(f"{session_id} is a Spark session, and this kernel runs Ray.")
        if session["Status"] in sessions.ENDED_STATES:
            raise NoSessionError(
                f"The Glue session {session_id} has ended: {sessions.why_ended(session)}."
            )
        if session["Status"] == SessionState.PROVISIONING:
            listener.on_progress("Waiting for Glue to provision the workers")
            session = sessions.wait_until_ready(self._api, session_id)
        channel = self._channel(session_info(session, self.place), listener)
        try:
            channel.join()
        except BaseException:
            channel.detach()
            raise
        return channel

    def dial(self, session_id: str) -> Connection:
        raise NotSupportedError(
            "That needs our agent, which Glue cannot run. %reconnect shows the last cell's output."
        )

    def list_sessions(self) -> list[SessionSummary]:
        listed = self._api.sessions()
        return [session_summary(session) for session in listed if _runs_ray(session)]

    def stop(self, session_id: str) -> list[str]:
        sessions.stop(self._api, session_id)
        return []

    def logs(self, session_id: str) -> str:
        summary = session_summary(sessions.find(self._api, session_id))
        state = f"has ended: {summary.reason}" if summary.ended else f"is {summary.state}"
        return (
            f"The session {state}.\n"
            f"Glue's API offers no logs. Look in CloudWatch Logs, in {self._api.region}.\n"
        )

    def diagnose(self) -> list[Finding]:
        def settings() -> str:
            request = create_request.settings_request(self._settings, self._settings.to_spec([]))
            return f"valid for Ray on Glue {request['GlueVersion']}"

        def glue() -> str:
            self._api.call(Operation.LIST_SESSIONS, MaxResults=1)
            return "answers; only starting a session shows whether this account may use Ray"

        findings = [_check("Settings", settings), _check("AWS region", lambda: self._api.region)]
        if findings[-1].ok:
            findings.append(_check("AWS credentials", lambda: str(self._api.identity["Arn"])))
        if findings[-1].ok:
            findings += [
                _check("Role", lambda: create_request.runtime_role(self._settings, self._api)),
                _check("Glue", glue),
            ]
        return findings

    def _channel(
        self, info: SessionInfo, listener: Listener, timeout: int | None = None
    ) -> GlueChannel:
        patience_seconds = 60 * self._settings["reconnect_timeout"]
        return GlueChannel(self._api, info, listener, patience_seconds, timeout)

    def _refuse_taken_id(self, session_id: str) -> None:
        """After a lost reply, a session with this id is taken as ours, so there must be none."""
        with contextlib.suppress(AwsError):
            self._api.describe(session_id)
            raise id_taken(session_id)


def _runs_ray(session: GlueSession) -> bool:
    name = (session.get("Command") or {}).get("Name", create_request.RAY_COMMAND)
    return bool(name == create_request.RAY_COMMAND)


def _check(name: str, probe: Callable[[], str]) -> Finding:
    try:
        return Finding(name, True, probe())
    except GlueRayError as error:
        return Finding(name, False, str(error))
