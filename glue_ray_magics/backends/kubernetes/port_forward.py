"""HTTP to a pod through the API server's port-forward. It opens no port on this machine."""

from __future__ import annotations

import socket
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from urllib3 import HTTPConnectionPool
from urllib3.connection import HTTPConnection

from glue_ray_magics.backends.jobs.route import new_http
from glue_ray_magics.backends.kubernetes.api import ASK_FOR_THE_ROLE, Api, Forbidden
from glue_ray_magics.common.redact import redact


def forwarding_http(api: Api, pod: str, port: int) -> requests.Session:
    """A session whose every connection ends at that port, whatever host its URLs name."""

    class Connection(HTTPConnection):
        def connect(self) -> None:
            self.sock = _open(api, pod, port)

    class Pool(HTTPConnectionPool):
        ConnectionCls = Connection

    class Adapter(HTTPAdapter):
        def init_poolmanager(self, *given: Any, **named: Any) -> None:
            super().init_poolmanager(*given, **named)
            self.poolmanager.pool_classes_by_scheme = {"http": Pool}

    http = new_http("http://localhost", Adapter)
    http.proxies = {}
    return http


def _open(api: Api, pod: str, port: int, *, renewed: bool = False) -> socket.socket:
    import websocket
    from kubernetes.stream import ws_client

    class QuietForward(ws_client.PortForward):  # type: ignore[misc]
        def _proxy(self) -> None:
            """At a reset, the client's thread would print a traceback and leave us waiting."""
            try:
                super()._proxy()
            except (OSError, RuntimeError, ValueError, websocket.WebSocketException):
                self.local_ports[port].python.close()
                self.websocket.shutdown()

    configuration, header = api.login.current()
    path = api.core_path(f"pods/{pod}/portforward?ports={port}")
    url = f"wss{configuration.host.removeprefix('https')}{path}"
    headers = {"sec-websocket-protocol": "v4.channel.k8s.io"}
    headers |= {"authorization": header} if header else {}
    try:
        tunnel = ws_client.create_websocket(configuration, url, headers)
    except websocket.WebSocketException as error:
        code = getattr(error, "status_code", None)
        if code == 401 and not renewed:
            api.login.renew(header)
            return _open(api, pod, port, renewed=True)
        if code == 401:
            raise api.expired_login() from None
        if code == 403:
            refusal = f"Kubernetes does not let you use pods/portforward. {ASK_FOR_THE_ROLE}"
            raise Forbidden(refusal) from None
        raise ConnectionError(f"HTTP {code}" if code else redact(str(error))) from None
    forwarded: socket.socket = QuietForward(tunnel, [port]).socket(port)
    return forwarded
