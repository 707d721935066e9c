"""Requests to the API server of Kubernetes, and words for its refusals."""

from __future__ import annotations

import ssl
from functools import cached_property
from typing import Any

import requests
from requests.adapters import HTTPAdapter

from glue_ray_magics.backends.jobs.address import Address
from glue_ray_magics.backends.jobs.faults import causes, describe_fault
from glue_ray_magics.backends.jobs.route import USUAL_SECONDS, Refused, Seconds, new_http, send
from glue_ray_magics.backends.kubernetes.login import Login
from glue_ray_magics.common.redact import redact
from glue_ray_magics.link.errors import ClusterError
from glue_ray_magics.link.frames import Json, LinkBroken

ASK_FOR_THE_ROLE = (
    "Ask the cluster's owner to bind you to the Role in docs/kubernetes.md, or choose another "
    "namespace with %kubernetes_namespace."
)


class Forbidden(Refused):
    """Kubernetes knows who we are, and says no."""


class Rejected(ClusterError):
    """Kubernetes answered that the request itself is at fault."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(f"Kubernetes answered: {message}")
        self.code = code
        self.message = message


class Api:
    """One namespace of one API server. Any thread may call it."""

    def __init__(self, login: Login, namespace: str) -> None:
        self.login = login
        self.namespace = namespace

    @property
    def server(self) -> str:
        return Address.parse(self.login.current()[0].host).url

    def core_path(self, rest: str) -> str:
        return f"/api/v1/namespaces/{self.namespace}/{rest}"

    def call(self, method: str, path: str, **more: Any) -> Json:
        """The object in the answer. Raises Rejected, besides what `send` raises."""
        response = self.send(method, path, USUAL_SECONDS, **more)
        self.require_ok(response)
        try:
            return dict(response.json())
        except (ValueError, TypeError):
            raise ClusterError(
                f"{self.server} does not answer as Kubernetes does. Check the kubeconfig's server."
            ) from None

    def find(self, path: str) -> Json | None:
        try:
            return self.call("GET", path)
        except Rejected as rejection:
            if rejection.code != 404:
                raise
            return None

    def require_ok(self, response: requests.Response) -> None:
        code = response.status_code
        if code >= 300:
            message = status_message(response) or redact(response.text.strip()[:300])
            if code >= 500 or code == 429:
                raise LinkBroken(f"Kubernetes at {self.server} answered HTTP {code}: {message}")
            raise Rejected(code, message)

    def send(self, method: str, path: str, seconds: Seconds, **more: Any) -> requests.Response:
        """Any answer but Kubernetes's own 401 or 403, which raise Refused. Raises LinkBroken."""
        header = self.login.current()[1]
        response = self._send(method, path, seconds, **more)
        if self._refuses_login(response):
            self.login.renew(header)
            response = self._send(method, path, seconds, **more)
        if self._refuses_login(response):
            raise self.expired_login()
        if response.status_code == 403 and (message := status_message(response)):
            # Quotas and admission policies answer 403 as well.
            step = ASK_FOR_THE_ROLE if " cannot " in message else "Ask the cluster's owner."
            raise Forbidden(f"Kubernetes refused: {message.rstrip('.')}. {step}")
        return response

    def expired_login(self) -> Refused:
        if not self.login.context:
            return Refused("Kubernetes does not accept this pod's token. Restart the pod.")
        failure = self.login.plugin_failure
        cause = f"its credential plugin failed ({failure})" if failure else "it has expired"
        return Refused(
            f"Kubernetes does not accept the login of context {self.login.context}: {cause}. "
            "Log in again, as with `aws sso login`, and check with `kubectl auth whoami`."
        )

    def _refuses_login(self, response: requests.Response) -> bool:
        """Without credentials, a server may take us for the anonymous user."""
        message = status_message(response) if response.status_code in (401, 403) else ""
        return bool(message) and (response.status_code == 401 or '"system:anonymous"' in message)

    def _send(self, method: str, path: str, seconds: Seconds, **more: Any) -> requests.Response:
        configuration, header = self.login.current()
        headers = {**more.pop("headers", {}), **({"Authorization": header} if header else {})}
        if configuration.cert_file:
            more["cert"] = (configuration.cert_file, configuration.key_file)
        verify = configuration.ssl_ca_cert or True
        try:
            url = configuration.host + path
            return send(self._http, method, url, seconds, headers=headers, verify=verify, **more)
        except OSError as error:
            raise LinkBroken(self._describe(error)) from None

    def _describe(self, error: OSError) -> str:
        if any(isinstance(each, ssl.SSLCertVerificationError) for each in causes(error)):
            return (
                f"The certificate of Kubernetes at {self.server} is not trusted. "
                "Check the kubeconfig's certificate-authority, or fetch the kubeconfig anew."
            )
        proxied = bool(requests.utils.select_proxy(self.server, self._http.proxies))
        fault = describe_fault(Address.parse(self.server), error, proxied=proxied)
        return f"Kubernetes cannot be reached. {fault}"

    @cached_property
    def _http(self) -> requests.Session:
        configuration = self.login.current()[0]

        class NamingAdapter(HTTPAdapter):
            """Expects the kubeconfig's tls-server-name in the certificate."""

            def build_connection_pool_key_attributes(self, *given: Any, **named: Any) -> Any:
                host, pool = super().build_connection_pool_key_attributes(*given, **named)
                return host, {**pool, "server_hostname": configuration.tls_server_name}

        adapter = NamingAdapter if configuration.tls_server_name else HTTPAdapter
        http = new_http(configuration.host, adapter)
        if configuration.proxy:
            http.proxies = {"https": configuration.proxy}
        return http


def status_message(response: requests.Response) -> str:
    """What Kubernetes says of a failure. Empty if someone else answered, such as Ray."""
    try:
        status = response.json()
        return redact(status.get("message") or "no reason") if status["kind"] == "Status" else ""
    except (ValueError, TypeError, KeyError, AttributeError):
        return ""
