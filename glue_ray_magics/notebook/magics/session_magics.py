"""The magics that show, stop and come back to sessions."""

from __future__ import annotations

from collections.abc import Callable

from IPython.display import display

from glue_ray_magics.backends import backend_for
from glue_ray_magics.link.errors import NoSessionError, NotSupportedError, SettingError
from glue_ray_magics.link.session_calls import LOGS, STATUS
from glue_ray_magics.notebook.cells.cell_reader import expand
from glue_ray_magics.notebook.cells.router import RemoteFailure
from glue_ray_magics.notebook.controller import Controller
from glue_ray_magics.notebook.status_card import sessions_table, status_card
from glue_ray_magics.session.session import Session, find_session

_LOG_LINES = 200


class SessionMagics:
    """Each public method is a line magic, and its docstring is that magic's help."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller

    def line_magics(self) -> dict[str, Callable[[str], None]]:
        magics = (
            *(self.glue_ray, self.status, self.session_id, self.list_sessions),
            *(self.reconnect, self.stop_session, self.session_logs),
        )
        return {magic.__name__: magic for magic in magics} | {"delete_session": self.stop_session}

    def glue_ray(self, argument: str) -> None:
        """Run cells on a Ray session. `%glue_ray off` runs them in the notebook kernel again."""
        choice = self._read(argument).lower()
        if choice not in ("", "on", "off"):
            raise SettingError(f"%glue_ray takes nothing, or off; {choice!r} is neither.")
        self._controller.cells_on_session = choice != "off"
        if choice != "off":
            self._controller.settings.assign("session_type", "glue_ray")
        if choice == "off" and self._controller.running():
            print("Cells run in the notebook kernel. The session runs on until %stop_session.")

    def status(self, argument: str) -> None:
        """Show the session's state, nodes, resources, versions and time left."""
        if session := self._session_or_say_why_not():
            display(status_card(session.channel.info, STATUS.ask(session.channel, {})), raw=True)

    def session_id(self, argument: str) -> None:
        """Show the session's id."""
        if session := self._session_or_say_why_not():
            print(session.channel.info.session_id)

    def list_sessions(self, argument: str) -> None:
        """List the running and recently ended sessions where %cluster points."""
        backend = backend_for(self._controller.settings)
        display(sessions_table(backend.place, backend.list_sessions()), raw=True)

    def reconnect(self, argument: str) -> None:
        """Take over a running session, by its id or the start of it, and show what was missed."""
        reply = self._controller.reconnect(self._read(argument))
        if reply and reply.content()["status"] != "ok":
            raise RemoteFailure(reply.content())

    def stop_session(self, argument: str) -> None:
        """End the session, or the one with this id."""
        controller = self._controller
        session = controller.running()
        if wanted := self._read(argument):
            backend = backend_for(controller.settings)
            session_id = find_session(backend, wanted, running=True)
            if not session or session.channel.info.session_id != session_id:
                _say_stopped(session_id, backend.stop(session_id))
                return
        if session:
            _say_stopped(session.channel.info.session_id, session.stop())
        controller.forget()
        if controller.previous and controller.previous_out_of_reach:
            backend, session_id = controller.previous
            _say_stopped(session_id, backend.stop(session_id))
            controller.previous_out_of_reach = False
        elif not session:
            print("There is no session to stop.")

    def session_logs(self, argument: str) -> None:
        """Show the end of the latest session's logs: `%session_logs [LINES|all]`."""
        count = self._read(argument).lower() or str(_LOG_LINES)
        if count != "all" and not (count.isdecimal() and int(count) > 0):
            raise SettingError(f"%session_logs takes a number of lines, or all; not {count!r}.")
        if not self._controller.previous:
            raise NoSessionError("No session has run in this notebook, so there are no logs.")
        lines = self._logs().splitlines()
        print("\n".join(lines if count == "all" else lines[-int(count) :]))

    def _logs(self) -> str:
        session = self._controller.running()
        if session and session.channel.has_agent:
            return LOGS.ask(session.channel, {})
        assert self._controller.previous
        backend, session_id = self._controller.previous
        return backend.logs(session_id)

    def _session_or_say_why_not(self) -> Session | None:
        self._controller.raise_if_lost()
        session = self._controller.running()
        if not session:
            print("No session is running. The first cell that needs one starts it.")
        return session

    def _read(self, argument: str) -> str:
        return expand(argument, self._controller.namespace).strip().strip("'\"")


def _say_stopped(session_id: str, last_message: list[str]) -> None:
    print(f"Stopped session {session_id}.", *last_message, sep="\n")


def session_only(label: str) -> Callable[..., None]:
    """Stands in for a magic of the session's, which also makes it complete before one runs."""

    def refuse(line: str, cell: str | None = None) -> None:
        raise NotSupportedError(
            f"{label} runs on the session, and this cell runs in the notebook kernel. "
            "Run %glue_ray first, and leave out %%local."
        )

    refuse.__doc__ = f"Runs on the session. `%help {label.lstrip('%')}` describes it."
    return refuse
