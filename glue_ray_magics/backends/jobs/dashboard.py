"""The few requests that we make of a Ray dashboard.

They raise LinkBroken for a fault that may pass, and ClusterError when we are refused.
"""

from __future__ import annotations

import contextlib
import io
import os
import ssl
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

import requests

from glue_ray_magics.backends.jobs.address import Address, Token, extra_headers, find_token
from glue_ray_magics.backends.jobs.faults import describe_fault, is_timeout, not_ray
from glue_ray_magics.common.redact import redact
from glue_ray_magics.link.errors import ClusterError, GlueRayError, SettingError
from glue_ray_magics.link.frames import LinkBroken

_FIRST_CONTACT_SECONDS = (4.0, 5.0)  # to connect, and between bytes of the answer
_USUAL_SECONDS = (10.0, 15.0)
_SUBMIT_SECONDS = (10.0, 60.0)
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")


class Dashboard:
    """An HTTP client for one dashboard. The back end, `Job` and the link's threads call it."""

    def __init__(self, address: Address, authority: str | None = None) -> None:
        self.address = address
        self.token: Token | None = None  # sent only once the server has asked for one
        self._http = requests.Session()
        # Read the environment once: that is slow, and .netrc would displace Ray's token.
        self._http.trust_env = False
        self._http.proxies = requests.utils.get_environ_proxies(address.url)
        self._http.verify = _authority(authority) if address.url.startswith("https") else True
        self._http.headers["Cache-Control"] = "no-cache"
        if address.login:
            self._http.headers["Authorization"] = address.login
        self._http.headers.update(extra_headers())

    def ray_version(self) -> str:
        response = self._request("GET", "/api/version", seconds=_FIRST_CONTACT_SECONDS)
        if response.status_code >= 500:
            raise self._failure(response)
        with contextlib.suppress(ValueError, TypeError, KeyError):
            return str(response.json()["ray_version"])
        seen = f"/api/version gave HTTP {response.status_code} and no Ray version"
        raise LinkBroken(not_ray(self.address, seen))

    def submit(self, job: dict[str, Any]) -> None:
        response = self._request("POST", "/api/jobs/", seconds=_SUBMIT_SECONDS, json=job)
        # After a lost answer, the second try finds the first one's job.
        if not response.ok and "already exists" not in response.text:
            raise self._failure(response)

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

    def put_package(self, name: str, data: bytes) -> None:
        response = self._request("PUT", f"/api/packages/gcs/{name}", body=data)
        if not response.ok:
            raise self._failure(response)

    def expire_packages(self, names: Iterable[str]) -> None:
        """Have Ray delete these in ten minutes, if it can be reached.

        The API cannot delete. But asking after a package pins it, and Ray deletes a package when
        its last pin runs out.
        """
        with contextlib.suppress(LinkBroken, GlueRayError):
            for name in names:
                self._request("GET", f"/api/packages/gcs/{name}", seconds=(2.0, 2.0))

    def live_nodes(self) -> list[str]:
        response = self._request("GET", "/api/v0/nodes")
        try:
            nodes = self._json(response, dict)["data"]["result"]["result"]
            return [node["node_id"] for node in nodes if node["state"] == "ALIVE"]
        except (KeyError, TypeError):
            raise self._failure(response) from None

    def log_names(self, node_id: str, pattern: str) -> list[str]:
        response = self._request(
            "GET", "/api/v0/logs", params={"node_id": node_id, "glob": pattern}
        )
        try:
            groups = self._json(response, dict)["data"]["result"]
            return [name for names in groups.values() for name in names]
        except (KeyError, TypeError, AttributeError):
            raise self._failure(response) from None

    def log_file(self, node_id: str, name: str) -> bytes:
        query = {"node_id": node_id, "filename": name, "lines": "-1"}
        response = self._request("GET", "/api/v0/logs/file", params=query)
        # Older Ray reports a failure as a success whose text begins with "0".
        if not response.ok or response.content.startswith(b"0"):
            raise self._failure(response)
        return response.content

    def _request(
        self, method: str, path: str, *, seconds: tuple[float, float] = _USUAL_SECONDS, **more: Any
    ) -> requests.Response:
        sent = self.token
        response = self._send(method, path, seconds, **more)
        if response.status_code in (401, 403):
            # Read it anew each time: tokens are rotated, and a mistaken one gets corrected.
            self.token = find_token()
            if self.token != sent:
                response = self._send(method, path, seconds, **more)
        if response.status_code in (401, 403):
            raise ClusterError(self._refusal(response))
        if response.is_redirect:
            # Following it would hand our headers to whoever it names.
            target = urlsplit(urljoin(response.url, response.headers["Location"]))
            raise LinkBroken(
                f"{self.address.url} redirects to {target.scheme}://"
                f"{target.netloc.rpartition('@')[2]}{target.path}. If that is the dashboard, give "
                "%cluster its address; if it is a login page, put your credentials in "
                "RAY_JOB_HEADERS."
            )
        return response

    def _send(
        self,
        method: str,
        path: str,
        seconds: tuple[float, float],
        body: bytes = b"",
        again: bool = True,
        **more: Any,
    ) -> requests.Response:
        headers = {}
        if token := self.token:
            taken = "Authorization" in self._http.headers
            headers["X-Ray-Authorization" if taken else "Authorization"] = f"Bearer {token.value}"
        try:
            return self._http.request(
                method,
                self.address.url + path,
                headers=headers,
                # From a file, the time limit holds for each block and not for the whole body.
                data=io.BytesIO(body) if len(body) > 2**16 else body or None,
                timeout=seconds,
                allow_redirects=False,
                **more,
            )
        except OSError as error:  # which requests' own errors are
            # Servers close idle connections as they please, and every request here can be repeated.
            if again and not is_timeout(error):
                return self._send(method, path, seconds, body, again=False, **more)
            proxied = bool(requests.utils.select_proxy(self.address.url, self._http.proxies))
            raise LinkBroken(describe_fault(self.address, error, proxied=proxied)) from None

    def _json(self, response: requests.Response, kind: type) -> Any:
        with contextlib.suppress(ValueError):
            if response.ok and isinstance(value := response.json(), kind):
                return value
        raise self._failure(response)

    def _refusal(self, response: requests.Response) -> str:
        refused = f"{self.address.url} refused"
        if self.token:
            return (
                f"{refused} the token from {self.token.source} (HTTP {response.status_code}). "
                "Set RAY_AUTH_TOKEN to this cluster's token."
            )
        return (
            f"{refused} the request (HTTP {response.status_code}), and no token was found. Set "
            "RAY_AUTH_TOKEN to the cluster's token or, for a proxy in front of it, RAY_JOB_HEADERS."
        )

    def _failure(self, response: requests.Response) -> LinkBroken:
        code, url = response.status_code, self.address.url
        if code == 413:
            return LinkBroken(f"A proxy before {url} limits request bodies. Let it accept 1 MB.")
        if code in (502, 503, 504):
            return LinkBroken(
                f"The proxy at {url} cannot reach Ray's dashboard (HTTP {code}). "
                "Check that the cluster's head is running."
            )
        last_line = (response.text.strip().splitlines() or [""])[-1]
        if self.token:
            last_line = last_line.replace(self.token.value, "***")
        path = urlsplit(response.url).path
        return LinkBroken(f"{url} answered {path} with HTTP {code}: {redact(last_line)[:300]}")


def _authority(named: str | None) -> str | bool:
    path = named or next(filter(None, map(os.environ.get, _CA_VARIABLES)), None)
    if not path:
        return True
    path = os.path.expanduser(path)
    try:
        if not os.path.isdir(path):
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError as error:
        raise SettingError(
            f"{path} cannot be read as PEM certificates ({error.strerror}). "
            "Name the file of the authority that signed the cluster's certificate."
        ) from None
    return path
