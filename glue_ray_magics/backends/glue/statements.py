"""Runs statements on a Glue session, each at most once."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable

from glue_ray_magics.backends.glue import sessions
from glue_ray_magics.backends.glue.api import ATTEMPTS, GlueApi, poll_pause, retry_pause
from glue_ray_magics.backends.glue.faults import AwsError, Outcome
from glue_ray_magics.backends.glue.model import (
    Operation,
    Statement,
    StatementState,
)
from glue_ray_magics.link.errors import ClusterError, NoSessionError, SessionLostError

OPEN_STATES = (StatementState.WAITING, StatementState.RUNNING, StatementState.CANCELLING)

CANCEL_SECONDS = 15.0
CHECK_SESSION_SECONDS = 20.0
# How long a statement may take to show in Glue's list, by how its RunStatement failed.
LISTING_SECONDS = {Outcome.BROKE: 1.5, Outcome.UNKNOWN: 10.0}


class Interrupted(Exception):
    """The user gave up on a statement. The message says whether it may still be running."""


class Statements:
    """One thread at a time runs them. Each method raises SessionLostError if the session ended."""

    def __init__(
        self, api: GlueApi, session_id: str, notice: Callable[[str], None], patience_seconds: float
    ) -> None:
        self._api = api
        self._session_id = session_id
        self._notice = notice
        self._patience_seconds = patience_seconds
        self._last_id = -1
        self._session_seen = time.time()  # the wall clock, which runs on while a laptop sleeps
        self.closed = threading.Event()

    def latest(self) -> Statement | None:
        """The session's newest statement, whoever sent it."""
        newest = max(self._listed(), key=lambda statement: statement["Id"], default=None)
        self._last_id = newest["Id"] if newest else -1
        return newest

    def submit(self, code: str, interrupt: threading.Event) -> int:
        # This also finds out a connection that died while idle, on a call that is safe to repeat.
        self._check_session_if_due()
        failures = 0
        while not interrupt.is_set():
            try:
                answer = self._api.call_once(
                    Operation.RUN_STATEMENT, SessionId=self._session_id, Code=code
                )
                self._last_id = int(answer["Id"])
                return self._last_id
            except AwsError as fault:
                if fault.may_have_acted and self._arrived(code, fault):
                    return self._last_id
                failures += 1
                busy = fault.code == "SessionBusyException"
                if busy and failures == 1:
                    self._notice("The Glue session is busy with another statement. Waiting.")
                if not busy and (fault.outcome is Outcome.REFUSED or failures >= ATTEMPTS):
                    self.check_session()
                    raise
            interrupt.wait(retry_pause(failures))
        raise Interrupted("The cell was not sent.")

    def wait(self, statement_id: int, interrupt: threading.Event) -> Statement:
        """The statement, once it has ended. An interrupt cancels it."""
        began = time.monotonic()
        cancelled_at: float | None = None
        while not self.closed.is_set():
            pause = poll_pause(time.monotonic() - (cancelled_at or began))
            if cancelled_at is not None:
                time.sleep(pause)
            elif interrupt.wait(pause) and not self.closed.is_set():
                self._cancel(statement_id)
                cancelled_at = time.monotonic()
            statement = self._get(statement_id, interrupt)
            if statement["State"] not in OPEN_STATES:
                return statement
            if cancelled_at is not None and time.monotonic() - cancelled_at > CANCEL_SECONDS:
                raise Interrupted("Glue has not ended the cell yet. %stop_session ends everything.")
            self._check_session_if_due()
        raise Interrupted("The notebook let go of the session.")

    def check_session(self) -> None:
        """Raise SessionLostError if Glue says that the session has ended."""
        self._session_seen = time.time()
        try:
            session = sessions.find(self._api, self._session_id)
        except NoSessionError:
            reason = "it was deleted"
        except AwsError:
            return  # the caller's own next call tells the user more
        else:
            if session["Status"] not in sessions.ENDED_STATES:
                return
            reason = sessions.why_ended(session)
        raise SessionLostError(
            f"The Glue session {self._session_id} has ended: {reason}.\n"
            "Its variables are gone. The next cell starts a new session."
        )

    def _check_session_if_due(self) -> None:
        if abs(time.time() - self._session_seen) > CHECK_SESSION_SECONDS:
            self.check_session()

    def _listed(self) -> list[Statement]:
        return list(self._api.statements(self._session_id))

    def _arrived(self, code: str, fault: AwsError) -> bool:
        """Whether Glue took the code in spite of the fault. Raises unless that is certain."""
        began = time.monotonic()
        while True:
            try:
                new = [each for each in self._listed() if each["Id"] > self._last_id]
            except AwsError as second:
                self.check_session()
                raise ClusterError(
                    f"{fault} The cell may be running, so it was not sent again; "
                    f"Glue's list of statements would tell, but cannot be read. {second}"
                ) from second
            if ours := [each["Id"] for each in new if _could_be(each, code)]:
                self._last_id = max(ours)
                return True
            waited = time.monotonic() - began
            if waited >= LISTING_SECONDS[fault.outcome]:
                break
            time.sleep(max(poll_pause(waited), 0.2))
        if fault.outcome is Outcome.UNKNOWN or new:
            raise ClusterError(
                f"{fault} Glue does not list the cell {waited:.0f} seconds later, so it has most "
                "likely not run. It was not sent again, since the first copy could yet arrive. "
                "Run the cell again when you are ready."
            ) from fault
        return False

    def _get(self, statement_id: int, interrupt: threading.Event) -> Statement:
        """The statement's state, waiting out passing faults for up to %reconnect_timeout."""
        began, failures = time.monotonic(), 0
        reconnect_hint = f"The cell may still be running: %reconnect {self._session_id} follows it."
        while True:
            try:
                return self._api.statement(self._session_id, statement_id)
            except AwsError as fault:
                failures += 1
                if fault.outcome is Outcome.REFUSED:
                    self.check_session()
                    raise ClusterError(f"{fault}\n{reconnect_hint}") from fault
                if time.monotonic() - began > self._patience_seconds:
                    raise ClusterError(
                        f"{fault}\nGave up at %reconnect_timeout. {reconnect_hint}"
                    ) from fault
                if failures == ATTEMPTS:
                    self._notice(f"{fault} Still trying; the cell runs on.")
                if interrupt.wait(retry_pause(failures)) and failures >= ATTEMPTS:
                    raise Interrupted(f"Glue is out of reach. {reconnect_hint}") from fault

    def _cancel(self, statement_id: int) -> None:
        try:
            self._api.call(Operation.CANCEL_STATEMENT, SessionId=self._session_id, Id=statement_id)
        except AwsError as fault:
            with contextlib.suppress(AwsError):
                if self._api.statement(self._session_id, statement_id)["State"] not in OPEN_STATES:
                    return  # it ended by itself first
            self.check_session()
            raise Interrupted(f"The cell may still be running. {fault}") from fault


def _could_be(listed: Statement, code: str) -> bool:
    """Nothing promises that Glue's list holds a statement's code whole, or at all."""
    return code.strip().startswith((listed.get("Code") or "").strip())
