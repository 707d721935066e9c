"""Words for what went wrong on the way to a dashboard, each with what to try."""

from __future__ import annotations

import http.client
import socket
import ssl
from collections.abc import Iterator
from urllib.parse import urlsplit

import requests

from glue_ray_magics.backends.jobs.address import DASHBOARD_PORT, OTHER_RAY_PORTS, Address
from glue_ray_magics.common.redact import redact


def causes(error: BaseException) -> Iterator[BaseException]:
    """requests and urllib3 wrap an error several times, in several ways."""
    waiting, seen = [error], set()
    while waiting:
        current = waiting.pop()
        if id(current) not in seen:
            seen.add(id(current))
            yield current
            inner = [current.__cause__, current.__context__, *current.args]
            waiting += [each for each in inner if isinstance(each, BaseException)]


def is_timeout(error: BaseException) -> bool:
    return any(isinstance(each, (socket.timeout, requests.Timeout)) for each in causes(error))


def not_ray(address: Address, seen: str) -> str:
    if address.port in OTHER_RAY_PORTS:
        advice = (
            f"Port {address.port} is usually Ray's {OTHER_RAY_PORTS[address.port]} port; "
            f"the dashboard's is {DASHBOARD_PORT}."
        )
    else:
        advice = f"Check the port (usually {DASHBOARD_PORT}) and any path prefix."
    return f"{address.url} is not a Ray dashboard: {seen}. {advice}"


def describe_answer(url: str, response: requests.Response, token: str | None) -> str:
    code = response.status_code
    if code == 413:
        return f"A proxy before {url} limits request bodies. Let it accept 1 MB."
    if code in (502, 503, 504):
        return (
            f"The proxy at {url} cannot reach Ray's dashboard (HTTP {code}). "
            "Check that the cluster's head is running."
        )
    last_line = (response.text.strip().splitlines() or [""])[-1]
    if token:
        last_line = last_line.replace(token, "***")
    path = urlsplit(response.url).path
    return f"{url} answered {path} with HTTP {code}: {redact(last_line)[:300]}"


def describe_fault(address: Address, error: BaseException, *, proxied: bool) -> str:
    url, chain = address.url, list(causes(error))

    def found(kind: type[BaseException]) -> BaseException | None:
        return next((each for each in chain if isinstance(each, kind)), None)

    if isinstance(error, requests.exceptions.ProxyError):
        return (
            f"The proxy for {url} cannot be reached, or refuses. Check HTTPS_PROXY and HTTP_PROXY, "
            "or add the cluster's host to NO_PROXY."
        )
    if untrusted := found(ssl.SSLCertVerificationError):
        return (
            f"The certificate of {url} is not trusted: "
            f"{str(getattr(untrusted, 'verify_message', untrusted)).rstrip('.')}. "
            "If a private authority signed it, name that authority's file in GLUE_RAY_CLUSTER_CA."
        )
    if is_timeout(error):
        through = " through the proxy" if proxied else ""
        return f"{url} does not answer{through}. Check the address, your network and any VPN."
    if (refusal := found(ssl.SSLError)) and not found(ssl.SSLEOFError):
        return (
            f"A TLS connection to {url} failed ({getattr(refusal, 'reason', None) or refusal}). "
            "If the dashboard serves plain HTTP, write http://."
        )
    if found(socket.gaierror):
        return f"The host of {url} is not known. Check its spelling, your network and any VPN."
    if found(ConnectionRefusedError):
        return (
            f"Nothing listens at {url}: the connection was refused. Check that the cluster, "
            "and any port-forward to it, is running."
        )
    if found(http.client.BadStatusLine) and not found(http.client.RemoteDisconnected):
        return not_ray(address, "its answer is not HTTP")
    if address.port in OTHER_RAY_PORTS:
        return not_ray(address, "it closed the connection")
    detail = redact(str(found(OSError if len(chain) == 1 else ConnectionError) or chain[-1]))
    return f"The connection to {url} was cut ({detail}). Check your network and any port-forward."
