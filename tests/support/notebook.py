"""Drives a real kernel, the way a front end does."""

import os
import queue
import re
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import nbformat
from jupyter_client import KernelManager
from jupyter_client.connect import port_names

from glue_ray_magics.common.free_port import free_port

_STYLE = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
# A fifth of a gigabyte or so for each object store; tests share their machine.
SMALL_SESSION = {"GLUE_RAY_OBJECT_MEMORY_HEAD": "3", "GLUE_RAY_OBJECT_MEMORY_WORKER": "3"}


def kernel_environment(extra=None):
    environment = {**os.environ, **SMALL_SESSION, **(extra or {})}
    # ipykernel changes how it captures output when it sees this.
    environment.pop("PYTEST_CURRENT_TEST", None)
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    return {name: str(value) for name, value in environment.items() if value is not None}


def wait_until(condition, seconds=30, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, f"{what} did not come about in {seconds} seconds"
        time.sleep(0.05)
    return outcome


@dataclass
class Result:
    """What one request gave. `messages` keeps growing if late output comes."""

    request_id: str
    reply: dict = field(default_factory=dict)
    messages: list = field(default_factory=list)
    idle: bool = False

    def of_type(self, message_type):
        return [each["content"] for each in self.messages if each["msg_type"] == message_type]

    def _stream(self, name):
        return "".join(each["text"] for each in self.of_type("stream") if each["name"] == name)

    @property
    def ok(self):
        return self.reply["status"] == "ok"

    @property
    def ename(self):
        return self.reply.get("ename")

    @property
    def evalue(self):
        return self.reply.get("evalue")

    @property
    def stdout(self):
        return self._stream("stdout")

    @property
    def stderr(self):
        return self._stream("stderr")

    @property
    def value(self):
        """The text of the last expression's value."""
        results = self.of_type("execute_result")
        return results[-1]["data"]["text/plain"] if results else None

    @property
    def traceback(self):
        return _STYLE.sub("", "\n".join("\n".join(e["traceback"]) for e in self.of_type("error")))

    @property
    def displays(self):
        """Each display's data, as its updates left it."""
        shown = {}
        for index, message in enumerate(self.messages):
            if message["msg_type"] in ("display_data", "update_display_data"):
                key = message["content"].get("transient", {}).get("display_id", index)
                shown[key] = message["content"]["data"]
        return list(shown.values())

    @property
    def text(self):
        """All that a reader would see."""
        shown = [each.get("text/plain", "") for each in self.displays]
        parts = [*shown, self.stdout, self.stderr, self.value, self.traceback]
        return "\n".join(part for part in parts if part)


class Notebook:
    """`with Notebook(folder) as notebook: notebook.run("1 + 1").value`"""

    def __init__(self, cwd, env=None, kernel_name="glue_ray", wait=True):
        self.cwd = Path(cwd)
        self.env = kernel_environment(env)
        # Jupyter's own choice of ports can be taken by another process while the kernel starts.
        ports = {name: free_port() for name in port_names}
        self.manager = KernelManager(kernel_name=kernel_name, cache_ports=False, **ports)
        self.manager.start_kernel(cwd=str(cwd), env=self.env)
        self.client = self.manager.client()
        # Nothing here reads the heartbeat, whose thread can block for good in `send`.
        self.client.start_channels(hb=False)
        if wait:
            self.client.wait_for_ready(timeout=120)
        self._results = {}

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.close()

    @property
    def pid(self):
        return self.manager.provisioner.pid

    def close(self):
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel()

    def interrupt(self):
        self.manager.interrupt_kernel()

    def start(self, code, **options):
        """Send a cell, and return its Result at once; `finish` completes it."""
        options = {"allow_stdin": False, "stop_on_error": False, **options}
        return self.track(self.client.execute(code, **options))

    def track(self, request_id):
        self._results[request_id] = Result(request_id)
        return self._results[request_id]

    def finish(self, result, timeout=240):
        self.wait_for(lambda: result.idle, timeout, result)
        while not result.reply:
            reply = self.client.get_shell_msg(timeout=60)
            if owner := self._results.get(reply["parent_header"].get("msg_id")):
                owner.reply = reply["content"]
        return result

    def wait_for(self, condition, timeout=120, result=None):
        """Read output until the condition holds."""
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"timed out\n{result.text if result else ''}"
            try:
                message = self.client.get_iopub_msg(timeout=0.1)
            except queue.Empty:
                continue
            if owner := self._results.get(message["parent_header"].get("msg_id")):
                if message["msg_type"] == "status":
                    owner.idle = message["content"]["execution_state"] == "idle"
                elif message["msg_type"] != "execute_input":
                    owner.messages.append(message)

    def execute(self, code, timeout=240, **options):
        """Run a cell, whatever comes of it."""
        return self.finish(self.start(code, **options), timeout)

    def run(self, code, timeout=240, **options):
        """Run a cell that must succeed."""
        result = self.execute(code, timeout, **options)
        assert result.ok, result.text
        return result

    def fail(self, code, timeout=240, **options):
        """Run a cell that must fail with an error output."""
        result = self.execute(code, timeout, **options)
        assert result.reply["status"] == "error", result.text
        assert result.of_type("error"), "the failure has no error output"
        return result

    def evaluate(self, expression, setup=""):
        """The value of an expression whose repr is a literal."""
        printed = self.run(f"{setup}\nprint('VALUE:' + repr({expression}))").stdout
        return eval(printed.rpartition("VALUE:")[2].splitlines()[0])

    def forget_output(self):
        self._results.clear()


def write_notebook(path, cells, kernel_name="glue_ray"):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    notebook.metadata.kernelspec = {"name": kernel_name, "display_name": "", "language": "python"}
    nbformat.write(notebook, path)
    return path


def start_nbconvert(path, folder, env=None, options=()):
    """Execute a notebook into `folder`/executed.ipynb. Its stdout has its stderr too."""
    return subprocess.Popen(
        [
            *(sys.executable, "-m", "nbconvert", "--to", "notebook", "--execute", str(path)),
            "--ExecutePreprocessor.kernel_name=glue_ray",
            *("--output", "executed", "--output-dir", str(folder), *options),
        ],
        env=kernel_environment(env),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run_nbconvert(path, folder, env=None, timeout=500):
    """The executed notebook, of a run that must succeed."""
    process = start_nbconvert(path, folder, env)
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return nbformat.read(Path(folder) / "executed.ipynb", as_version=4)


def cell_text(cell):
    """What a reader sees under a cell of an executed notebook."""
    parts = [
        each.get("text") or each.get("data", {}).get("text/plain", "") for each in cell.outputs
    ]
    return "".join(part if part.endswith("\n") else f"{part}\n" for part in parts if part)
