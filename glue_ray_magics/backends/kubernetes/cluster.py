"""The cluster that was made for one session."""

from __future__ import annotations

import base64
import contextlib
import math
import time
from collections.abc import Iterator

from glue_ray_magics.backends.jobs.dashboard import Dashboard
from glue_ray_magics.backends.jobs.provider import Cluster
from glue_ray_magics.backends.kubernetes.api import Api
from glue_ray_magics.backends.kubernetes.pod_route import PodRoute
from glue_ray_magics.backends.kubernetes.pod_watch import PodWatch, list_pods
from glue_ray_magics.backends.kubernetes.pods import Pod, Trouble, refused_pod
from glue_ray_magics.backends.kubernetes.ray_jobs import NEEDS_NEWER_KUBERAY, RayJobs
from glue_ray_magics.backends.kubernetes.record import Record
from glue_ray_magics.backends.kubernetes.usage import describe_hours, describe_pods
from glue_ray_magics.backends.kubernetes.waiting import Waiting
from glue_ray_magics.link.errors import (
    GlueRayError,
    NoSessionError,
    NotSupportedError,
    SessionStartError,
)
from glue_ray_magics.link.frames import LinkBroken
from glue_ray_magics.session.backend import Listener

_DASHBOARD_SECONDS = 60.0
_REFUSAL_SECONDS = 5.0  # between reads of the RayJob, however many pods are changing


class OwnCluster(Cluster):
    """A RayJob's cluster, which may be yet to come, or gone."""

    ends_with_session = True

    def __init__(self, api: Api, record: Record) -> None:
        self._api = api
        self._jobs = RayJobs(api)
        self._record = record
        self._pods = PodWatch(api, record.run, self._tell_of_troubles)
        self._listener: Listener | None = None
        self._told: set[str] = set()
        self._head: Pod | None = None
        self._route: PodRoute | None = None
        self._dashboard: Dashboard | None = None
        self._pod_refusal, self._refusal_read_at = "", -math.inf

    def wait_until_ready(self, listener: Listener, minutes: float) -> None:
        self._pods.start()
        self._record = Waiting(self._jobs, self._pods, listener, minutes).until_running(
            self._record
        )
        listener.on_progress("Reaching the head")
        deadline = time.monotonic() + _DASHBOARD_SECONDS
        while not self._route:
            try:
                self.dashboard()
            except LinkBroken:
                # A pod is ready a moment before its dashboard is.
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.2)
        if self._route.is_forwarded:
            listener.on_progress("Using a port-forward: the API server's proxy cannot be used")
        self._listener = listener

    @contextlib.contextmanager
    def naming_a_lost_head(self) -> Iterator[None]:
        """A request that fails in a start may have a better explanation than its own."""
        try:
            yield
        except LinkBroken:
            if reason := self.loss():
                raise SessionStartError(f"The session could not start, because {reason}.") from None
            raise

    def dashboard(self) -> Dashboard:
        if not self._dashboard:
            self._route = self._new_route()
            self._dashboard = Dashboard(self._route)
        return self._dashboard

    def watch(self, listener: Listener) -> None:
        self._listener = listener
        self._pods.start()

    def release(self) -> None:
        self._listener = None
        self._pods.stop()

    def loss(self) -> str | None:
        try:
            record = self._jobs.again(self._record)
            if not record or record.has_ended:
                return self._heads_death() or (
                    record.reason if record else "its RayJob was deleted"
                )
            if record.is_queued:
                reason: str | None = "its RayJob was suspended, as when Kueue preempts it"
            else:
                reason = self._heads_death() or self._heads_absence()
        except (LinkBroken, GlueRayError):
            return None
        if reason:
            # KubeRay would bring up a new head, which no session could use.
            with contextlib.suppress(GlueRayError):
                self.delete()
        return reason

    def details(self) -> dict[str, str]:
        rows = {"RayJob": f"{self._record.name} in namespace {self._api.namespace}"}
        try:
            rows["Pods"] = describe_pods(list_pods(self._api, self._record.run))
            rows["Used so far"] = describe_hours(self.dashboard().nodes(), time.time())
        except (LinkBroken, GlueRayError) as fault:
            rows["Not known"] = str(fault)
        return rows

    def delete(self) -> None:
        self._jobs.delete(self._record)
        self.release()

    def _new_route(self) -> PodRoute:
        record = self._record
        if record.has_ended:
            raise NoSessionError(
                f"Session {record.session_id} ended because {record.reason}. "
                "Its logs went with its pods."
            )
        pods = list_pods(self._api, record.run)
        head = next((pod for pod in pods if pod.is_head and not pod.is_leaving), None)
        if record.phase != "Running" or not head:
            raise NoSessionError("That session is still starting. Try again in a moment.")
        secret = self._api.find(self._api.core_path(f"secrets/{record.cluster_name}"))
        if not secret:
            raise NotSupportedError(NEEDS_NEWER_KUBERAY)
        route = PodRoute(
            self._api, head.name, base64.b64decode(secret["data"]["auth_token"]).decode()
        )
        if not route.choose_way():
            raise NotSupportedError(
                f"Ray in the image {head.image} lets in those who have no token, so anyone in the "
                "cluster could run code in your session. Choose an image with Ray 2.52 or later "
                "that leaves RAY_AUTH_MODE alone."
            )
        self._head = head
        return route

    def _heads_death(self) -> str | None:
        death = self._pods.deaths.get(self._head.uid) if self._head else None
        return _with_next_step(death) if death else None

    def _heads_absence(self) -> str | None:
        """Asks afresh, since the watch may be behind."""
        if not self._head:
            return None
        for pod in list_pods(self._api, self._record.run):
            if pod.uid == self._head.uid and (death := pod.death()):
                return _with_next_step(death)
            if pod.uid == self._head.uid and not pod.is_leaving:
                return None
        return self._heads_death() or f"its head pod {self._head.name} was deleted"

    def _tell_of_troubles(self) -> None:
        """Of the workers. The head's end the session, whose error names them."""
        listener, head = self._listener, self._head
        if not listener or not head:
            return
        news = {uid: death for uid, death in self._pods.deaths.items() if uid != head.uid}
        workers = [pod for pod in self._pods.pods if not pod.is_head]
        troubles = [trouble for pod in workers if (trouble := pod.obstacle())]
        # A pod that a quota keeps the autoscaler from adding shows only in the RayJob.
        if time.monotonic() - self._refusal_read_at > _REFUSAL_SECONDS:
            record = self._jobs.again(self._record)
            self._pod_refusal = record.pod_refusal if record else ""
            self._refusal_read_at = time.monotonic()
        troubles += [refused_pod(self._pod_refusal)] if self._pod_refusal else []
        news |= {trouble.next_step: trouble for trouble in troubles}
        for key, trouble in news.items():
            if key not in self._told:
                listener.on_notice(str(trouble))
        self._told = set(news)


def _with_next_step(death: Trouble) -> str:
    return f"{death.cause}. {death.next_step.rstrip('.')}"
