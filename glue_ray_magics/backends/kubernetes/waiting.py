"""Waits for a new cluster, and says at each moment what for."""

from __future__ import annotations

import time

from glue_ray_magics.backends.kubernetes.pod_watch import PodWatch
from glue_ray_magics.backends.kubernetes.pods import Stage, Trouble, refused_pod
from glue_ray_magics.backends.kubernetes.ray_jobs import NEEDS_NEWER_KUBERAY, RayJobs
from glue_ray_magics.backends.kubernetes.record import Record
from glue_ray_magics.link.errors import NotSupportedError, SessionStartError
from glue_ray_magics.link.frames import LinkBroken
from glue_ray_magics.session.backend import Listener

_OPERATOR_SECONDS = 60.0
_OUT_OF_REACH_SECONDS = 60.0


class Waiting:
    """One start. The provider calls `until_running`, on the thread that an interrupt reaches."""

    def __init__(self, jobs: RayJobs, pods: PodWatch, listener: Listener, minutes: float) -> None:
        self._jobs = jobs
        self._pods = pods
        self._listener = listener
        self._minutes = minutes
        self._began = time.monotonic()
        self._step = ""
        self._trouble: Trouble | None = None
        self._told: set[str] = set()

    def until_running(self, record: Record) -> Record:
        created = answered = time.monotonic()
        while record.phase != "Running":
            self._check(record)
            time.sleep(min(0.1 + (time.monotonic() - created) / 100, 1.0))
            try:
                now = self._jobs.again(record)
            except LinkBroken:
                if time.monotonic() - answered > _OUT_OF_REACH_SECONDS:
                    raise
                continue
            if not now:
                raise SessionStartError("Someone deleted the session's RayJob while it started.")
            record, answered = now, time.monotonic()
        return record

    def _check(self, record: Record) -> None:
        if not record.asks_for_a_token:
            raise NotSupportedError(NEEDS_NEWER_KUBERAY)
        if record.is_queued and not record.has_ended:
            # KubeRay's deadline, too, counts from the admission.
            self._began = time.monotonic()
            self._show("Queued: waiting for Kueue to admit the session")
            return
        waited = time.monotonic() - self._began
        if not record.phase and waited > min(_OPERATOR_SECONDS, self._minutes * 60):
            raise SessionStartError(
                "KubeRay's definitions are installed, but no operator has picked up the session's "
                "RayJob. Ask the cluster's owner to check that it runs and watches this namespace."
            )
        if waited > self._minutes * 60 or record.missed_its_start:
            raise SessionStartError(self._too_slow())
        if record.has_ended:
            raise SessionStartError(f"The session could not start, because {record.reason}.")
        self._look_for_trouble(record)
        self._show(self._slowest_step(record))

    def _look_for_trouble(self, record: Record) -> None:
        troubles = [refused_pod(record.pod_refusal)] if record.pod_refusal else []
        troubles += self._pods.deaths.values()
        troubles += filter(None, (pod.obstacle() for pod in self._pods.pods))
        self._trouble = min(troubles, key=lambda trouble: trouble.may_pass, default=None)
        if self._trouble and not self._trouble.may_pass:
            cause, next_step = self._trouble.cause, self._trouble.next_step
            raise SessionStartError(f"The session could not start, because {cause}. {next_step}")
        # The scheduler's wording changes as machines come and go; the advice stays.
        if self._trouble and self._trouble.next_step not in self._told:
            self._told.add(self._trouble.next_step)
            self._listener.on_notice(
                f"{self._trouble} Waiting for up to {self._minutes:g} minutes; interrupt to stop."
            )

    def _slowest_step(self, record: Record) -> str:
        pods = self._pods.pods
        if not record.phase or not pods:
            return "Waiting for KubeRay to create the pods"
        slowest = min(pods, key=lambda pod: pod.stage)
        if slowest.stage is Stage.SCHEDULING:
            return "Scheduling the pods"
        if slowest.stage is Stage.PULLING:
            return f"Pulling the image {slowest.image}"
        ready = sum(pod.stage is Stage.READY for pod in pods)
        return f"Ray is starting ({ready} of {len(pods)} pods ready)"

    def _show(self, step: str) -> None:
        if step != self._step:
            self._step = step
            self._listener.on_progress(step)

    def _too_slow(self) -> str:
        late = f"The session's cluster was not ready after {self._minutes:g} minutes"
        if self._trouble:
            return f"{late}, because {self._trouble.cause}. {self._trouble.next_step}"
        return (
            f"{late}. The last step was: {self._step}. If the image is large, raise "
            "%start_timeout; if not, `kubectl get events` may say more."
        )
