"""Creates, awaits and stops Glue sessions. One that is left running is billed."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from glue_ray_magics.backends.glue.api import GlueApi, poll_pause, with_retries
from glue_ray_magics.backends.glue.faults import AwsError, Outcome
from glue_ray_magics.backends.glue.model import (
    GlueSession,
    Operation,
    SessionState,
)
from glue_ray_magics.common.redact import redact
from glue_ray_magics.link.errors import ClusterError, NoSessionError, SessionStartError
from glue_ray_magics.link.frames import Json
from glue_ray_magics.session.backend import id_taken

ENDED_STATES = (
    SessionState.FAILED,
    SessionState.TIMEOUT,
    SessionState.STOPPING,
    SessionState.STOPPED,
)

START_SECONDS = 20 * 60.0
STOP_SECONDS = 30.0
LATE_ARRIVAL_SECONDS = 3.0
_TAKEN = ("AlreadyExistsException", "IdempotentParameterMismatchException")


@contextlib.contextmanager
def started(api: GlueApi, request: Json, progress: Callable[[str], None]) -> Iterator[GlueSession]:
    """A new session, ready for statements. Any exception, also in the block, stops it."""
    session_id = request["Id"]
    may_exist = confirmed = False

    def create() -> None:
        nonlocal may_exist
        earlier_may_have_acted, may_exist = may_exist, True
        try:
            api.call_once(Operation.CREATE_SESSION, **request)
        except AwsError as fault:
            may_exist = earlier_may_have_acted or fault.may_have_acted
            if fault.code not in _TAKEN:
                raise
            if not earlier_may_have_acted:
                raise id_taken(session_id) from fault

    try:
        progress(f"Creating a Glue session in {api.region}")
        with_retries(create)
        confirmed = True
        progress("Waiting for Glue to provision the workers")
        api.client("s3")  # slow to make, and the first result will need it
        yield wait_until_ready(api, session_id)
    except BaseException as error:
        if may_exist:
            _abandon(api, session_id, error, confirmed=confirmed)
        raise


def find(api: GlueApi, session_id: str) -> GlueSession:
    try:
        return api.describe(session_id)
    except AwsError as fault:
        if fault.code != "EntityNotFoundException":
            raise
        raise NoSessionError(
            f"Glue has no session {session_id} in {api.region}. %list_sessions shows those it has."
        ) from fault


def wait_until_ready(api: GlueApi, session_id: str) -> GlueSession:
    began = time.monotonic()
    while (waited := time.monotonic() - began) < START_SECONDS:
        try:
            session = api.describe(session_id)
        except AwsError as fault:
            too_new = fault.code == "EntityNotFoundException" and waited < LATE_ARRIVAL_SECONDS
            if not too_new and (fault.outcome is Outcome.REFUSED):
                raise
        else:
            if session["Status"] in ENDED_STATES:
                raise SessionStartError(
                    f"The Glue session {session_id} did not start: {why_ended(session)}."
                )
            if session["Status"] != SessionState.PROVISIONING:
                return session
        time.sleep(poll_pause(waited))
    raise SessionStartError(
        f"The Glue session {session_id} was not ready after {START_SECONDS / 60:.0f} minutes. "
        "Try again, or with a smaller %number_of_workers."
    )


def why_ended(session: GlueSession) -> str:
    words: dict[str, str] = {
        SessionState.FAILED: "it failed",
        SessionState.TIMEOUT: "it timed out (see %idle_timeout and %timeout)",
    }
    what = words.get(session["Status"], "it was stopped")
    said = redact(session.get("ErrorMessage") or "").rstrip(". \n")
    return f"{what}. AWS said: {said}" if said else what


def stop(api: GlueApi, session_id: str) -> None:
    """Return once Glue has agreed to end the session, or if it has ended. Raises NoSessionError."""
    deadline = time.monotonic() + STOP_SECONDS
    while True:
        try:
            api.call(Operation.STOP_SESSION, Id=session_id)
        except AwsError as fault:
            if _has_ended(api, session_id, fault):
                return
            if fault.code != "IllegalSessionStateException" or time.monotonic() > deadline:
                raise not_stopped(api, session_id, str(fault)) from fault
            with contextlib.suppress(AwsError):  # still provisioning; deleting ends it too
                api.call_once(Operation.DELETE_SESSION, Id=session_id)
                return
            time.sleep(1.0)
        else:
            return


def not_stopped(api: GlueApi, session_id: str, reason: str) -> ClusterError:
    return ClusterError(
        f"The Glue session {session_id} could not be stopped. {reason}\n"
        "It is billed until its idle timeout. Try %stop_session again, or run "
        f"`aws glue stop-session --region {api.region} --id {session_id}`."
    )


def _has_ended(api: GlueApi, session_id: str, refusal: AwsError) -> bool:
    if refusal.outcome is Outcome.NOT_TAKEN:
        return False
    try:
        return find(api, session_id)["Status"] in ENDED_STATES
    except AwsError:
        return False


def _abandon(api: GlueApi, session_id: str, cause: BaseException, *, confirmed: bool) -> None:
    # A CreateSession whose answer never came may take effect a moment from now.
    deadline = time.monotonic() + (0 if confirmed else LATE_ARRIVAL_SECONDS)
    interrupts = 0
    while True:
        try:
            return stop(api, session_id)
        except KeyboardInterrupt:
            interrupts += 1
            if interrupts > 2:  # people press the button twice; this many is meant
                raise not_stopped(api, session_id, "Stopping was interrupted.") from None
        except NoSessionError:
            if time.monotonic() >= deadline:
                return None
            time.sleep(0.25)
        except ClusterError as failure:
            reason = str(cause) or "The session's start was interrupted."
            raise SessionStartError(f"{reason}\n{failure}") from cause
