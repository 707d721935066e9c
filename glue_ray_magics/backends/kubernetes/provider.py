"""Makes and finds sessions' clusters on Kubernetes."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from functools import cached_property
from typing import TYPE_CHECKING

from glue_ray_magics.backends.jobs.provider import Cluster
from glue_ray_magics.backends.kubernetes.api import Api
from glue_ray_magics.backends.kubernetes.cluster import OwnCluster
from glue_ray_magics.backends.kubernetes.login import Login
from glue_ray_magics.backends.kubernetes.manifest import ray_job_manifest
from glue_ray_magics.backends.kubernetes.marks import ray_job_name
from glue_ray_magics.backends.kubernetes.ray_jobs import RayJobs
from glue_ray_magics.backends.kubernetes.record import Record
from glue_ray_magics.backends.kubernetes.rights import require_rights
from glue_ray_magics.link.errors import GlueRayError, NoSessionError
from glue_ray_magics.link.frames import Json, LinkBroken
from glue_ray_magics.link.spec import SessionSpec
from glue_ray_magics.session.backend import Finding, Listener, SessionSummary

if TYPE_CHECKING:
    from glue_ray_magics.settings.settings import Settings

_DISCARD_SECONDS = 10.0


class KubernetesProvider:
    """The `Provider` for `%cluster kubernetes`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.place = "Kubernetes"
        # The first use raises it, where `glue-ray doctor` can list it.
        with contextlib.suppress(GlueRayError):
            context = self._api.login.context or "this cluster"
            self.place = f"Kubernetes ({context}, namespace {self._api.namespace})"

    @contextlib.contextmanager
    def create(self, spec: SessionSpec, listener: Listener) -> Iterator[Cluster]:
        manifest = ray_job_manifest(spec, self._settings)
        listener.on_progress("Checking KubeRay and your rights")
        jobs = RayJobs(self._api)
        jobs.require_kuberay()
        require_rights(self._api)
        listener.on_progress(f"Creating the RayJob {manifest['metadata']['name']}")
        creation, cluster = _Creation(jobs, manifest), None
        try:
            cluster = OwnCluster(self._api, creation.run())
            threading.Thread(target=jobs.sweep, daemon=True).start()
            with cluster.naming_a_lost_head():
                cluster.wait_until_ready(listener, self._settings["start_timeout"])
                yield cluster
        except BaseException:
            if cluster:
                cluster.release()
            if not creation.discard():
                listener.on_notice(
                    "Kubernetes has not confirmed that the session's cluster is deleted. It ends "
                    f"by itself within minutes, or at once with %stop_session {spec.session_id}"
                )
            raise

    def find(self, session_id: str) -> Cluster:
        record = RayJobs(self._api).get(ray_job_name(session_id))
        if not record or not record.is_ours:
            raise NoSessionError(
                f"{self.place} has no session {session_id}. %list_sessions shows those that it has."
            )
        return OwnCluster(self._api, record)

    def list_sessions(self) -> list[SessionSummary]:
        return [record.summary() for record in RayJobs(self._api).ours()]

    def diagnose(self) -> list[Finding]:
        checks: dict[str, Callable[[], str]] = {
            "login": self._check_login,
            "KubeRay": self._check_kuberay,
            "rights": self._check_rights,
            "version and manifest": self._check_manifest,
        }
        findings = []
        for check, run in checks.items():
            try:
                findings.append(Finding(check, True, run()))
            except (LinkBroken, GlueRayError) as error:
                # Each check needs those before it.
                return [*findings, Finding(check, False, str(error))]
        return findings

    @cached_property
    def _api(self) -> Api:
        login = Login(self._settings["kubernetes_context"], self._settings.environment)
        return Api(login, self._settings["kubernetes_namespace"] or login.namespace)

    def _check_login(self) -> str:
        self._api.call("GET", "/apis")
        version = self._api.call("GET", "/version").get("gitVersion")
        return f"{self.place}, {version} at {self._api.server}"

    def _check_kuberay(self) -> str:
        RayJobs(self._api).require_kuberay()
        return "its definitions are installed"

    def _check_rights(self) -> str:
        if missing := require_rights(self._api):
            return f"enough, though you may not {', '.join(map(str, missing))}"
        return "all that the Role gives"

    def _check_manifest(self) -> str:
        RayJobs(self._api).rehearse(ray_job_manifest(self._settings.to_spec([]), self._settings))
        return "KubeRay's definitions are of 1.6 or later, and accept a session's RayJob"


class _Creation:
    """One create call. It has a thread, so that an interrupt cannot leave its outcome unknown."""

    def __init__(self, jobs: RayJobs, manifest: Json) -> None:
        self._jobs = jobs
        self._manifest = manifest
        self._made: Future[Record] = Future()
        self._discarded = threading.Event()

    def run(self) -> Record:
        threading.Thread(target=self._create, daemon=True).start()
        return self._made.result()

    def discard(self) -> bool:
        """Whether nothing is left. After that, or a second interrupt, the thread goes on trying."""
        deleting = threading.Thread(target=self._delete, daemon=True)
        deleting.start()
        deleting.join(_DISCARD_SECONDS)
        return self._discarded.is_set()

    def _create(self) -> None:
        if self._made.set_running_or_notify_cancel():
            try:
                self._made.set_result(self._jobs.create(self._manifest))
            except Exception as error:
                self._made.set_exception(error)

    def _delete(self) -> None:
        with contextlib.suppress(LinkBroken, GlueRayError):
            if not self._made.cancel():
                wait([self._made])
                self._jobs.delete_if_made_from(self._manifest)
            self._discarded.set()
