"""A group of workers: starting it, checking it and ending it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from glue_ray_magics.train.core.framework import Framework
from glue_ray_magics.train.core.messages import Call
from glue_ray_magics.train.core.places import Place
from glue_ray_magics.train.driver.placement import Shape, live_nodes
from glue_ray_magics.train.errors import TrainingError, WorkerDiedError
from glue_ray_magics.train.worker.actor import Worker

_START_SECONDS = 300
# A worker holds no CPU, so that Ray Data and Ray Train can use them all while it is idle. A token
# of memory marks its node as in use for the autoscaler.
_TOKEN_MEMORY = 2**20


class Group:
    """The session's handles on its workers. A `Runner` has one at a time.

    `workers`, `places` and `pids` go by slot. They only grow: a lost worker's slot is not reused.
    """

    def __init__(self, shape: Shape, places: list[Place], frameworks: Sequence[Framework]) -> None:
        self.shape = shape
        self.places = places
        self.wanted = len(places)
        self.pids: list[int] = []
        self.lost: set[int] = set()
        self.has_changed = False  # whether it has lost or gained a worker since it started
        self._frameworks = frameworks
        self._job = ray.get_runtime_context().get_job_id()
        self._vacant: list[Place] = []
        self._starting: dict[int, list[Any]] = {}
        self.workers = list(map(self._launch, places))
        try:
            self.pids = self._await(self.call_all(Call.PROCESS_ID))
            ranks = range(len(places))
            self._await([self.call(r, Call.JOIN, r, self.workers, frameworks) for r in ranks])
        except BaseException:
            self.stop()
            raise

    def _launch(self, place: Place) -> Any:
        return (
            ray.remote(Worker)
            .options(
                num_cpus=0,
                num_gpus=place.gpus,
                memory=_TOKEN_MEMORY,
                max_concurrency=6,
                max_restarts=0,
                scheduling_strategy=NodeAffinitySchedulingStrategy(place.node.id, soft=False),
            )
            .remote(_environment(place, self._frameworks), self.shape.cpus, place)
        )

    def give_up(self, slot: int) -> None:
        """End a worker that has died or does not answer. `recruit` then looks for another."""
        self.lost.add(slot)
        self.has_changed = True
        self._vacant.append(self.places[slot])
        with contextlib.suppress(ray.exceptions.RayError, ValueError):
            ray.kill(self.workers[slot])

    def recruit(self) -> list[int]:
        """Start the workers that the group lacks, as far as there is room. It never waits.

        The supervisor calls it several times a second during a fit. Returns the slots of the new
        workers that have answered `JOIN` since it was last called.
        """
        while self._vacant and self._vacant[-1].node in live_nodes():
            slot, place = len(self.workers), self._vacant.pop()
            self.workers.append(self._launch(place))
            self.places.append(place)
            self.pids.append(0)
            self.has_changed = True
            joined = self.call(slot, Call.JOIN, slot, self.workers, self._frameworks)
            self._starting[slot] = [self.call(slot, Call.PROCESS_ID), joined]
        ready = []
        for slot, calls in list(self._starting.items()):
            if not ray.wait(calls, num_returns=len(calls), timeout=0)[1]:
                del self._starting[slot]
                try:
                    self.pids[slot] = ray.get(calls)[0]
                    ready.append(slot)
                except ray.exceptions.RayError:
                    self.lost.add(slot)
        return ready

    def call(self, slot: int, call: Call, *args: object) -> Any:
        """Returns Ray's reference to the answer."""
        return getattr(self.workers[slot], call.value).remote(*args)

    def call_all(self, call: Call, *args: object) -> list[Any]:
        return [self.call(rank, call, *args) for rank in range(len(self.workers))]

    def _await(self, calls: list[Any]) -> list[Any]:
        pending, deadline = calls, time.monotonic() + _START_SECONDS
        while pending:
            done, pending = ray.wait(pending, timeout=0.5)
            for call in done:
                try:
                    ray.get(call)
                except ray.exceptions.RayTaskError as error:
                    where = self.describe(calls.index(call))
                    raise TrainingError(f"{where} could not start: {error.cause!r}") from error
                except ray.exceptions.RayError as error:
                    raise self.death_of(calls.index(call), error) from None
            if pending and time.monotonic() > deadline:
                raise TrainingError(
                    f"{self.describe(calls.index(pending[0]))} did not start in "
                    f"{_START_SECONDS} s. Check that its GPUs are free, and that the nodes can "
                    "reach each other's ports."
                )
        return list(ray.get(calls))

    def ask_all(self, call: Call, seconds: float, *args: object) -> list[Any] | None:
        """Every worker's answer; None if any fails or is late."""
        try:
            return list(ray.get(self.call_all(call, *args), timeout=seconds))
        except ray.exceptions.RayError:
            return None

    @property
    def is_connected(self) -> bool:
        """False once the driver has left the Ray job that the workers belonged to."""
        return bool(ray.is_initialized() and ray.get_runtime_context().get_job_id() == self._job)

    def find_death(self) -> str | None:
        """What has happened to the group since it was last used, if anything."""
        if not self.is_connected:
            return "Ray was shut down, and the workers with it."
        for index, call in enumerate(self.call_all(Call.PROCESS_ID)):
            try:
                ray.get(call, timeout=30)
            except ray.exceptions.RayError as error:
                return str(self.death_of(index, error))
        return None

    def describe(self, index: int, rank: int | None = None) -> str:
        """`rank` is the worker's present one, if that may not be its slot."""
        node = self.places[index].node
        process = f"process {self.pids[index]} " if self.pids else ""
        shown = index if rank is None else rank
        return f"Rank {shown} ({process}on node {node.id[:8]} at {node.host})"

    def death_of(
        self, index: int, error: Exception | None, rank: int | None = None
    ) -> WorkerDiedError:
        text = str(error).lower()
        if self.places[index].node not in live_nodes() or "node has died" in text:
            cause = "died with its node."
        elif isinstance(error, ray.exceptions.OutOfMemoryError) or "low on memory" in text:
            cause = "was killed by Ray, because its node ran out of memory. Use less data at once."
        elif error is None or isinstance(error, ray.exceptions.GetTimeoutError):
            cause = "stopped answering; it or its node has died."
        else:
            cause = "died: it crashed, was killed, ran out of memory or lost its node."
        return WorkerDiedError(f"{self.describe(index, rank)} {cause}")

    def stop(self) -> None:
        workers, self.workers = self.workers, []
        for worker in workers if self.is_connected else ():
            with contextlib.suppress(ray.exceptions.RayError, ValueError):
                ray.kill(worker)


def _environment(place: Place, frameworks: Sequence[Framework]) -> dict[str, str]:
    # Ray hides the GPUs that a worker was not given only if it was given some.
    environment = {} if place.gpus else {"CUDA_VISIBLE_DEVICES": "-1"}
    for framework in frameworks:
        environment.update(framework.worker_environment())
    return environment
