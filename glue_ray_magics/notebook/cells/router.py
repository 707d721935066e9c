"""Runs each cell's parts where they belong: in the notebook kernel, or on the session.

It stands in for the kernel's `do_execute`. So a remote cell skips IPython here, its reply comes
back whole, and a local one runs exactly as it would without us.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from glue_ray_magics.common.redact import redact
from glue_ray_magics.link.errors import GlueRayError, SessionLostError, error_content
from glue_ray_magics.link.messages import Mark
from glue_ray_magics.notebook.cells.cell_reader import Code, MagicCall, Part, Where, may_have_magics
from glue_ray_magics.notebook.cells.literal_cells import LocalCopies
from glue_ray_magics.notebook.cells.run_files import (
    LEAVE_FILES,
    RunFiles,
    enter_files,
    without_value,
)
from glue_ray_magics.notebook.controller import Controller
from glue_ray_magics.notebook.departure import Departure
from glue_ray_magics.notebook.kernel_hooks import EXECUTE_PARAMETERS, KernelHooks, settled
from glue_ray_magics.notebook.magics.setting_magics import refuse_unknown
from glue_ray_magics.notebook.relay import Relay
from glue_ray_magics.session.session import Session

Reply = dict[str, Any]

_RELOAD = re.compile(r"(#\n)*%(re)?load_ext glue_ray_magics")
_LARGE_CELL = 50_000  # characters


class RemoteFailure(GlueRayError):
    """A cell failed on the session, and its error has been shown."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(f"{reply.get('ename')}: {reply.get('evalue')}")
        self.reply = reply


@dataclass
class _Cell:
    """The request that is being run, which all of its parts share."""

    execute_here: Callable[..., Any]
    options: dict[str, Any]
    count: int
    is_users: bool  # rather than an editor's own request
    is_recorded: bool = False
    payload: list[Any] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # those that `%run` is in, outermost first


class Router:
    """ipykernel calls its `do_execute` for each cell."""

    def __init__(
        self,
        hooks: KernelHooks,
        controller: Controller,
        relay: Relay,
        departure: Departure,
        line_magics: Mapping[str, Callable[[str], None]],
        cell_magics: Mapping[str, Callable[[str, str], None]],
    ) -> None:
        self._hooks = hooks
        self._shell = hooks.kernel.shell
        self._controller = controller
        self._relay = relay
        self._line_magics = line_magics
        self._cell_magics = cell_magics
        self._departure = departure
        self._copies = LocalCopies(self._shell)
        self.files = RunFiles(controller, line_magics, cell_magics)
        self.has_routed = self.is_unloaded = False

    async def do_execute(
        self, execute_here: Callable[..., Any], *by_place: object, **options: Any
    ) -> Reply:
        self.has_routed = True
        options.update(zip(EXECUTE_PARAMETERS, by_place))
        code = options["code"]
        # Editors keep their own requests out of the history; Voilà does that with all cells.
        in_history = options.get("store_history", True) or "VOILA_REQUEST_URL" in os.environ
        is_users = in_history and not options["silent"]
        cell = _Cell(execute_here, options, self._shell.execution_count, is_users)
        if is_users:
            self._relay.begin_cell()
        try:
            reply = await self._run_parts(self._read(code, cell), cell, last=True)
        except RemoteFailure as failure:
            reply = failure.reply
        except (Exception, KeyboardInterrupt) as error:
            reply = self._show_error(error)
            self._forget_if_lost(error)
        if is_users and code.strip():
            self._record(cell)
        count = self._shell.execution_count - 1
        return {"user_expressions": {}, **reply, "payload": cell.payload, "execution_count": count}

    def _read(self, code: str, cell: _Cell) -> list[Part]:
        goes_at_once = self._controller.cells_on_session and self._controller.running()
        if len(code) > _LARGE_CELL and goes_at_once and not may_have_magics(code):
            if cell.is_users:
                self._copies.put_off(code)
            return [Code(code, Where.SESSION)]
        parts = self.files.read_cell(code)
        if not self._controller.cells_on_session and not any(map(self._is_ours, parts)):
            return [Code(code, Where.LOCAL)]
        if not parts and not cell.files and cell.options.get("user_expressions"):
            cell.is_users = False
            return [Code("", Where.SESSION)]
        return parts

    def _is_ours(self, part: Part) -> bool:
        if isinstance(part, Code):
            return part.where is Where.LOCAL
        if part.is_run or part.name in self._line_magics or part.name in self._cell_magics:
            return True
        # What looks like a slip, or like Spark's, may be another extension's magic.
        return not self._shell.find_magic(part.name, "line" if part.body is None else "cell")

    async def _run_parts(self, parts: list[Part], cell: _Cell, last: bool) -> Reply:
        reply: Reply = {"status": "ok"}
        for index, part in enumerate(parts):
            reply = await self._run(part, cell, last and index == len(parts) - 1)
            cell.payload += reply.pop("payload", [])
            if reply["status"] != "ok":
                break
        return reply

    async def _run(self, part: Part, cell: _Cell, last: bool) -> Reply:
        if self.is_unloaded:
            raise GlueRayError("This cell has unloaded the extension. Move the rest to the next.")
        if self._departure.has_begun:
            raise GlueRayError("The kernel is shutting down.")
        if isinstance(part, MagicCall):
            if part.argument or part.body:
                self._copies.catch_up()
            if part.is_run:
                return await self._run_file(part.argument, cell, last)
            self._call_magic(part)
            return {"status": "ok"}
        if _RELOAD.fullmatch(part.source):
            # Reloading would end the session, and forget the settings.
            return {"status": "ok"}
        controller = self._controller
        if not cell.is_users:
            if part.where is not Where.LOCAL and (session := controller.interactive()):
                return self._run_there(session, part.source, cell, last)
            return await self._run_here(part.source, cell, last)
        can_wait = part.where is not Where.SESSION and not controller.session
        if part.where is Where.LOCAL or can_wait or not controller.cells_on_session:
            reply = await self._run_here(part.source, cell, last)
            if part.where is Where.BOTH and reply["status"] == "ok" and controller.cells_on_session:
                controller.defer(part.source)
            return reply
        if part.where is Where.BOTH:
            self._copies.run(part.source)
        return self._run_there(controller.ready(), part.source, cell, last)

    async def _run_file(self, argument: str, cell: _Cell, last: bool) -> Reply:
        # Again, since the parts above may have changed what the argument names.
        file = self.files.find(argument)
        if not file:
            return await self._run(Code(f"%run {argument}", Where.SESSION), cell, last)
        cell.files.append(file.name)
        try:
            for text in file.cells:
                reply = await self._run_parts(self._read(text, cell), cell, last=False)
                if reply["status"] != "ok":
                    return reply
        finally:
            cell.files.pop()
        return {"status": "ok"}

    def _call_magic(self, call: MagicCall) -> None:
        try:
            if call.body is None and call.name in self._line_magics:
                self._line_magics[call.name](call.argument)
            elif call.body is not None and call.name in self._cell_magics:
                self._cell_magics[call.name](call.argument, call.body)
            else:
                refuse_unknown(call.name, has_body=call.body is not None)
        finally:
            # What comes from the session does not pass through these.
            sys.stdout.flush()
            sys.stderr.flush()

    async def _run_here(self, source: str, cell: _Cell, last: bool) -> Reply:
        self._copies.catch_up()
        options = {**cell.options, "code": without_value(source) if cell.files else source}
        options["store_history"] = cell.is_users and not cell.is_recorded
        if not last:
            options["user_expressions"] = {}
        cell.is_recorded = cell.is_recorded or cell.is_users
        with _inside(cell.files, self._shell.ex):
            reply: Reply = await settled(cell.execute_here(**options))
        if not last:
            sys.stdout.flush()
        return reply

    def _run_there(self, session: Session, source: str, cell: _Cell, last: bool) -> Reply:
        request = self._hooks.current_request()
        files = cell.files if session.channel.has_agent else []
        source = without_value(source) if files else source
        # The notebook kernel aborts the queued cells after an error. The session must not as well.
        content = {**request["content"], "code": source, "stop_on_error": False}
        if not last:
            content["user_expressions"] = {}
        count = {Mark.EXECUTION_COUNT.value: cell.count} if cell.is_users else {}
        with _inside(files, lambda code: session.request(self._relay.muted_cell(code))):
            answer = session.request(self._relay.outgoing(request, content, **count))
        assert answer
        if answer.metadata.get(Mark.KERNEL_RESTARTED):
            self._controller.on_kernel_restart(session)
        reply = answer.content()
        if any(each.get("source") == "ask_exit" for each in reply.get("payload", [])):
            self._shell.exit_now = True
        return reply

    def _forget_if_lost(self, error: BaseException) -> None:
        """Once a cell has told of the loss, the next one starts a new session."""
        session = self._controller.session
        if session and session.loss and isinstance(error, (SessionLostError, type(session.loss))):
            self._controller.forget()

    def _show_error(self, error: BaseException) -> Reply:
        content = error_content(error)
        if isinstance(error, GlueRayError):
            content["traceback"] = error._render_traceback_()
        elif not isinstance(error, KeyboardInterrupt):
            content["traceback"] = self._shell.InteractiveTB.structured_traceback(*sys.exc_info())
        self._hooks.publish("error", content, self._hooks.current_header())
        return {"status": "error", **content}

    def _record(self, cell: _Cell) -> None:
        """Count the cell and keep it in the history, as IPython does with those it runs."""
        code = cell.options["code"]
        if not cell.is_recorded:
            # The history is a file, and these may hold credentials.
            private = any(magic in code for magic in ("%%assume_role", "%%configure", "%%tags"))
            # Masking a large cell would take longer than running it.
            kept = "" if private or len(code) > _LARGE_CELL else redact(code)
            with contextlib.suppress(Exception):
                self._shell.history_manager.store_inputs(cell.count, kept)
        self._shell.execution_count = cell.count + 1


@contextlib.contextmanager
def _inside(files: list[str], run: Callable[[str], object]) -> Iterator[None]:
    """Give one kernel, for the block, the surroundings that `%run` gives the code of a file."""
    if files:
        run(enter_files(files))
    try:
        yield
    finally:
        if files:
            with contextlib.suppress(GlueRayError):  # the block has told of a lost session
                run(LEAVE_FILES)
