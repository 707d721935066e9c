"""The actor that keeps a namespace, and the frameworks that it uses, alive between cells.

Cells run in one lasting thread, because frameworks keep state per thread. The actor's
own threads stay free to report on that thread, take its messages and interrupt it.
"""

from __future__ import annotations

import functools
import linecache
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from typing import Any, Callable

import ray

from glue_ray_magics.common import allocator
from glue_ray_magics.train.core.framework import Framework
from glue_ray_magics.train.core.links import Links
from glue_ray_magics.train.core.messages import (
    Cell,
    Event,
    Failure,
    Finished,
    Guests,
    Regrouped,
    Returns,
    Standing,
    Status,
    Wait,
)
from glue_ray_magics.train.core.places import Place
from glue_ray_magics.train.core.rank import WAKE_SECONDS, Rank
from glue_ray_magics.train.data.shards import shard
from glue_ray_magics.train.worker import (
    capture,
    failures,
    invitation,
    totals,
    tracebacks,
)
from glue_ray_magics.train.worker.files import SessionFiles
from glue_ray_magics.train.worker.host import Host
from glue_ray_magics.train.worker.interrupter import Interrupter
from glue_ray_magics.train.worker.members import Members
from glue_ray_magics.train.worker.prompts import Prompts
from glue_ray_magics.train.worker.shell import Shell, start_shell
from glue_ray_magics.train.worker.workspace import Workspace

POLL_SECONDS = 0.25


class Worker:
    """One rank's process. The session calls what `Call` names, and other ranks call `deliver`."""

    def __init__(
        self, environment: dict[str, str], cpus: int | None, place: Place, has_notebook: bool
    ) -> None:
        self._place = place
        self._has_notebook = has_notebook
        node_threads = int(os.environ.get("GLUE_RAY_NODE_THREADS") or place.node.cpus)
        threads = str(cpus or max(1, node_threads // place.neighbours))
        os.environ.update(environment, OMP_NUM_THREADS=threads)
        allocator.keep_freed_memory()
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._load = time.monotonic(), time.process_time(), False
        self._thread = threading.Thread(target=self._serve, name="cells", daemon=True)
        self._thread.start()
        self._interrupter = Interrupter(self._thread)

    def process_id(self) -> int:
        return os.getpid()

    def has_imported(self, modules: list[str]) -> list[str]:
        return [name for name in modules if name in sys.modules]

    def join(self, index: int, workers: list[Any], frameworks: Sequence[Framework]) -> None:
        self._peers = workers  # On old Ray, a method does not keep its actor's handle alive.
        self._rank = Rank(index, [worker.deliver.remote for worker in workers])
        self._workspace = Workspace(frameworks, self._rank)
        self._files = SessionFiles(self._rank)
        self._prompts = Prompts()
        starting = functools.partial(start_shell, self._workspace.namespace, self._has_notebook)
        self._shell: Shell = self._submit(starting).result()
        for framework in frameworks:
            framework.prepare_process(threads=int(os.environ["OMP_NUM_THREADS"]))
        self._links = Links(self._rank, self._place.node.host)
        self._host = host = Host(self._rank, self._links, self._place, self._workspace, self._files)
        self._members: Members = self._submit(lambda: Members(host, frameworks)).result()
        self._shard = functools.partial(shard, self._rank, self._members)
        vars(self._shard).update(
            sum=functools.partial(totals.sum_over_ranks, host, self._members),
            gather=functools.partial(totals.gather_from_ranks, host, self._members),
        )

    def deliver(self, key: Hashable, value: Any) -> None:
        self._rank.mailbox.put(key, value)

    def begin(self, cell: Cell) -> None:
        self._rank.start_cell(cell.number, cell.recovery)
        self._workspace.state.expect_cell(cell)
        self._submit(lambda: self._run(cell))

    def poll(self, answers: dict[int, Any]) -> tuple[list[Event], Status]:
        return self._rank.outbox.poll(answers, POLL_SECONDS), self._status()

    def collect(self) -> Returns:
        returns: Returns = self._submit(
            lambda: self._workspace.collect(self._shell.format)
        ).result()
        return returns

    def salvage(self) -> Returns:
        """As `collect`, from a cell that does not stop. The worker is ended afterwards."""
        return self._workspace.values(self._shell.format)

    def hold(self) -> int:
        return self._rank.gate.hold()

    def stop_at(self, step: int) -> None:
        if self._rank.gate.stop_at(step):
            self._interrupter.interrupt()

    def lose(self, slot: int) -> Standing:
        standing = self._rank.standing  # first, since the news may end the call
        self._rank.lost.add(slot)
        return standing

    def regroup(self, answer: Regrouped, workers: list[Any]) -> None:
        self._peers = workers
        self._rank.peers = [worker.deliver.remote for worker in workers]
        self._rank.mailbox.put((self._rank.cell, Regrouped), answer)

    def expect_guests(self, news: Guests) -> None:
        self._rank.guests.add(news)

    def is_sound(self) -> bool:
        """Whether the frameworks still work after a failure. It may hang if they do not."""
        self._submit(self._links.close).result()
        return bool(self._submit(lambda: all(m.is_usable() for m in self._members)).result())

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

    def _run(self, cell: Cell) -> None:
        failure = None
        try:
            try:
                self._interrupter.allow(cell.number)
                with capture.captured(self._rank), self._shell.running(cell):
                    self._execute(cell)
                # A finished rank's messages must have arrived, or the wait for them would
                # look hopeless.
                while self._rank.last_sent:
                    if ray.wait([self._rank.last_sent[-1]], timeout=WAKE_SECONDS)[0]:
                        self._rank.last_sent.pop()
            finally:
                self._interrupter.refuse()
        except BaseException as error:
            self._links.close()
            failure = _describe(error, self._members)
        self._files.clear()
        self._rank.activity = "failed" if failure else "finished"
        done = Finished(self._workspace.assigned(), failure)
        if self._rank.has_own_totals:
            done.totals = totals.digests(self._workspace.namespace, cell, done.assigned)
        self._rank.outbox.send(done)
        self._workspace.tidy()

    def _execute(self, cell: Cell) -> None:
        rank, workspace = self._rank, self._workspace
        workspace.state.settle()  # first, since a library reads its variables as it is imported
        workspace.namespace.update(
            self._shell.names(), rank=rank.index, world_size=rank.size, shard=self._shard
        )
        self._prompts.start_cell()
        with rank.doing("receiving variables"), self._members.receiving(cell):
            workspace.receive(cell)
        workspace.state.start_cell()
        with self._members.running(cell):
            if cell.guest_of is not None:
                rank.calls, model = cell.guest_of, invitation.model_of(self._host)
                for member in self._members:
                    member.visit(model)
            elif cell.to_widget is not None:
                self._shell.pass_to_widget(cell.to_widget)
            else:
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
        # Another thread in the user's code is running input or a step's Python for the cell.
        elsewhere = [line for stack in stacks.values() if (line := _user_line(stack))]
        blocked = next(filter(None, (member.wait_in(files) for member in self._members)), None)
        is_busy = self._is_busy() and not any(each.spins_while_waiting() for each in self._members)
        if is_busy or (blocked is Wait.STEP and elsewhere):
            blocked = None
        blocked = rank.waiting or blocked
        line = elsewhere[0] if elsewhere and not blocked else _user_line(own)
        return Status(rank.gate.begun + rank.received, rank.activity, blocked, line, rank.progress)


def _stack(frame: Any) -> list[tuple[str, int]]:
    return [(f.f_code.co_filename, line) for f, line in traceback.walk_stack(frame)][::-1]


def _user_line(stack: list[tuple[str, int]]) -> str:
    """The innermost line that comes from a cell, such as "line 3: time.sleep(60)"."""
    for filename, number in reversed(stack):
        if number and tracebacks.is_a_cell(filename):
            return f"line {number}: {linecache.getline(filename, number).strip()}"
    return ""


def _describe(error: BaseException, members: Members) -> Failure:
    hints = list(filter(None, (member.hint(error) for member in members)))
    is_echo = isinstance(error, KeyboardInterrupt) or failures.is_echo(error)
    is_echo = is_echo or any(member.is_echo(error) for member in members)
    return tracebacks.describe(error, hints, is_echo)
