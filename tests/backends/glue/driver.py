"""Drives the Glue back end as the notebook does, without a kernel."""

import queue
import time
from dataclasses import dataclass

from glue_ray_magics.backends.glue.backend import GlueBackend
from glue_ray_magics.link.messages import Message


@dataclass
class Cell:
    messages: list

    def contents(self, message_type):
        return [each.content() for each in self.messages if each.type == message_type]

    def stream(self, name="stdout"):
        return "".join(each["text"] for each in self.contents("stream") if each["name"] == name)

    @property
    def reply(self):
        (reply,) = self.contents("execute_reply")
        return reply

    @property
    def value(self):
        assert self.reply["status"] == "ok", self.reply
        return next((each["data"] for each in self.contents("execute_result")), {})

    @property
    def error(self):
        (error,) = self.contents("error")
        assert self.reply["status"] == "error"
        return f"{error['ename']}: {error['evalue']}"


class Driver:
    def __init__(self, settings):
        self.settings = settings
        self.channel = None
        self.notices = []
        self.heard = queue.SimpleQueue()

    @property
    def backend(self):
        return GlueBackend(self.settings)

    def start(self):
        self.channel = self.backend.start(self.settings.to_spec([]), self)
        return self.channel

    def attach(self, session_id):
        self.channel = self.backend.attach(session_id, self)
        return self.channel

    def send(self, code):
        request = Message.create("shell", "execute_request", {"code": code}, {})
        request.metadata["execution_count"] = 7
        (self.channel or self.start()).send(request)
        return request.header

    def finish(self, header):
        """The request's messages. Raises what the back end reports as the session's loss."""
        messages = []
        while not (messages and messages[-1].is_idle_status()):
            heard = self.heard.get(timeout=60)
            if isinstance(heard, Exception):
                raise heard
            assert heard.parent == header
            messages.append(heard)
        return Cell(messages)

    def run(self, code):
        return self.finish(self.send(code))

    def on_progress(self, step):
        pass

    def on_message(self, message):
        self.heard.put(message)

    def on_notice(self, text):
        self.notices.append(text)

    def on_lost(self, error):
        self.heard.put(error)


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def is_running_a_statement(glue):
    sessions = list(glue.sessions.values())
    return any(each["State"] == "RUNNING" for session in sessions for each in session.statements)
