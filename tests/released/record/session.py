"""The frames between a real notebook kernel and a real agent, and that session's records."""

from pathlib import Path

from glue_ray_magics.link.local_sessions import load_records
from tests.released.conversation import CELLS
from tests.support.notebook import Notebook

# Transfers go through the agent, as they do to a remote session, so one connection has it all.
_TAP = """%%local
from glue_ray_magics.backends import agent_channel, local
from glue_ray_magics.link.connection import SocketConnection

def tap(send=SocketConnection.send, read=SocketConnection._read_exactly):
    def note(name, data):
        with open(name, "ab") as file:
            file.write(data)
        return data

    def noting_send(self, frames):
        note("to_agent.frames", b"".join(frame.encode() for frame in frames))
        send(self, frames)

    SocketConnection.send = noting_send
    SocketConnection._read_exactly = lambda self, size: note("from_agent.frames", read(self, size))
    local.LocalChannel.call = agent_channel.AgentChannel.call

tap()
"""


def record(folder):
    def keep_record(name):
        (only,) = load_records()
        (folder / name).write_bytes((only.log_folder / "record.json").read_bytes())

    with Notebook(Path.cwd(), {"USER": "user", "LOGNAME": "user"}) as notebook:
        notebook.run(_TAP)
        for cell in CELLS:
            notebook.execute(cell) if "missing" in cell else notebook.run(cell)
        keep_record("running.record.json")
        notebook.run("%stop_session")
        keep_record("stopped.record.json")
    for name in ("to_agent.frames", "from_agent.frames"):
        (folder / name).write_bytes(Path(name).read_bytes())
