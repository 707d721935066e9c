"""The route to the dashboard on a head pod, through the API server."""

from __future__ import annotations

import contextlib
from typing import Any

import requests

from glue_ray_magics.backends.jobs.address import DASHBOARD_PORT, Address
from glue_ray_magics.backends.jobs.faults import causes, describe_answer
from glue_ray_magics.backends.jobs.route import Refused, Seconds, send
from glue_ray_magics.backends.kubernetes.api import Api, Forbidden, status_message
from glue_ray_magics.backends.kubernetes.port_forward import forwarding_http
from glue_ray_magics.common.redact import redact
from glue_ray_magics.link.frames import LinkBroken

# A firewall drops the proxy's packets, so waiting is the only way to learn of it.
_PROBE_SECONDS = (5.0, 3.0)


class PodRoute:
    """The `Route` on Kubernetes: the API server's proxy or, failing that, a port-forward."""

    def __init__(self, api: Api, pod: str, token: str) -> None:
        self.address = Address(f"pod {pod}", DASHBOARD_PORT)
        self._api = api
        self._pod = pod
        self._token = token
        self._proxy_path = api.core_path(f"pods/{pod}:{DASHBOARD_PORT}/proxy")
        self._forwarded: requests.Session | None = None

    @property
    def is_forwarded(self) -> bool:
        return self._forwarded is not None

    def choose_way(self) -> bool:
        """Find a way to the dashboard, and return whether it refuses those who have no token."""
        try:
            return self._probe(None)
        except (LinkBroken, Forbidden) as error:
            fault = error
        forwarded = forwarding_http(self._api, self._pod, DASHBOARD_PORT)
        try:
            is_closed = self._probe(forwarded)
        except (LinkBroken, Forbidden) as second:
            if isinstance(fault, Forbidden) and isinstance(second, Forbidden):
                raise fault from None
            raise LinkBroken(
                f"Ray's dashboard cannot be reached, by the API server's proxy ({fault}) or by a "
                f"port-forward ({second}). Let the control plane reach port {DASHBOARD_PORT} of "
                "the pods."
            ) from None
        if "connection refused" in str(fault):  # the dashboard may have opened in between
            with contextlib.suppress(LinkBroken):
                return self._probe(None)
        self._forwarded = forwarded
        return is_closed

    def request(self, method: str, path: str, seconds: Seconds, **more: Any) -> requests.Response:
        # The API server takes Authorization for itself.
        headers = {**more.pop("headers", {}), "X-Ray-Authorization": f"Bearer {self._token}"}
        response = self._send(self._forwarded, method, path, seconds, headers=headers, **more)
        if response.status_code in (401, 403):
            raise Refused(
                f"Ray on {self.address.url} refuses the token in the cluster's Secret. If someone "
                "changed that Secret, end the session with %stop_session."
            )
        return response

    def failure(self, response: requests.Response) -> LinkBroken:
        return LinkBroken(describe_answer(self.address.url, response, self._token))

    def _probe(self, forwarded: requests.Session | None) -> bool:
        # Ray checks the token before it looks for the job.
        response = self._send(forwarded, "GET", "/api/jobs/none", _PROBE_SECONDS)
        if response.status_code >= 500:
            raise self.failure(response)
        return response.status_code in (401, 403)

    def _send(
        self,
        forwarded: requests.Session | None,
        method: str,
        path: str,
        seconds: Seconds,
        **more: Any,
    ) -> requests.Response:
        if forwarded:
            try:
                return send(forwarded, method, f"http://localhost{path}", seconds, **more)
            except OSError as error:
                detail = redact(str(list(causes(error))[-1]))
                raise LinkBroken(f"The port-forward to {self._pod} failed: {detail}") from None
        response = self._api.send(method, self._proxy_path + path, seconds, **more)
        if not response.ok and (message := status_message(response)):
            raise LinkBroken(f"Kubernetes cannot reach the head pod {self._pod}: {message}")
        return response
