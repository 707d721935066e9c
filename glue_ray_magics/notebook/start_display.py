"""The one display that follows a session's start, and ends as one line."""

from __future__ import annotations

import time
import uuid

from glue_ray_magics.link.spec import SessionInfo
from glue_ray_magics.notebook.relay import Relay

_STEPS_SHOWN = 5


class StartDisplay:
    """The controller makes one for each start, and passes it the back end's steps."""

    def __init__(self, relay: Relay, session_id: str, place: str) -> None:
        self._relay = relay
        self._title = f"Starting session {session_id} on {place}"
        self._display_id = uuid.uuid4().hex
        self._began = time.monotonic()
        self._steps: list[str] = []
        self._show("display_data", f"{self._title}...")

    def step(self, step: str) -> None:
        self._steps = [*self._steps, f"  {time.monotonic() - self._began:5.1f} s  {step}"]
        lines = [f"{self._title}...", *self._steps[-_STEPS_SHOWN:]]
        self._show("update_display_data", "\n".join(lines))

    def finish(self, info: SessionInfo) -> None:
        self._show("update_display_data", f"Session {summary(info)}")

    def fail(self) -> None:
        self._show("update_display_data", f"{self._title}: it did not start.")

    def _show(self, message_type: str, text: str) -> None:
        transient = {"display_id": self._display_id}
        content = {"data": {"text/plain": text}, "metadata": {}, "transient": transient}
        self._relay.emit(message_type, content)


def summary(info: SessionInfo) -> str:
    facts = [f"{name} {version}" for name, version in info.versions.items()]
    if info.nodes:
        ceiling = f" (up to {info.max_nodes})" if info.max_nodes > info.nodes else ""
        facts.insert(0, f"{info.nodes} node{'s' if info.nodes > 1 else ''}{ceiling}")
    return f"{info.session_id} on {info.place}: {', '.join(facts) or 'ready'}"
