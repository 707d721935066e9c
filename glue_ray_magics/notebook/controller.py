"""The notebook's one current session: when it starts, and what follows its end."""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import TYPE_CHECKING, Any

from glue_ray_magics.backends import backend_for
from glue_ray_magics.link.calls import Caller
from glue_ray_magics.link.errors import (
    GlueRayError,
    NoSessionError,
    NotSupportedError,
    OutOfReachError,
    SettingError,
)
from glue_ray_magics.link.messages import Message
from glue_ray_magics.link.session_calls import KEEP, TAGS
from glue_ray_magics.notebook.files.working_dir import SessionFiles
from glue_ray_magics.notebook.relay import Relay
from glue_ray_magics.notebook.start_display import StartDisplay, summary
from glue_ray_magics.session.backend import Backend
from glue_ray_magics.session.session import Session, find_session
from glue_ray_magics.session.states import State
from glue_ray_magics.settings.settings import Settings
from glue_ray_magics.settings.table import SETTINGS

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


class Controller:
    """Holds the settings and the session. The router and the magics get both from it."""

    def __init__(self, shell: InteractiveShell, relay: Relay, *, cells_on_session: bool) -> None:
        self.settings = Settings()
        self.cells_on_session = cells_on_session
        self.magic_labels: list[str] = []
        self.session: Session | None = None
        # The session that ran last, so that its logs can be read after it has ended.
        self.previous: tuple[Backend, str] | None = None
        self.previous_out_of_reach = False
        self.is_starting = False  # read by other threads, when the kernel must leave
        self._shell = shell
        self._relay = relay
        self._deferred_cells: list[str] = []
        self._files: SessionFiles | None = None
        self._began_with: dict[str, Any] = {}
        self._starting = threading.RLock()

    @property
    def namespace(self) -> dict[str, Any]:
        namespace: dict[str, Any] = self._shell.user_ns
        return namespace

    def running(self) -> Session | None:
        return self.session if self.session and self.session.state is State.READY else None

    def interactive(self) -> Session | None:
        """The running session, if cells go to it and it speaks all of Jupyter's protocol."""
        session = self.running()
        return session if session and self.cells_on_session and session.channel.has_agent else None

    def ready(self) -> Session:
        """The session to run a cell on, started if need be."""
        with self._starting:
            self.raise_if_lost()
            session = self.running()
            self.is_starting = not session
            try:
                session = session or self._start()
            finally:
                self.is_starting = False
        self._refuse_wrong_place(session)
        for text in self._files.before_cell() if self._files else ():
            self._relay.notice(text)
        while self._deferred_cells:
            self._run_quietly(session, self._deferred_cells.pop(0))
        return session

    def caller(self) -> Caller:
        if self.settings["cluster"] == "glue":
            raise NotSupportedError("Transfers need our agent, which Glue cannot run. Use S3.")
        return self.ready().channel

    def defer(self, source: str) -> None:
        """Run this on the session once there is one."""
        self._deferred_cells.append(source)

    def raise_if_lost(self) -> None:
        if self.session and self.session.state is State.LOST:
            loss = self.session.loss
            self.forget()
            assert loss
            raise loss

    def forget(self) -> None:
        if self.session:
            self.previous_out_of_reach = isinstance(self.session.loss, OutOfReachError)
        self.session = self._files = None
        self._relay.comms.clear()

    def on_kernel_restart(self, session: Session) -> None:
        self._relay.comms.clear()
        self._send_files_afresh(session)

    def reconnect(self, wanted: str) -> Message | None:
        """Returns the reply of the cell that was running, once it has ended."""
        wanted = wanted or (self.previous[1] if self.previous else "")
        if not wanted:
            raise NoSessionError("%reconnect needs a session's id. %list_sessions lists them.")
        backend = backend_for(self.settings)
        session_id = find_session(backend, wanted, running=True)
        old = self.running()
        if old and old.channel.info.session_id == session_id:
            old.detach()
        session = Session(backend, self._relay)
        session.attach(session_id)
        if old and old.state is State.READY:
            old.detach()
            self._relay.notice(f"Session {old.channel.info.session_id} keeps running.")
        self._adopt(session)
        self.cells_on_session = True
        # Those were meant for a new session, and would overwrite this one's variables.
        self._deferred_cells.clear()
        # A session that was kept stays so, until this notebook says otherwise.
        self._keep(session, session.channel.info.kept or self.settings["keep_session"])
        print(f"Reconnected to session {summary(session.channel.info)}", flush=True)
        return session.follow()

    def changed(self, names: list[str]) -> None:
        if "session_type" in names:
            self.cells_on_session = True
        session = self.running()
        if not session:
            return
        at_once = {"tags", "session_type", "working_dir", "keep_session"}
        if "tags" in names:
            TAGS.ask(session.channel, {"tags": self.settings.tags})
        if "keep_session" in names:
            self._keep(session, self.settings["keep_session"])
        if later := [name for name in names if name not in at_once and self._differs(name)]:
            print(
                f"A session is running, so this is kept for the next one: {', '.join(later)}. "
                "%stop_session ends this one.",
                file=sys.stderr,
            )

    def shut_down(self) -> None:
        """The notebook kernel is going. A kept session stays."""
        session = self.running()
        with contextlib.suppress(GlueRayError):
            if session and session.channel.info.kept:
                session.detach()
            elif session:
                session.stop(wait=False)

    def _start(self) -> Session:
        spec = self.settings.to_spec(self.magic_labels)
        backend = backend_for(self.settings)
        session = Session(backend, self._relay)
        sys.stdout.flush()
        display = StartDisplay(self._relay, spec.session_id, backend.place)
        self._relay.on_progress = display.step
        self.previous = (backend, spec.session_id)
        try:
            session.start(spec)
        except BaseException:
            display.fail()
            raise
        finally:
            self._relay.on_progress = None
        session.channel.info.kept = spec.keep
        self._adopt(session)
        display.finish(session.channel.info)
        for note in session.channel.info.notes:
            self._relay.notice(note)
        if unused := self.settings.without_effect():
            self._relay.notice(f"These are for Glue, and have no effect here: {', '.join(unused)}.")
        return session

    def _adopt(self, session: Session) -> None:
        self.forget()
        self.session, self.previous_out_of_reach = session, False
        self.previous = (session.backend, session.channel.info.session_id)
        self._began_with = {name: self.settings[name] for name in SETTINGS}
        self._began_with.update(self.settings.arguments)
        self._send_files_afresh(session)

    def _send_files_afresh(self, session: Session) -> None:
        if session.channel.has_agent:
            is_local = self._began_with["cluster"] == "local"
            self._files = SessionFiles(self.settings, session.channel, is_local)

    def _keep(self, session: Session, keep: bool) -> None:
        if session.channel.has_agent:
            KEEP.ask(session.channel, {"keep": keep})
        session.channel.info.kept = keep

    def _differs(self, name: str) -> bool:
        value = self.settings[name] if name in SETTINGS else self.settings.arguments.get(name)
        return bool(value != self._began_with.get(name))

    def _refuse_wrong_place(self, session: Session) -> None:
        if not self._differs("cluster"):
            return
        wanted = backend_for(self.settings).place
        if wanted != session.backend.place:
            raise SettingError(
                f"%cluster names {wanted}, but the session runs on {session.backend.place}. "
                "End it with %stop_session, or set %cluster back."
            )

    def _run_quietly(self, session: Session, source: str) -> None:
        reply = session.request(self._relay.muted_cell(source))
        if reply and (outcome := reply.content())["status"] != "ok":
            raise GlueRayError(
                "An earlier cell of settings failed on the session: "
                f"{outcome.get('ename')}: {outcome.get('evalue')}"
            )
