"""The actor that keeps TensorFlow, one strategy and a namespace alive between cells.

Cells run in one lasting thread, because TensorFlow and Keras keep state per thread. The actor's
own threads stay free to report on that thread, take its mail and interrupt it.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib.util
import json
import linecache
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any, Callable

import ray

import glue_ray_magics
from glue_ray_magics.keras_state import keras_mix
from glue_ray_magics.link.errors import GlueRayError
from glue_ray_magics.train.core.messages import Cell, Failure, Finished, Notice, Returns, Status
from glue_ray_magics.train.core.rank import WAKE_SECONDS, Rank
from glue_ray_magics.train.core.shared_sum import SharedSum
from glue_ray_magics.train.data.shards import shard
from glue_ray_magics.train.driver.placement import Seat
from glue_ray_magics.train.errors import TrainingError
from glue_ray_magics.train.keras import tf_private
from glue_ray_magics.train.keras.strategy import ports
from glue_ray_magics.train.worker import capture
from glue_ray_magics.train.worker.files import SessionFiles
from glue_ray_magics.train.worker.workspace import Workspace

POLL_SECONDS = 0.25
# Frames that a user need not see: ours, and the wrapper that Ray puts around an actor's methods.
_HIDDEN = (glue_ray_magics.__path__[0], os.path.join(*ray.__path__, "util"))
_ECHOES = ("UnavailableError", "AbortedError", "CancelledError", "DeadlineExceededError")


class Worker:
    def __init__(self, environment: dict[str, str], cpus: int | None, seat: Seat) -> None:
        self._seat = seat
        node_threads = int(os.environ.get("GLUE_RAY_NODE_THREADS") or seat.node.cpus)
        threads = str(cpus or max(1, node_threads // seat.neighbours))
        os.environ.update(environment, OMP_NUM_THREADS=threads, TF_NUM_INTRAOP_THREADS=threads)
        os.environ["MPLBACKEND"] = f"module://{__package__}.plot_backend"
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._load = time.monotonic(), time.process_time(), False
        self._interruptible = False
        self._interrupt_lock = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="cells", daemon=True)
        self._thread.start()

    def prepare(self) -> tuple[int, int]:
        """Import TensorFlow, if there is one. Returns a free port for it, and the process id."""
        self._has_tensorflow = importlib.util.find_spec("tensorflow") is not None
        if self._has_tensorflow:
            self._submit(lambda: importlib.import_module("tensorflow")).result()
        self._port = ports.free_port(self._seat.node.host)
        return self._port, os.getpid()

    def join(self, index: int, workers: list[Any], addresses: list[str]) -> None:
        self._peers = workers  # On old Ray, a method does not keep its actor's handle alive.
        self._rank = Rank(index, [worker.deliver.remote for worker in workers])
        self._workspace = Workspace(reports=self._rank.is_chief)
        self._files = SessionFiles(self._rank)
        cluster = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
        os.environ["TF_CONFIG"] = json.dumps(cluster)
        if self._has_tensorflow:
            self._submit(self._start_tensorflow).result()

    def _start_tensorflow(self) -> None:
        from glue_ray_magics.train.keras import keras_patch
        from glue_ray_magics.train.keras.strategy import steps

        capture.quieten_frameworks()
        self._rank.strategy = steps.make_strategy(self._seat.gpus)
        if self._rank.size > 1 and not self._seat.gpus:
            self._rank.shared_sum = SharedSum.connect(self._rank)
        if self._seat.node.host == "127.0.0.1" and not ports.keep_to_loopback(self._port):
            warning = (
                f"TensorFlow listens on port {self._port} of every network interface, without "
                "authentication, and this system would not let it be closed. Use a firewall."
            )
            self._rank.outbox.send(Notice(warning))
        keras_patch.install(self._rank, self._workspace, self._files)
        # A full collection over TensorFlow's modules would hold up every rank for 0.4 seconds.
        gc.freeze()

    def ping(self) -> None:
        pass

    def deliver(self, key: Hashable, value: Any) -> None:
        self._rank.mailbox.put(key, value)

    def begin(self, cell: Cell) -> None:
        self._rank.start_cell(cell.number)
        self._submit(lambda: self._run(cell))

    def poll(self, answers: dict[int, Any]) -> tuple[list[Any], Status]:
        return self._rank.outbox.poll(answers, POLL_SECONDS), self._status()

    def collect(self, with_state: bool) -> Returns:
        returns: Returns = self._submit(lambda: self._workspace.collect(with_state)).result()
        return returns

    def hold(self) -> int:
        return self._rank.gate.hold()

    def stop_at(self, step: int) -> None:
        with self._interrupt_lock:
            if self._rank.gate.stop_at(step) and self._interruptible:
                self._interruptible = False
                thread = ctypes.c_ulong(self._thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    thread, ctypes.py_object(KeyboardInterrupt)
                )

    def is_sound(self) -> bool:
        """Whether the collectives still work after a failure. It hangs if the ranks disagree."""
        if self._rank.strategy is None:
            return True
        from glue_ray_magics.train.keras.strategy import steps

        return bool(self._submit(lambda: steps.collectives_work(self._rank)).result())

    def _submit(self, job: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((job, future))
        return future

    def _serve(self) -> None:
        while True:
            job, future = self._jobs.get()
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
            del job, future

    def _refuse_interrupts(self) -> None:
        with self._interrupt_lock:
            self._interruptible = False
        # One that is on its way lands at this call. Withdrawing it instead would leave CPython
        # 3.11 checking for it for ever, which hangs a profiled cell.
        threading.current_thread()

    def _run(self, cell: Cell) -> None:
        failure = None
        try:
            try:
                self._interruptible = True
                with capture.captured(self._rank):
                    self._execute(cell)
                # Mail from a rank that has finished must have arrived, or the wait for it would
                # look hopeless.
                while self._rank.last_sent:
                    if ray.wait([self._rank.last_sent[-1]], timeout=WAKE_SECONDS)[0]:
                        self._rank.last_sent.pop()
            finally:
                self._refuse_interrupts()
        except BaseException as error:
            failure = _describe(error)
        self._files.clear()
        self._rank.activity = "failed" if failure else "finished"
        self._rank.outbox.send(Finished(self._workspace.assigned(), self._rank.gate.begun, failure))

    def _execute(self, cell: Cell) -> None:
        rank, workspace = self._rank, self._workspace
        if os.path.isdir(cell.directory):
            os.chdir(cell.directory)
            if cell.directory not in sys.path:
                sys.path.append(cell.directory)
        workspace.namespace.update(
            strategy=rank.strategy,
            rank=rank.index,
            world_size=rank.size,
            shard=lambda data, **options: shard(rank, data, **options),
            display=capture.display,
            get_ipython=_no_ipython,
        )
        scope = contextlib.nullcontext if rank.strategy is None else rank.strategy.scope
        with scope(), rank.doing("receiving variables"):
            workspace.receive(cell)
        with scope() if cell.scope else contextlib.nullcontext():
            workspace.execute()

    def _is_busy(self) -> bool:
        """Whether the process was computing lately, which tells a long step from a wait in it."""
        then, spent, was_busy = self._load
        now = time.monotonic()
        if now - then > 1:
            self._load = now, time.process_time(), time.process_time() - spent > 0.1 * (now - then)
        return was_busy

    def _status(self) -> Status:
        rank = self._rank
        # No variable may hold the frames: with this one among them, they would form a cycle that
        # keeps every thread's arrays until the next full collection.
        stacks = {thread: _stack(frame) for thread, frame in sys._current_frames().items()}
        own = stacks.pop(self._thread.ident or 0)
        files = [filename for filename, _ in own]
        # Another thread in the user's code is a generator or a `py_function` that the cell awaits.
        elsewhere = [line for stack in stacks.values() if (line := _user_line(stack))]
        blocked = None
        is_busy = self._is_busy()
        if rank.waiting or (tf_private.is_in_collective(files) and not is_busy):
            blocked = "peers"
        elif tf_private.is_in_graph(files) and not (elsewhere or is_busy):
            blocked = "graph"
        line = elsewhere[0] if elsewhere and not blocked else _user_line(own)
        return Status(rank.gate.begun + rank.received, rank.activity, blocked, line, rank.progress)


def _no_ipython() -> None:
    raise TrainingError(
        "Magics and ! commands do not run on the workers. Move them to an ordinary cell, or use "
        "subprocess.run() here."
    )


def _stack(frame: Any) -> list[tuple[str, int]]:
    return [(f.f_code.co_filename, line) for f, line in traceback.walk_stack(frame)][::-1]


def _user_line(stack: list[tuple[str, int]]) -> str:
    """The innermost line that comes from a cell, such as "line 3: time.sleep(60)"."""
    for filename, number in reversed(stack):
        entry = linecache.cache.get(filename, ())
        if len(entry) == 4 and entry[1] is None and number:
            return f"line {number}: {linecache.getline(filename, number).strip()}"
    return ""


def _describe(error: BaseException) -> Failure:
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(_HIDDEN)]
    # The summary's text, since `str(error)` runs the user's code and may raise in turn.
    kind, message = type(error).__name__, str(summary).strip()
    if keras_mix.mixes_keras_versions(error):
        message += f"\n{keras_mix.HINT}"
    from_tensorflow = type(error).__module__.startswith("tensorflow")
    is_echo = isinstance(error, KeyboardInterrupt) or (
        from_tensorflow and (kind in _ECHOES or "Collective ops is aborted" in message)
    )
    return Failure(
        kind, message, "".join(summary.format()), is_echo, isinstance(error, GlueRayError)
    )
