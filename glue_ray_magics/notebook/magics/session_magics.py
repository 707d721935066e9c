"""The magics that show, stop and come back to sessions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from IPython.display import display

from glue_ray_magics.backends import backend_for
from glue_ray_magics.common.redact import redact
from glue_ray_magics.link.calls import Caller
from glue_ray_magics.link.errors import NoSessionError, NotSupportedError, SettingError
from glue_ray_magics.link.session_calls import LOGS, STATUS
from glue_ray_magics.notebook.cells.cell_reader import expand
from glue_ray_magics.notebook.cells.router import RemoteFailure
from glue_ray_magics.notebook.controller import Controller
from glue_ray_magics.notebook.magics.arguments import split_arguments
from glue_ray_magics.notebook.magics.kubernetes_magics import kubernetes_magics
from glue_ray_magics.notebook.other_sessions import without_a_session
from glue_ray_magics.notebook.output_view import show_output
from glue_ray_magics.notebook.status_card import sessions_table, status_card, table
from glue_ray_magics.session import history, kept
from glue_ray_magics.session.backend import Backend
from glue_ray_magics.session.observer import Observer
from glue_ray_magics.session.session import Session, find_session

_LOG_LINES = 200
_OUTPUT_USAGE = "%session_output [ID] [--cell N | --list]"


@dataclass
class _OutputOptions:
    """The arguments of `%session_output`."""

    wanted: str = ""
    cell: int | None = None
    is_list: bool = False


class SessionMagics:
    """Each public method is a line magic, and its docstring is that magic's help."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller

    def line_magics(self) -> dict[str, Callable[[str], None]]:
        magics = (
            *(self.glue_ray, self.status, self.session_id, self.list_sessions),
            *(self.reconnect, self.stop_session, self.session_logs, self.session_output),
        )
        return {
            **{magic.__name__: magic for magic in magics},
            **kubernetes_magics(self._controller.settings),
            "delete_session": self.stop_session,
        }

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
        """Take over a running session, and show its last cell: `%reconnect [ID]`.

        The start of an id is enough. With none, it is this notebook's or the only kept one.
        """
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
                _say_stopped(backend, session_id, backend.stop(session_id))
                if controller.previous and controller.previous[1] == session_id:
                    controller.forget()
                    controller.previous_out_of_reach = False
                return
        if session:
            _say_stopped(session.backend, session.channel.info.session_id, session.stop())
        controller.forget()
        if controller.previous and controller.previous_out_of_reach:
            backend, session_id = controller.previous
            _say_stopped(backend, session_id, backend.stop(session_id))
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

    def session_output(self, argument: str) -> None:
        """Show a recent cell's output again, and follow it: `%session_output [ID] [--cell N]`.

        `--list` numbers the cells. The session stays with the notebook that has it.
        """
        options = _output_options(split_arguments(argument, self._controller.namespace))
        with self._agent(options.wanted) as agent:
            if options.is_list:
                display(table(history.cell_rows(history.recent_cells(agent))), raw=True)
                return
            number = history.chosen_cell(agent, options.cell)
            try:
                pages = history.read_output(agent, number, follow=lambda: True)
                show_output(self._controller.emit, pages)
            except KeyboardInterrupt:
                raise KeyboardInterrupt("This stopped watching; the cell goes on.") from None

    @contextlib.contextmanager
    def _agent(self, wanted: str) -> Iterator[Caller]:
        controller = self._controller
        session = controller.running()
        if session and session.channel.has_agent and not wanted:
            yield session.channel
            return
        backend = backend_for(controller.settings)
        session_id = controller.meant_session(backend, wanted, "%session_output", kept_only=False)
        with Observer(backend, session_id, 60 * controller.settings["reconnect_timeout"]) as agent:
            yield agent

    def _logs(self) -> str:
        session = self._controller.running()
        if session and session.channel.has_agent:
            return LOGS.ask(session.channel, {})
        assert self._controller.previous
        backend, session_id = self._controller.previous
        return backend.logs(session_id)

    def _session_or_say_why_not(self) -> Session | None:
        controller = self._controller
        controller.raise_if_lost()
        session = controller.running()
        if not session and controller.previous and controller.previous_out_of_reach:
            print(
                f"Session {controller.previous[1]} went out of reach, and may still be running. "
                "The next cell attaches to it again; %stop_session ends it."
            )
        elif not session:
            print(without_a_session(controller.settings))
        return session

    def _read(self, argument: str) -> str:
        return expand(argument, self._controller.namespace).strip().strip("'\"")


def _output_options(words: list[str]) -> _OutputOptions:
    options = _OutputOptions()
    while words:
        word = words.pop(0)
        if word == "--list":
            options.is_list = True
        elif word.partition("=")[0] == "--cell":
            text = word.partition("=")[2] or (words.pop(0) if words else "")
            if not (text.isdecimal() and len(text) < 10):
                raise SettingError(f"--cell needs a number from --list, not {redact(text)!r}.")
            options.cell = int(text)
        elif word.startswith("-") or options.wanted:
            raise SettingError(
                f"%session_output does not know {redact(word)!r}. Usage: {_OUTPUT_USAGE}"
            )
        else:
            options.wanted = word
    if options.is_list and options.cell is not None:
        raise SettingError(f"Give --cell or --list, not both. Usage: {_OUTPUT_USAGE}")
    return options


def _say_stopped(backend: Backend, session_id: str, last_message: list[str]) -> None:
    kept.forget(backend.place, session_id)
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
