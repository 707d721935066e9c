"""The notebook's end of a Glue session: requests become statements, and results messages."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import asdict, dataclass, field

from glue_ray_magics.backends.glue import sessions
from glue_ray_magics.backends.glue.api import GlueApi
from glue_ray_magics.backends.glue.cell_code import ELSEWHERE, to_statement
from glue_ray_magics.backends.glue.create_request import with_owner
from glue_ray_magics.backends.glue.model import (
    Operation,
    Statement,
    StatementState,
)
from glue_ray_magics.backends.glue.results import Failure, Result, read_result
from glue_ray_magics.backends.glue.statements import OPEN_STATES, Interrupted, Statements
from glue_ray_magics.backends.glue.status import session_status
from glue_ray_magics.common.redact import redact
from glue_ray_magics.link.calls import Answer, Method
from glue_ray_magics.link.errors import (
    GlueRayError,
    NoSessionError,
    NotSupportedError,
    SessionLostError,
)
from glue_ray_magics.link.frames import Bytes, Json
from glue_ray_magics.link.messages import Mark, Message, new_header
from glue_ray_magics.link.spec import SessionInfo
from glue_ray_magics.session.backend import Listener

_HURRIED_STOP_SECONDS = 1.8


@dataclass
class _Request:
    """A cell that waits for the channel's thread, or that the thread is running."""

    header: Json
    count: int | None = None
    cell: str = ""
    statement_id: int | None = None  # of one that Glue has already
    interrupt: threading.Event = field(default_factory=threading.Event)


class GlueChannel:
    """The `Channel` of a Glue session. Its own thread runs one statement at a time."""

    has_agent = False

    def __init__(
        self,
        api: GlueApi,
        info: SessionInfo,
        listener: Listener,
        patience_seconds: float,
        timeout: int | None,
    ) -> None:
        """`timeout` is the minutes that this notebook asked of Glue, if it did."""
        self.info = info
        self._timeout = timeout
        self._api = api
        self._listener = listener
        self._statements = Statements(api, info.session_id, self._notice, patience_seconds)
        self._closed = self._statements.closed
        self._requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._newest_request: _Request | None = None
        self._latest_at_attach: Statement | None = None
        threading.Thread(target=self._serve, name="glue-statements", daemon=True).start()

    def join(self) -> None:
        """Learn what the session has run before we attached."""
        self._latest_at_attach = self._statements.latest()

    def send(self, message: Message) -> None:
        count = message.metadata.get(Mark.EXECUTION_COUNT)
        self._enqueue(_Request(message.header, count, message.content()["code"]))

    def interrupt(self) -> None:
        if self._newest_request:
            self._newest_request.interrupt.set()

    def catch_up(self) -> Json | None:
        latest, self._latest_at_attach = self._latest_at_attach, None
        if latest is None:
            return None
        request = _Request(new_header("execute_request"), statement_id=latest["Id"])
        if latest["State"] in OPEN_STATES:
            self._enqueue(request)
            return request.header
        # Glue does not know whether anyone saw this result, so it is shown in case nobody did.
        result = self._outcome(request)
        if result != Result():
            self._notice("The session's last cell gave this:")
            self._publish(request, result)
        return None

    def call(
        self, method: str, arguments: Json | None = None, buffers: Sequence[Bytes] = ()
    ) -> Answer:
        if method == Method.STATUS:
            return Answer(session_status(self._api, self.info, self._timeout))
        if method == Method.TAGS:
            tags = with_owner(self._api, (arguments or {})["tags"])
            arn = self._api.session_arn(self.info.session_id)
            self._api.call(Operation.TAG_RESOURCE, ResourceArn=arn, TagsToAdd=tags)
            self.info.tags |= tags
            return Answer()
        raise NotSupportedError(f"That is not available on Glue. {ELSEWHERE}")

    def stop(self, *, wait: bool) -> list[str]:
        """If this fails the channel stays open, so that stopping can be tried again."""
        with contextlib.suppress(NoSessionError):
            if wait:
                sessions.stop(self._api, self.info.session_id)
            else:
                self._stop_in_a_hurry()
        self.detach()
        return []

    def detach(self) -> None:
        self._closed.set()
        self._requests.put(None)

    def _stop_in_a_hurry(self) -> None:
        stopped: Future[None] = Future()

        def stop() -> None:
            try:
                sessions.stop(self._api, self.info.session_id)
                stopped.set_result(None)
            except GlueRayError as error:
                stopped.set_exception(error)

        self.detach()
        try:
            threading.Thread(target=stop, name="glue-stop", daemon=True).start()
        except RuntimeError:  # Python 3.12 starts no thread once it is exiting
            stop()
        if not wait([stopped], _HURRIED_STOP_SECONDS).done:
            raise sessions.not_stopped(
                self._api, self.info.session_id, "Glue did not agree in time."
            )
        stopped.result()

    def _enqueue(self, request: _Request) -> None:
        self._newest_request = request
        self._requests.put(request)

    def _serve(self) -> None:
        while (request := self._requests.get()) is not None and not self._closed.is_set():
            self._emit(request, "status", {"execution_state": "busy"})
            try:
                result = self._outcome(request)
            except SessionLostError as error:
                if not self._closed.is_set():
                    self._closed.set()
                    self._listener.on_lost(error)
                return
            self._publish(request, result)
            reply: Json = {"status": "ok", "user_expressions": {}, "payload": []}
            if result.failure:
                reply = {"status": "error", **asdict(result.failure)}
            self._emit(request, "execute_reply", reply | {"execution_count": request.count})
            self._emit(request, "status", {"execution_state": "idle"})

    def _outcome(self, request: _Request) -> Result:
        try:
            return self._run(request)
        except SessionLostError:
            raise
        except Interrupted as interrupted:
            return Result(failure=Failure.plain("KeyboardInterrupt", str(interrupted)))
        except GlueRayError as error:
            return Result(failure=Failure.of(error))
        except Exception as error:  # the notebook waits for a reply, whatever went wrong
            reason = redact(f"Glue's answer was not understood ({type(error).__name__}: {error}).")
            return Result(failure=Failure.plain("ClusterError", reason))

    def _run(self, request: _Request) -> Result:
        statement_id = request.statement_id
        if statement_id is None:
            code = to_statement(request.cell, self._notice)
            statement_id = self._statements.submit(code, request.interrupt)
        statement = self._statements.wait(statement_id, request.interrupt)
        result = read_result(statement, self._api.read_object)
        if request.interrupt.is_set():
            finished = "The cell had finished before Glue could cancel it."
            result.failure = Failure.plain("KeyboardInterrupt", "" if result.failure else finished)
        elif result.failure and statement["State"] != StatementState.AVAILABLE:
            self._statements.check_session()  # its end may be the real reason
        return result

    def _publish(self, request: _Request, result: Result) -> None:
        for name, text in (("stdout", result.stdout), ("stderr", result.stderr)):
            if text:
                self._emit(request, "stream", {"name": name, "text": text})
        if result.value and request.count is None:
            self._emit(request, "display_data", {"data": result.value, "metadata": {}})
        elif result.value:
            content = {"data": result.value, "metadata": {}, "execution_count": request.count}
            self._emit(request, "execute_result", content)
        if result.failure:
            self._emit(request, "error", asdict(result.failure))

    def _emit(self, request: _Request, message_type: str, content: Json) -> None:
        if not self._closed.is_set():
            channel = "shell" if message_type == "execute_reply" else "iopub"
            self._listener.on_message(
                Message.create(channel, message_type, content, request.header)
            )

    def _notice(self, text: str) -> None:
        if not self._closed.is_set():
            self._listener.on_notice(text)
