"""The session kernel as the agent sees it: a process, its sockets and its pipes."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import zmq

from glue_ray_magics.cluster.agent.site import KernelPlan
from glue_ray_magics.cluster.interrupt_signal import INTERRUPT_SIGNAL
from glue_ray_magics.cluster.kernel_pipes import KernelOrders
from glue_ray_magics.link.messages import Message, pack

_PORTS = {"shell": 1, "iopub": 2, "stdin": 3, "control": 4, "hb": 5}
_DELIMITER = b"<IDS|MSG>"
_SHUTDOWN_SECONDS = 1.5


class KernelProcess:
    """Only the relay's thread calls it, since a ZeroMQ socket belongs to one thread."""

    def __init__(self, plan: KernelPlan, folder: Path, log_folder: Path) -> None:
        prefix = folder / "kernel"
        connection_file = folder / "kernel.json"
        # The sockets are in a private folder, so messages need no signature.
        connection = {"transport": "ipc", "ip": str(prefix), "key": ""}
        ports = {f"{channel}_port": port for channel, port in _PORTS.items()}
        connection_file.write_text(json.dumps({**connection, **ports}))
        self.reports, report_end = os.pipe()
        places = [connection_file, folder, log_folder, plan.working_dir, report_end]
        try:
            self._process = subprocess.Popen(
                [str(plan.python), "-m", "glue_ray_magics.cluster.kernel.main", *map(str, places)],
                env=plan.variables,
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[report_end],
            )
        finally:
            os.close(report_end)
        assert self._process.stdout
        assert self._process.stderr
        self.pipes = {
            self._process.stdout.fileno(): "stdout",
            self._process.stderr.fileno(): "stderr",
        }
        for descriptor in (*self.pipes, self.reports):
            os.set_blocking(descriptor, False)
        self.sockets = {
            channel: _connect(channel, f"ipc://{prefix}-{_PORTS[channel]}")
            for channel in ("iopub", "shell", "stdin", "control")
        }

    def begin(self, orders: KernelOrders) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(orders.encode())

    def send(self, message: Message) -> None:
        heads = [pack(part) for part in (message.header, message.parent, message.metadata)]
        parts = [_DELIMITER, b"", *heads, message.packed_content, *message.buffers]
        self.sockets[message.channel].send_multipart(parts)

    def receive(self, channel: str) -> Message | None:
        try:
            parts = self.sockets[channel].recv_multipart(zmq.NOBLOCK)
        except zmq.Again:
            return None
        header, parent, metadata, content, *buffers = parts[parts.index(_DELIMITER) + 2 :]
        return Message(
            channel, json.loads(header), json.loads(parent), content, json.loads(metadata), buffers
        )

    def interrupt(self) -> None:
        # As in Jupyter, programs that the cell is running are interrupted too.
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(self._process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error, OSError):
                    if os.getpgid(child.pid) == self._process.pid:
                        child.send_signal(signal.SIGINT)
        self._process.send_signal(INTERRUPT_SIGNAL)

    def death(self) -> str | None:
        """How the process ended, if it has."""
        code = self._process.poll()
        if code is None:
            return None
        if code >= 0:
            return f"exited with status {code}"
        hint = ", as happens when memory runs out" if -code == signal.SIGKILL else ""
        names = {each.value: each.name for each in signal.Signals}
        return f"was killed by {names.get(-code, f'signal {-code}')}{hint}"

    def close(self, *, politely: bool) -> None:
        if politely and self._process.poll() is None:
            self.send(Message.create("control", "shutdown_request", {"restart": False}, {}))
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_SHUTDOWN_SECONDS)
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        for socket in self.sockets.values():
            socket.close(linger=0)
        os.close(self.reports)


def _connect(channel: str, address: str) -> zmq.Socket[bytes]:
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
    socket = context.socket(zmq.SUB if channel == "iopub" else zmq.DEALER)
    # With a limit, ZeroMQ would drop a flood of output, or block the relay.
    socket.rcvhwm = socket.sndhwm = 0
    # We connect before the kernel listens, and by default would retry only every 100 ms.
    socket.reconnect_ivl = 20
    if channel == "iopub":
        socket.subscribe(b"")
    else:
        # An input request goes to whoever has the identity of the shell request's sender.
        socket.identity = b"agent"
    socket.connect(address)
    return socket
