"""The few requests that we make of a Ray dashboard.

They raise LinkBroken for a fault that may pass, and ClusterError when we are refused.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

import requests

from glue_ray_magics.backends.jobs.faults import describe_fault, not_ray
from glue_ray_magics.backends.jobs.route import USUAL_SECONDS, Route, Seconds
from glue_ray_magics.link.errors import GlueRayError
from glue_ray_magics.link.frames import Bytes, LinkBroken

_FIRST_CONTACT_SECONDS = (4.0, 5.0)
_SUBMIT_SECONDS = (10.0, 60.0)
_LOG_FILE = "/api/v0/logs/file"
_LARGE_FILE_SECONDS = 600  # Ray's own limit of 30 is too short for a slow line


class Dashboard:
    """An HTTP client for one dashboard. The back end, `Job` and the link's threads call it."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self.passes_binary_files = True  # until the link finds otherwise

    def ray_version(self) -> str:
        response = self._request("GET", "/api/version", seconds=_FIRST_CONTACT_SECONDS)
        if response.status_code >= 500:
            raise self._route.failure(response)
        with contextlib.suppress(ValueError, TypeError, KeyError):
            return str(response.json()["ray_version"])
        seen = f"/api/version gave HTTP {response.status_code} and no Ray version"
        raise LinkBroken(not_ray(self._route.address, seen))

    def submit(self, job: dict[str, Any]) -> None:
        response = self._request("POST", "/api/jobs/", seconds=_SUBMIT_SECONDS, json=job)
        # After a lost answer, the second try finds the first one's job.
        if not response.ok and "already exists" not in response.text:
            raise self._route.failure(response)

    def job(self, job_id: str) -> dict[str, Any] | None:
        response = self._request("GET", f"/api/jobs/{quote(job_id, safe='')}")
        # An ingress with no head behind it says 404 too.
        if response.status_code == 404 and f"{job_id} does not exist" in response.text:
            return None
        return dict(self._json(response, dict))

    def jobs(self) -> list[dict[str, Any]]:
        return list(self._json(self._request("GET", "/api/jobs/"), list))

    def stop_job(self, job_id: str) -> None:
        self._json(self._request("POST", f"/api/jobs/{quote(job_id, safe='')}/stop"), dict)

    def job_log(self, job_id: str) -> str:
        response = self._request("GET", f"/api/jobs/{quote(job_id, safe='')}/logs")
        return str(self._json(response, dict).get("logs", ""))

    def put_package(self, name: str, *pieces: Bytes) -> None:
        response = self._request("PUT", f"/api/packages/gcs/{name}", body=list(pieces))
        if not response.ok:
            raise self._route.failure(response)

    def expire_packages(self, names: Iterable[str]) -> None:
        """Have Ray delete these in ten minutes, if it can be reached.

        The API cannot delete. But asking after a package pins it, and Ray deletes a package when
        its last pin runs out.
        """
        with contextlib.suppress(LinkBroken, GlueRayError):
            for name in names:
                self._request("GET", f"/api/packages/gcs/{name}", seconds=(2.0, 2.0))

    def nodes(self) -> list[dict[str, Any]]:
        """The dead ones too."""
        response = self._request("GET", "/api/v0/nodes", params={"limit": 10_000, "detail": 1})
        try:
            return list(self._json(response, dict)["data"]["result"]["result"])
        except (KeyError, TypeError):
            raise self._route.failure(response) from None

    def live_nodes(self) -> list[str]:
        return [node["node_id"] for node in self.nodes() if node.get("state") == "ALIVE"]

    def log_names(self, node_id: str, pattern: str) -> list[str]:
        response = self._request(
            "GET", "/api/v0/logs", params={"node_id": node_id, "glob": pattern}
        )
        try:
            groups = self._json(response, dict)["data"]["result"]
            return [name for names in groups.values() for name in names]
        except (KeyError, TypeError, AttributeError):
            raise self._route.failure(response) from None

    def log_file(self, node_id: str, name: str) -> bytes:
        response = self._request("GET", _LOG_FILE, params=_whole_file(node_id, name))
        # Older Ray reports a failure as a success whose text begins with "0".
        if not response.ok or response.content.startswith(b"0"):
            raise self._route.failure(response)
        return response.content

    def large_log_file(self, node_id: str, name: str) -> bytes:
        """For encrypted bytes, which no proxy should try to compress. The caller checks them."""
        query = {**_whole_file(node_id, name), "timeout": _LARGE_FILE_SECONDS}
        plain = {"Accept-Encoding": "identity"}
        try:
            with self._request(
                "GET", _LOG_FILE, params=query, headers=plain, stream=True
            ) as answer:
                if not answer.ok:
                    raise self._route.failure(answer)
                # `content` would read 10 KB at a time.
                return b"".join(answer.iter_content(2**20))
        except OSError as error:
            raise LinkBroken(describe_fault(self._route.address, error, proxied=False)) from None

    def _request(
        self, method: str, path: str, *, seconds: Seconds = USUAL_SECONDS, **more: Any
    ) -> requests.Response:
        return self._route.request(method, path, seconds, **more)

    def _json(self, response: requests.Response, kind: type) -> Any:
        with contextlib.suppress(ValueError):
            if response.ok and isinstance(value := response.json(), kind):
                return value
        raise self._route.failure(response)


def _whole_file(node_id: str, name: str) -> dict[str, str]:
    return {"node_id": node_id, "filename": name, "lines": "-1"}
