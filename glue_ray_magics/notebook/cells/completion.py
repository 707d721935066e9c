"""Completes what IPython cannot know: `%%distributed`'s options and names, and `%pull`'s."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from glue_ray_magics.link.errors import GlueRayError
from glue_ray_magics.notebook.controller import Controller
from glue_ray_magics.notebook.kernel_hooks import KernelHooks, settled
from glue_ray_magics.notebook.magics import reference
from glue_ray_magics.notebook.relay import Relay

if TYPE_CHECKING:
    from glue_ray_magics.link.frames import Json

_ANSWER_SECONDS = 10.0
# These three are matched against the line up to the cursor.
_OPTION = re.compile(r"\s*%%distributed\s+(?:[^#]*\s)?(?<!--checkpoint )(?P<word>-[\w-]*|)")
_TRANSFERRED = re.compile(r"\s*%(?P<magic>pull|push)\s+(?:[^#]*[\s,])?(?P<word>\w*)")
_BARE_NAME = re.compile(r"(?:[^#]*[^\w.#%'\"])?(?P<word>\w[\w.]*)")
_DISTRIBUTED = re.compile(r"^%%distributed\b.*\n", re.MULTILINE)
_USERS_NAMES = "' '.join(get_ipython().run_line_magic('who_ls', ''))"
# JupyterLab shows only the matches that are listed under this key, if it is there.
_TYPES = "_jupyter_types_experimental"


class Completion:
    """Answers those requests, and leaves all others to the handler that was there before."""

    def __init__(self, hooks: KernelHooks, controller: Controller, relay: Relay) -> None:
        self._kernel = hooks.kernel
        self._controller = controller
        self._relay = relay
        hooks.wrap_handler("complete_request", self._complete)

    async def _complete(
        self, otherwise: Callable[..., Any], stream: object, to: object, request: Json
    ) -> None:
        code, cursor = request["content"]["code"], request["content"]["cursor_pos"]
        line = code[:cursor].rpartition("\n")[2]
        reply = _no_matches(cursor)
        if typed := _OPTION.fullmatch(line):
            names = _first_words(reference.DISTRIBUTED_OPTIONS)
        elif typed := _TRANSFERRED.fullmatch(line):
            names = self._variables(request, on_session=typed["magic"] == "pull")
        elif _DISTRIBUTED.search(code, 0, cursor) and (typed := _BARE_NAME.fullmatch(line)):
            names = _first_words(reference.DISTRIBUTED_NAMES)
            if not any(name.startswith(typed["word"]) for name in names):
                typed = None
            elif usual := await self._usual_reply(request):
                reply = usual
        if not typed:
            await settled(otherwise(stream, to, request))
            return
        _add_matches(reply, code, cursor, typed["word"], names)
        self._kernel.session.send(stream, "complete_reply", reply, request, to)

    async def _usual_reply(self, request: Json) -> Json | None:
        content = request["content"]
        reply = self._ask_session(request, content) or await settled(
            self._kernel.do_complete(content["code"], content["cursor_pos"])
        )
        return reply if reply.get("matches") else None

    def _variables(self, request: Json, *, on_session: bool) -> list[str]:
        if not on_session:
            return list(self._kernel.shell.run_line_magic("who_ls", ""))
        asking = {**request, "header": {**request["header"], "msg_type": "execute_request"}}
        content = {"code": "", "silent": True, "user_expressions": {"names": _USERS_NAMES}}
        try:
            answer = (self._ask_session(asking, content) or {})["user_expressions"]["names"]
            return str(ast.literal_eval(answer["data"]["text/plain"])).split()
        except KeyError:
            return []

    def _ask_session(self, request: Json, content: Json) -> Json | None:
        session = self._controller.running()
        if session and session.channel.has_agent:
            with contextlib.suppress(TimeoutError, GlueRayError):
                reply = session.request(self._relay.outgoing(request, content), _ANSWER_SECONDS)
                return reply.content() if reply else None
        return None


def _first_words(rows: Iterable[tuple[str, str]]) -> list[str]:
    return [re.split(r"[ (]", usage)[0] for usage, _ in rows]


def _no_matches(cursor: int) -> Json:
    span = {"cursor_start": cursor, "cursor_end": cursor}
    return {"status": "ok", "matches": [], "metadata": {}, **span}


def _add_matches(reply: Json, code: str, cursor: int, word: str, names: list[str]) -> None:
    start = cursor - len(word)
    if not reply["matches"] or reply["cursor_start"] > start:
        reply.update(_no_matches(cursor), cursor_start=start)
    # All of a reply's matches replace the same stretch of the code.
    first, last = reply["cursor_start"], reply["cursor_end"]
    for name in names:
        text = code[first:start] + name
        if name.startswith(word) and text not in reply["matches"]:
            reply["matches"].append(text)
            if _TYPES in reply["metadata"]:
                typed = {"start": first, "end": last, "text": text, "type": "instance"}
                reply["metadata"][_TYPES].append(typed)
