"""How requests get to a dashboard, and the HTTP plumbing that every way shares."""

from __future__ import annotations

import io
from typing import Any, Protocol

import requests
from requests.adapters import HTTPAdapter

from glue_ray_magics.backends.jobs.address import Address
from glue_ray_magics.backends.jobs.faults import is_timeout
from glue_ray_magics.link.errors import ClusterError
from glue_ray_magics.link.frames import LinkBroken

Seconds = tuple[float, float]  # to connect, and between bytes of the answer

REQUESTS_AT_ONCE = 16
USUAL_SECONDS = (10.0, 15.0)


class Refused(ClusterError):
    """Our credentials are not accepted. That says nothing of whether a session still runs."""


class Route(Protocol):
    """The address and credentials of one dashboard. `Dashboard` calls it, from many threads."""

    address: Address

    def request(self, method: str, path: str, seconds: Seconds, **more: Any) -> requests.Response:
        """The dashboard's answer. `more` is as for `send`.

        Raises LinkBroken for a fault that may pass, and Refused if the credentials do not serve.
        """

    def failure(self, response: requests.Response) -> LinkBroken:
        """The fault behind an answer that the caller did not expect."""


def new_http(url: str, adapter: type[HTTPAdapter] = HTTPAdapter) -> requests.Session:
    http = requests.Session()
    # Read the environment once: that is slow, and .netrc would displace our credentials.
    http.trust_env = False
    http.proxies = requests.utils.get_environ_proxies(url)
    http.headers["Cache-Control"] = "no-cache"
    for scheme in ("http://", "https://"):
        http.mount(scheme, adapter(pool_maxsize=REQUESTS_AT_ONCE))
    return http


def send(
    http: requests.Session, method: str, url: str, seconds: Seconds, body: bytes = b"", **more: Any
) -> requests.Response:
    """Raises OSError, which requests' own errors are. `more` goes to requests."""

    def attempt() -> requests.Response:
        return http.request(
            method,
            url,
            # From a file, the time limit holds for each block and not for the whole body.
            data=io.BytesIO(body) if len(body) > 2**16 else body or None,
            timeout=seconds,
            # Following a redirect would hand our headers to whoever it names.
            allow_redirects=False,
            **more,
        )

    try:
        return attempt()
    except OSError as error:
        if is_timeout(error):
            raise
    # Servers close idle connections as they please, and every request of ours can be repeated.
    return attempt()
