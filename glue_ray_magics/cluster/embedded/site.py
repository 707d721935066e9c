"""The agent's site on this machine: a private folder, a socket, and Ray nodes of its own."""

from __future__ import annotations

import contextlib
import json
import os
import re
import secrets
import select
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil

from glue_ray_magics.cluster.agent.site import Ending, KernelPlan
from glue_ray_magics.cluster.agent.variables import session_variables
from glue_ray_magics.cluster.embedded.leftovers import clear_away
from glue_ray_magics.cluster.embedded.machine import measure_machine
from glue_ray_magics.cluster.embedded.plan import NodeStarted, plan_cluster
from glue_ray_magics.cluster.environment import build_environment
from glue_ray_magics.cluster.variable_names import NODE_RESOURCES, WORKER_LOGS
from glue_ray_magics.common.local_sessions import AGENT_SOCKET, PLACE, Record, RecordState
from glue_ray_magics.common.session_log import SessionLog
from glue_ray_magics.link.calls import Handler
from glue_ray_magics.link.connection import Connection, SocketConnection, listen
from glue_ray_magics.link.errors import SessionStartError
from glue_ray_magics.link.session_calls import ADOPT, AdoptArguments
from glue_ray_magics.link.spec import SessionInfo, SessionSpec

_ERROR_LINE = re.compile(r"^[\w.]*(?:Error|Exception): .*", re.MULTILINE)

# These would point the session at another cluster, or resize its nodes.
_FOREIGN_VARIABLES = (
    "RAY_ADDRESS",
    "RAY_API_SERVER_ADDRESS",
    "RAY_AUTH_TOKEN",
    "RAY_GCS_SERVER_PORT",
    "RAY_JOB_CONFIG_JSON_ENV_VAR",
    "RAY_OVERRIDE_RESOURCES",
    "RAY_REDIS_ADDRESS",
    "GLUE_RAY_RUNTIME_ENV",
)
_PRIVATE_CLUSTER = {
    # Despite its name, this keeps every listener on loopback.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    # With statistics off, Ray still sends one report to say so.
    "RAY_USAGE_STATS_REPORT_URL": "none",
    "RAY_enable_autoscaler_v2": "0",
    # Or workers' titles would overwrite the variable by which we find them at the end.
    "SPT_NOENV": "1",
}
_DEFAULTS = {
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    # A worker per logical CPU, before any is needed, would swamp the real cores.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_ENABLE_MAC_LARGE_OBJECT_STORE": "1",
    # Under `uv run`, Ray would start workers in a new environment instead of the session's.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


class EmbeddedSite:
    """The `Site` of a local session. It starts the head process, and keeps the session's record."""

    def __init__(self, record: Record, working_dir: Path, owner: psutil.Process) -> None:
        self.folder = Path(record.folder)
        self.log_folder = record.log_folder
        self.calls: Mapping[str, Handler] = ADOPT.answered_by(self._adopt)
        self._record = record
        self._working_dir = working_dir
        self._owner = owner
        self._reaper = os.getppid()
        self._listener = listen(self.folder / AGENT_SOCKET)
        self._head: subprocess.Popen[bytes] | None = None
        self._ready = False

    def accept(self) -> Connection:
        return SocketConnection(self._listener.accept()[0])

    def prepare(
        self, spec: SessionSpec, report: Callable[[str], None], cancelled: threading.Event
    ) -> KernelPlan:
        self._update(session_id=spec.session_id, tags=spec.tags)
        self._plan = plan_cluster(spec, measure_machine())
        environment = build_environment(
            spec.requirements,
            layer=self.folder / "env",
            variables=os.environ,
            report=report,
            cancelled=cancelled,
            startup_module="glue_ray_magics.cluster.nodes.process_setup",
            timeout=60 * spec.install_timeout,
        )
        self._plan.notes += environment.notes
        variables = {**self._ray_variables(), **environment.variables, **session_variables(spec)}
        report("Starting Ray")
        self._start_minutes = spec.start_timeout
        program = [str(environment.python), "-m", "glue_ray_magics.cluster.embedded.head"]
        with (self.folder / "head.log").open("wb") as errors:
            self._head = subprocess.Popen(
                [*program, str(self.folder), str(self._working_dir)],
                env=variables,
                cwd=self.folder,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
            )
        assert self._head.stdin
        with self._head.stdin as pipe:
            pipe.write(self._plan.encode())
        variables[NODE_RESOURCES] = json.dumps([node.resources() for node in self._plan.nodes])
        self._kernel_plan = KernelPlan(environment.python, variables, self._working_dir)
        return self._kernel_plan

    def wait_until_ready(
        self, report: Callable[[str], None], cancelled: threading.Event
    ) -> SessionInfo:
        # Counted from here, since installing packages has a limit of its own.
        deadline = time.monotonic() + 60 * self._start_minutes
        for number in range(1, self._plan.min_nodes + 1):
            node = self._next_node(deadline, cancelled)
            report(f"Node {number} of {self._plan.min_nodes} is up")
        found = {"RAY_ADDRESS": node["address"], WORKER_LOGS: node["logs"]}
        self._kernel_plan.variables.update(found)
        self._ready = True
        self._update(state=RecordState.READY)
        most = len(self._plan.nodes)
        return SessionInfo(self._record.session_id, PLACE, max_nodes=most, notes=self._plan.notes)

    def check(self, kept: bool) -> Ending | None:
        if not kept and not _is_running(self._owner):
            return Ending("its notebook kernel is gone")
        if self._ready and self._head and self._head.poll() is not None:
            return Ending("its Ray head node died", failed=True)
        return None

    def save_tags(self, tags: dict[str, str]) -> None:
        self._update(tags=tags)

    def last_message(self) -> list[str]:
        return []

    def close(self, ending: Ending) -> None:
        self._listener.close()
        if ending.failed and (errors := self._head_errors()):
            SessionLog(self.log_folder).write(errors)
        state = RecordState.FAILED if ending.failed else RecordState.STOPPED
        self._update(state=state, reason=ending.reason)
        has_reaper = os.getppid() == self._reaper  # which is the last to go, and takes the lock
        clear_away(self._record, spare={os.getpid(), self._reaper}, leave_lock=has_reaper)
        # On a full disk there may only now be room for the record.
        self._update()

    def _ray_variables(self) -> dict[str, str]:
        # In a file, so that printing the environment does not show it.
        token = self.folder / "token"
        token.write_text(secrets.token_hex(32))
        users = {key: value for key, value in os.environ.items() if key not in _FOREIGN_VARIABLES}
        private = {"RAY_AUTH_TOKEN_PATH": str(token), "RAY_TMPDIR": str(self.folder)}
        return {**_DEFAULTS, **users, **_PRIVATE_CLUSTER, **private}

    def _next_node(self, deadline: float, cancelled: threading.Event) -> NodeStarted:
        assert self._head
        assert self._head.stdout
        while not select.select([self._head.stdout], [], [], 0.1)[0]:
            if cancelled.is_set() or time.monotonic() > deadline:
                raise SessionStartError(
                    f"Ray did not start within the %start_timeout of {self._start_minutes:g} "
                    "minutes. Raise that, or lower %number_of_workers. %session_logs has more."
                )
        if line := self._head.stdout.readline():
            started: NodeStarted = json.loads(line)
            return started
        errors = self._head_errors().strip() or "its process exited"
        cause = (_ERROR_LINE.findall(errors) or errors.splitlines())[-1].rstrip(". ")
        fewer = "On a busy machine, lower %number_of_workers. " * (self._plan.min_nodes > 1)
        raise SessionStartError(f"Ray could not start: {cause}.\n{fewer}%session_logs has more.")

    def _head_errors(self) -> str:
        with contextlib.suppress(OSError):
            return (self.folder / "head.log").read_text(errors="replace")[-20_000:]
        return ""

    def _adopt(self, given: AdoptArguments) -> None:
        self._owner = psutil.Process(given["pid"])

    def _update(self, **changes: object) -> None:
        vars(self._record).update(changes)
        # A full disk must not stop a session from running or ending.
        with contextlib.suppress(OSError):
            self._record.save()


def _is_running(process: psutil.Process) -> bool:
    """psutil compares start times, so a reused process id does not fool it."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
