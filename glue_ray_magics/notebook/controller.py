"""The notebook's one current session: when it starts, and what follows its end."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from typing import TYPE_CHECKING, Any

from glue_ray_magics.backends import backend_for
from glue_ray_magics.common.redact import redact, redact_tags
from glue_ray_magics.link.calls import Caller
from glue_ray_magics.link.errors import (
    ClusterError,
    GlueRayError,
    NoSessionError,
    NotSupportedError,
    OutOfReachError,
    SessionLostError,
    SettingError,
)
from glue_ray_magics.link.messages import Message
from glue_ray_magics.link.session_calls import KEEP, TAGS
from glue_ray_magics.notebook.files.working_dir import SessionFiles
from glue_ray_magics.notebook.other_sessions import beside_a_new_session
from glue_ray_magics.notebook.relay import Relay
from glue_ray_magics.notebook.start_display import StartDisplay, summary
from glue_ray_magics.session import history, kept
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
        self.emit = relay.emit  # publishes under the cell that is running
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
            if self.session and isinstance(self.session.loss, OutOfReachError):
                self.forget()  # no cell was waiting on it, and it may be in reach by now
            self.raise_if_lost()
            session = self.running() or self._attach_again()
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
        backend = backend_for(self.settings)
        session_id = self.meant_session(backend, wanted, "%reconnect", kept_only=True)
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
        return self._catch_up(session, from_the_start=True)

    def meant_session(self, backend: Backend, wanted: str, magic: str, *, kept_only: bool) -> str:
        """The running session that a magic names; else this notebook's, else the only one."""
        if wanted:
            return find_session(backend, wanted, running=True)
        if self.previous:
            try:
                return find_session(backend, self.previous[1], running=True)
            except NoSessionError:
                if not set(kept.noted_at(backend.place)) - {self.previous[1]}:
                    raise
        return kept.only_session(backend, magic, kept_only=kept_only)

    def changed(self, names: list[str]) -> None:
        if "session_type" in names:
            self.cells_on_session = True
        session = self.running()
        if not session:
            return
        at_once = {"tags", "session_type", "working_dir", "keep_session"}
        if "tags" in names:
            # Glue's are real tags. An agent only shows them, and an earlier release's stores them.
            tags = self.settings.tags
            TAGS.ask(
                session.channel, {"tags": redact_tags(tags) if session.channel.has_agent else tags}
            )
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
        for text in beside_a_new_session(backend):
            self._relay.notice(text)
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
        self._adopt(session)
        self._note_kept(session, spec.keep)
        display.finish(session.channel.info)
        for note in (*session.channel.info.notes, *self.settings.notes_on_unused()):
            self._relay.notice(note)
        return session

    def _attach_again(self) -> Session | None:
        """A session that went out of reach has the variables, and a second would cost too."""
        if not (self.previous and self.previous_out_of_reach):
            return None
        # A new back end reads the credentials anew.
        backend, (earlier, session_id) = backend_for(self.settings), self.previous
        if backend.place != earlier.place:
            self._relay.notice(f"Session {session_id} may still be running on {earlier.place}.")
            return None
        session = Session(backend, self._relay)
        try:
            session.attach(session_id)
        except (ClusterError, OutOfReachError) as fault:
            raise OutOfReachError(
                f"Session {session_id} is still out of reach, so this cell did not run. {fault}\n"
                f"The next cell tries again, as does %reconnect {session_id}"
            ) from None
        except (NoSessionError, SessionLostError) as end:
            self.previous_out_of_reach = False
            cause = str(end).partition("\nIts variables are gone")[0]
            raise SessionLostError(
                f"{cause}\nIts variables are gone. The next cell starts a new session."
            ) from None
        self._adopt(session)
        self._keep(session, session.channel.info.kept or self.settings["keep_session"])
        self._relay.notice(f"Session {session_id} is in reach again.")
        reply = self._catch_up(session, from_the_start=False)
        if reply and reply.content()["status"] != "ok":
            raise GlueRayError("The cell that was still running failed, so this one did not run.")
        return session

    def _catch_up(self, session: Session, *, from_the_start: bool) -> Message | None:
        """Shows what no notebook has received, and how the last cell ended.

        A kernel may have received the rest with no page to show it on, hence `from_the_start`.
        """
        agent = session.channel
        try:
            cells = history.recent_cells(agent)
        except NotSupportedError:  # on Glue, or for a session of an earlier release
            cells = []
        if not cells:
            return session.follow()
        reply = session.follow(history.confirmed_output(agent, cells[-1]) if from_the_start else ())
        self._relay.notice(history.ending(history.recent_cells(agent)[-1]))
        return reply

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
        self._note_kept(session, keep)

    def _note_kept(self, session: Session, keep: bool) -> None:
        session.channel.info.kept = keep
        place, session_id = session.backend.place, session.channel.info.session_id
        if not keep:
            kept.forget(place, session_id)
        elif session_id not in kept.noted_at(place):
            cluster = self._began_with["cluster"]
            until = time.time() + 60 * self._began_with["timeout"]
            shown = place if "://" in cluster else redact(cluster)
            kept.remember(kept.KeptSession(session_id, place, shown, until))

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
