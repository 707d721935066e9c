"""A group of workers: starting it, checking it and ending it."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from glue_ray_magics.train.driver.placement import Seat, Shape, live_nodes
from glue_ray_magics.train.errors import TrainingError, WorkerDiedError
from glue_ray_magics.train.keras.strategy import ports
from glue_ray_magics.train.worker.actor import Worker

_START_SECONDS = 300
# A worker holds no CPU, so that Ray Data and Ray Train can use them all while it is idle. A token
# of memory marks its node as in use for the autoscaler.
_TOKEN_MEMORY = 2**20


class Group:
    def __init__(self, shape: Shape, seats: list[Seat]) -> None:
        self.shape = shape
        self.seats = seats
        self.pids: list[int] = []
        self._job = ray.get_runtime_context().get_job_id()
        actor = ray.remote(Worker)
        self.workers = [
            actor.options(
                num_cpus=0,
                num_gpus=seat.gpus,
                memory=_TOKEN_MEMORY,
                max_concurrency=6,
                max_restarts=0,
                scheduling_strategy=NodeAffinitySchedulingStrategy(seat.node.id, soft=False),
            ).remote(worker_environment(seat), shape.cpus, seat)
            for seat in seats
        ]
        try:
            self._connect()
        except BaseException:
            self.stop()
            raise

    def _connect(self) -> None:
        hosts = [seat.node.host for seat in self.seats]
        ready = self._await([worker.prepare.remote() for worker in self.workers])
        self.pids = [pid for _, pid in ready]
        addresses = [ports.address(host, port) for host, (port, _) in zip(hosts, ready)]
        self._await(
            [w.join.remote(index, self.workers, addresses) for index, w in enumerate(self.workers)]
        )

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

    def ask_all(self, method: str, seconds: float, *args: Any) -> list[Any] | None:
        """Every worker's answer; None if any fails or is late."""
        try:
            calls = [getattr(worker, method).remote(*args) for worker in self.workers]
            return list(ray.get(calls, timeout=seconds))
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
        for index, call in enumerate([worker.ping.remote() for worker in self.workers]):
            try:
                ray.get(call, timeout=30)
            except ray.exceptions.RayError as error:
                return str(self.death_of(index, error))
        return None

    def describe(self, index: int) -> str:
        node = self.seats[index].node
        process = f"process {self.pids[index]} " if self.pids else ""
        return f"Rank {index} ({process}on node {node.id[:8]} at {node.host})"

    def death_of(self, index: int, error: Exception | None) -> WorkerDiedError:
        text = str(error).lower()
        if self.seats[index].node not in live_nodes() or "node has died" in text:
            cause = "died with its node."
        elif isinstance(error, ray.exceptions.OutOfMemoryError) or "low on memory" in text:
            cause = "was killed by Ray, because its node ran out of memory. Use less data at once."
        elif error is None or isinstance(error, ray.exceptions.GetTimeoutError):
            cause = "stopped answering; it or its node has died."
        else:
            cause = "died: it crashed, was killed, ran out of memory or lost its node."
        return WorkerDiedError(f"{self.describe(index)} {cause}")

    def stop(self) -> None:
        workers, self.workers = self.workers, []
        for worker in workers if self.is_connected else ():
            with contextlib.suppress(ray.exceptions.RayError, ValueError):
                ray.kill(worker)


def worker_environment(seat: Seat) -> dict[str, str]:
    """Makes a worker's `tf.keras` the driver's, and hides GPUs that it was not given."""
    legacy = os.environ.get("TF_USE_LEGACY_KERAS", "0")
    if "tensorflow" in sys.modules:
        # The variable may have changed since TensorFlow read it.
        legacy = str(int(sys.modules["tensorflow"].keras.Model.__module__.startswith("tf_keras")))
    return {"TF_USE_LEGACY_KERAS": legacy, **({} if seat.gpus else {"CUDA_VISIBLE_DEVICES": "-1"})}
