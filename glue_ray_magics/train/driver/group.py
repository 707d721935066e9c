"""A group of workers: starting it, checking it and ending it."""

from __future__ import annotations

import collections
import time
from collections.abc import Sequence
from typing import Any

import ray

from glue_ray_magics.train.core.framework import Framework
from glue_ray_magics.train.core.messages import Call
from glue_ray_magics.train.core.places import Place
from glue_ray_magics.train.driver.durations import seconds_from
from glue_ray_magics.train.driver.ending import end_workers
from glue_ray_magics.train.driver.nodes import live_nodes, read_offer
from glue_ray_magics.train.driver.placement import Offer, Plan, Shape, make_plan
from glue_ray_magics.train.driver.reservations import TOKEN_MEMORY, Request, Reservation
from glue_ray_magics.train.driver.screen import notebook_shell
from glue_ray_magics.train.errors import TrainingError, WorkerDiedError
from glue_ray_magics.train.worker.actor import Worker

_START_VARIABLE = "GLUE_RAY_WORKER_START_SECONDS"  # A session sets it from its timeouts.
_START_SECONDS = 1200
# How often `recruit` reads the cluster's state, and how long it leaves a node where a start failed.
_LOOK_SECONDS = 1.0
_SHUN_SECONDS = 10.0


class Group:
    """The session's handles on its workers. A `Runner` has one at a time.

    `workers`, `places` and `pids` go by slot. They only grow: a lost worker's slot is not reused.
    """

    def __init__(
        self, shape: Shape, plan: Plan, reservation: Reservation, frameworks: Sequence[Framework]
    ) -> None:
        """`shape` has its GPUs chosen. The group releases `reservation` when it stops."""
        self.shape = shape
        # How many workers the cell asked for: more than the group has after a loss, or after a
        # start at the minimum.
        self.wanted = plan.wanted
        self.workers: list[Any] = []
        self.places: list[Place] = []
        self.pids: list[int] = []
        self.lost: set[int] = set()
        self.has_changed = False  # whether it has lost or gained a worker since it started
        self.reservation = reservation
        self.request = Request()
        self._frameworks = frameworks
        self._job = ray.get_runtime_context().get_job_id()
        self._starting: dict[int, list[Any]] = {}
        self._next_look = 0.0
        self._shunned: dict[str, float] = {}  # until when, by node id
        try:
            ranks = list(map(self._launch, plan.places))
            self.pids = self._await(self.call_all(Call.PROCESS_ID))
            self._await([self.call(r, Call.JOIN, r, self.workers, frameworks) for r in ranks])
        except BaseException:
            self.stop()
            raise

    def _launch(self, place: Place) -> int:
        """Returns the new worker's slot."""
        slot = len(self.workers)
        options = {
            "num_cpus": 0,
            "num_gpus": place.gpus,
            "memory": TOKEN_MEMORY,
            "max_concurrency": 6,
            "max_restarts": 0,
            "scheduling_strategy": self.reservation.strategy_for(slot, place),
        }
        environment = _environment(place, self._frameworks)
        actor = ray.remote(Worker).options(**options)
        worker = actor.remote(environment, self.shape.cpus, place, notebook_shell() is not None)
        self.workers.append(worker)
        self.places.append(place)
        self.pids.append(0)
        return slot

    @property
    def slots(self) -> list[int]:
        """Of the workers that are not lost, those that are still starting included."""
        return [slot for slot in range(len(self.workers)) if slot not in self.lost]

    def give_up(self, slot: int) -> None:
        """End a worker that has died or does not answer. `recruit` then looks for another."""
        if slot in self.lost:
            return
        self.lost.add(slot)
        self.has_changed = True
        self._starting.pop(slot, None)
        self.reservation.vacate(slot)
        self._next_look = 0.0
        end_workers([(self.workers[slot], self.places[slot].node, self.pids[slot])])

    def recruit(self) -> list[int]:
        """Start the workers that the group lacks, as far as there is room. It never waits.

        The supervisor calls it several times a second during a fit. Returns the slots of the new
        workers that have answered `JOIN` since it was last called.
        """
        ready = []
        for slot, calls in list(self._starting.items()):
            if not ray.wait(calls, num_returns=len(calls), timeout=0)[1]:
                try:
                    self.pids[slot] = ray.get(calls)[0]
                except ray.exceptions.RayError:
                    self._shunned[self.places[slot].node.id] = time.monotonic() + _SHUN_SECONDS
                    self.give_up(slot)
                else:
                    del self._starting[slot]
                    ready.append(slot)
        if time.monotonic() >= self._next_look:
            self._fill_vacancies()
            self._next_look = time.monotonic() + _LOOK_SECONDS
        return ready

    def _fill_vacancies(self) -> None:
        offer = self.offer()
        # Ray lists a dead node as alive for some seconds, and a worker sent there never starts.
        for slot in [s for s in self._starting if self.places[s].node not in offer.nodes]:
            self.give_up(slot)
        plan = make_plan(self.shape, offer)
        # A cluster that has shrunk does not change what the cell asked for.
        self.wanted = max(self.wanted, plan.wanted)
        present = collections.Counter(self.places[slot].node for slot in self.slots)
        lacking = self.wanted - sum(present.values())
        for place in plan.places:
            present[place.node] -= 1
            if present[place.node] < 0 < lacking:
                lacking -= 1
                self.request.withdraw()  # it may hold the very GPU that the worker needs
                self.has_changed = True
                slot = self._launch(place)
                joined = self.call(slot, Call.JOIN, slot, self.workers, self._frameworks)
                self._starting[slot] = [self.call(slot, Call.PROCESS_ID), joined]
        if lacking:
            self.request.ask(self.shape, offer, plan, held=len(plan.places))
        else:
            self.request.withdraw()

    def offer(self) -> Offer:
        """The cluster, with the group's own GPUs counted as free."""
        now = time.monotonic()
        return read_offer(
            self.gpus_held(), [n for n, until in self._shunned.items() if now < until]
        )

    def gpus_held(self) -> dict[str, float]:
        """By node id, for every node that the group is on."""
        outside = [self.places[slot] for slot in self.slots if not self.reservation.holds(slot)]
        held: dict[str, float] = collections.defaultdict(float)
        for place in [*self.reservation.places, *outside]:
            held[place.node.id] += place.gpus
        return dict(held)

    def call(self, slot: int, call: Call, *args: object) -> Any:
        """Returns Ray's reference to the answer."""
        return getattr(self.workers[slot], call.value).remote(*args)

    def call_all(self, call: Call, *args: object) -> list[Any]:
        return [self.call(rank, call, *args) for rank in range(len(self.workers))]

    def _await(self, calls: list[Any]) -> list[Any]:
        seconds = seconds_from(_START_VARIABLE, _START_SECONDS)
        pending, deadline = calls, time.monotonic() + seconds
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
                    f"{self.describe(calls.index(pending[0]))} did not start in {seconds:.0f} s. "
                    "Check that the nodes can reach each other's ports, or raise %start_timeout."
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
        process = f"process {self.pids[index]} " if self.pids[index] else ""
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
        ending = [(self.workers[s], self.places[s].node, self.pids[s]) for s in self.slots]
        self.workers = []
        if self.is_connected:
            try:
                end_workers(ending)
            finally:
                self.request.withdraw()
                self.reservation.release()


def _environment(place: Place, frameworks: Sequence[Framework]) -> dict[str, str]:
    # Ray hides the GPUs that a worker was not given only if it was given some.
    environment = {} if place.gpus else {"CUDA_VISIBLE_DEVICES": "-1"}
    for framework in frameworks:
        environment.update(framework.worker_environment())
    return environment
