"""Passes completion, inspection and widget messages to the session, when they are for it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from glue_ray_magics.link.errors import GlueRayError
from glue_ray_magics.notebook.cells.early_comms import EarlyComms
from glue_ray_magics.notebook.controller import Controller
from glue_ray_magics.notebook.kernel_hooks import KernelHooks, settled
from glue_ray_magics.notebook.relay import Relay

if TYPE_CHECKING:
    from glue_ray_magics.link.frames import Json

# After this the notebook kernel answers, so that typing never hangs on a slow link.
_ANSWER_SECONDS = 10.0
_LOCAL_CELL = re.compile(r"^%%local\b", re.MULTILINE)
_MAGIC_NAME = re.compile(r"\s*%%?(\w+)")


class ShellRequests:
    """Wraps ipykernel's handlers of those messages. Each is given the original as `here`."""

    def __init__(
        self, hooks: KernelHooks, controller: Controller, relay: Relay, magics: Collection[str]
    ) -> None:
        self._hooks = hooks
        self._controller = controller
        self._relay = relay
        self._magics = magics
        self._early = EarlyComms(hooks, controller, relay)
        hooks.wrap_handler("complete_request", self._ask)
        hooks.wrap_handler("inspect_request", self._ask)
        hooks.wrap_handler("comm_info_request", self._list_comms)
        for message_type in ("comm_open", "comm_msg", "comm_close"):
            hooks.wrap_handler(message_type, self._pass_comm)

    async def _ask(
        self, here: Callable[..., Any], stream: object, to: object, request: Json
    ) -> None:
        session = self._controller.interactive()
        if session and not self._is_about_notebook(request):
            with contextlib.suppress(TimeoutError, GlueRayError):
                outgoing = self._relay.outgoing(request, request["content"])
                if reply := session.request(outgoing, _ANSWER_SECONDS):
                    self._reply(stream, to, request, reply.content())
                    return
        await settled(here(stream, to, request))

    def _is_about_notebook(self, request: Json) -> bool:
        code, cursor = request["content"]["code"], request["content"]["cursor_pos"]
        if _LOCAL_CELL.search(code):
            return True
        magic = _MAGIC_NAME.match(code, code.rfind("\n", 0, cursor) + 1)
        # The arguments of these two are the session's names and files.
        if magic and magic[1] in ("pull", "download") and cursor > magic.end():
            return False
        return bool(magic and magic[1] in self._magics)

    async def _pass_comm(
        self, here: Callable[..., Any], stream: object, to: object, request: Json
    ) -> None:
        content, kind = request["content"], request["header"]["msg_type"]
        session = self._controller.running()
        comms = self._relay.comms
        if handling := self._early.take(request):
            while not handling.done():
                try:
                    handling.exception()  # A lost session is the next cell's to report.
                except KeyboardInterrupt:
                    if session:
                        session.channel.interrupt()
            return
        if kind == "comm_open" and self._controller.interactive():
            # Widgets may be loaded on both sides; those on the session are the ones in use.
            target = content["target_name"]
            if target.startswith("jupyter.widget") or not self._hooks.knows_comm_target(target):
                comms[content["comm_id"]] = target
        if not session or content["comm_id"] not in comms:
            await settled(here(stream, to, request))
            return
        if kind == "comm_close":
            del comms[content["comm_id"]]
        # Waiting keeps the request open, so that what a callback prints still has its place.
        with contextlib.suppress(GlueRayError):
            session.request(self._relay.outgoing(request, content))

    async def _list_comms(
        self, here: Callable[..., Any], stream: object, to: object, request: Json
    ) -> None:
        comms = self._hooks.kernel.comm_manager.comms
        targets = {comm_id: comm.target_name for comm_id, comm in comms.items()}
        session = self._controller.running()
        if session and session.channel.has_agent:
            # Asking also finds the widgets that an earlier notebook made.
            with contextlib.suppress(TimeoutError, GlueRayError):
                if reply := session.request(self._relay.outgoing(request, {}), _ANSWER_SECONDS):
                    for comm_id, comm in reply.content()["comms"].items():
                        self._relay.comms[comm_id] = comm["target_name"]
        wanted = request["content"].get("target_name")
        listed = {
            comm_id: {"target_name": target}
            for comm_id, target in {**targets, **self._relay.comms}.items()
            if wanted in (None, target)
        }
        self._reply(stream, to, request, {"status": "ok", "comms": listed})

    def _reply(self, stream: object, to: object, request: Json, content: dict[str, Any]) -> None:
        reply_type = request["header"]["msg_type"].replace("_request", "_reply")
        self._hooks.kernel.session.send(stream, reply_type, content, request, to)
