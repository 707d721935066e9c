"""Creates, finds and deletes our RayJobs, and no one else's."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import TypeVar

from glue_ray_magics.backends.kubernetes import marks
from glue_ray_magics.backends.kubernetes.api import Api, Rejected
from glue_ray_magics.backends.kubernetes.record import Record
from glue_ray_magics.link.errors import ClusterError, GlueRayError, NotSupportedError, SettingError
from glue_ray_magics.link.frames import Json, LinkBroken
from glue_ray_magics.session.backend import id_taken

NEEDS_NEWER_KUBERAY = (
    "The KubeRay on this cluster cannot both enforce a token and end a cluster that never comes "
    "up. Sessions need KubeRay 1.6 or later: ask the cluster's owner to upgrade its operator and "
    "its definitions."
)
_NEWER_FIELDS = ("spec.rayClusterSpec.authOptions", "spec.preRunningDeadlineSeconds")
_RETRY_SECONDS = 10.0
_NAME_FREE_SECONDS = 60.0
_KEPT_RECORDS = 10
_KEPT_SECONDS = 7 * 24 * 3600

_Result = TypeVar("_Result")


class RayJobs:
    """The RayJobs of one namespace."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._path = f"/apis/ray.io/v1/namespaces/{api.namespace}/rayjobs"

    def require_kuberay(self) -> None:
        """Anyone who is logged in may ask this, so it comes before the rights."""
        if not self._api.find("/apis/ray.io/v1"):
            raise NotSupportedError(
                f"KubeRay is not installed on Kubernetes at {self._api.server}. Ask the cluster's "
                "owner to install KubeRay 1.6 or later, as docs/kubernetes.md shows."
            )

    def rehearse(self, manifest: Json) -> None:
        """Raise what `create` would, and create nothing."""
        self._post(manifest, dryRun="All")

    def create(self, manifest: Json) -> Record:
        """The name comes from the session's id, so repeating the call cannot make a second."""
        wanted = Record(manifest)
        deadline = time.monotonic() + _NAME_FREE_SECONDS
        while not (made := _retried(lambda: self._post(manifest))):
            other = _retried(lambda: self.get(wanted.name))
            if other and other.run == wanted.run:
                return other
            if (other and not (other.is_ours and other.has_ended)) or time.monotonic() > deadline:
                raise id_taken(wanted.session_id)
            if other:
                self.delete(other)
            time.sleep(0.3)
        return made

    def get(self, name: str) -> Record | None:
        body = self._api.find(f"{self._path}/{name}")
        return Record(body) if body else None

    def again(self, record: Record) -> Record | None:
        """That very RayJob as it is now, and not a later one of its name."""
        now = self.get(record.name)
        return now if now and now.uid == record.uid else None

    def ours(self) -> list[Record]:
        """Oldest first."""
        query = {"labelSelector": f"{marks.MANAGED_BY}={marks.US}"}
        try:
            listed = self._api.call("GET", self._path, params=query)["items"]
        except ClusterError:
            self.require_kuberay()
            raise
        records = [record for record in map(Record, listed) if record.is_ours]
        return sorted(records, key=lambda record: record.created)

    def delete(self, record: Record) -> None:
        """Kubernetes then collects the RayCluster, and with it the pods and the Secret."""
        options = {"propagationPolicy": "Background", "preconditions": {"uid": record.uid}}
        try:
            _retried(lambda: self._api.call("DELETE", f"{self._path}/{record.name}", json=options))
        except (LinkBroken, ClusterError) as fault:
            if not (isinstance(fault, Rejected) and fault.code in (404, 409)):
                raise ClusterError(
                    f"The session's cluster could not be deleted. {fault} It ends by itself when "
                    f"its session does; to end it sooner, run %stop_session {record.session_id}"
                ) from None

    def delete_if_made_from(self, manifest: Json) -> None:
        wanted = Record(manifest)
        record = _retried(lambda: self.get(wanted.name))
        if record and record.run == wanted.run:
            self.delete(record)

    def sweep(self) -> None:
        """KubeRay keeps a finished RayJob for ever. We keep a few, to say why they ended."""
        with contextlib.suppress(LinkBroken, GlueRayError):
            ended = [record for record in self.ours() if record.has_ended]
            ended.sort(key=lambda record: record.finished, reverse=True)
            for newer, record in enumerate(ended):
                if newer >= _KEPT_RECORDS or time.time() - record.finished > _KEPT_SECONDS:
                    self.delete(record)

    def _post(self, manifest: Json, **query: str) -> Record | None:
        """None if the name is taken."""
        # Otherwise an older KubeRay would drop the token's field, and leave the cluster open.
        query["fieldValidation"] = "Strict"
        try:
            return Record(self._api.call("POST", self._path, params=query, json=manifest))
        except Rejected as rejection:
            if rejection.code == 409:
                return None
            if any(f'unknown field "{field}"' in rejection.message for field in _NEWER_FIELDS):
                raise NotSupportedError(NEEDS_NEWER_KUBERAY) from None
            step = "Check %kubernetes_overlay; %kubernetes_manifest shows what was sent."
            raise SettingError(
                f"Kubernetes refused the session's RayJob: {rejection.message.rstrip('.')}. "
                + ("Choose another with %kubernetes_namespace." if rejection.code == 404 else step)
            ) from None


def _retried(request: Callable[[], _Result]) -> _Result:
    deadline = time.monotonic() + _RETRY_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(LinkBroken):
            return request()
        time.sleep(0.5)
    return request()
