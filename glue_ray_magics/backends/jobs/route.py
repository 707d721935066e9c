"""How requests get to a dashboard, and the HTTP plumbing that every way shares."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol
from urllib.parse import urlencode

import requests
from requests.adapters import HTTPAdapter

from glue_ray_magics.backends.jobs.address import Address
from glue_ray_magics.backends.jobs.faults import is_timeout
from glue_ray_magics.link.errors import ClusterError
from glue_ray_magics.link.frames import Bytes, LinkBroken

Seconds = tuple[float, float]  # to connect, and between bytes of the answer

REQUESTS_AT_ONCE = 16
USUAL_SECONDS = (10.0, 15.0)
_BLOCK_BYTES = 2**19  # a piece from TLS fits in one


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


class _Blocks:
    """A body that is sent from its own memory, with the time limit for each block and not for all.

    From a file, requests would send 16 KB at a time, which takes twice the CPU.
    """

    def __init__(self, pieces: Sequence[Bytes]) -> None:
        self._pieces = [memoryview(piece) for piece in pieces]

    def __len__(self) -> int:
        return sum(map(len, self._pieces))

    def __iter__(self) -> Iterator[memoryview]:
        for piece in self._pieces:
            for start in range(0, len(piece), _BLOCK_BYTES):
                yield piece[start : start + _BLOCK_BYTES]


def send(
    http: requests.Session,
    method: str,
    url: str,
    seconds: Seconds,
    body: bytes | list[Bytes] = b"",
    *,
    headers: Mapping[str, str] | None = None,
    params: Mapping[str, object] | None = None,
    json: object = None,
    **more: Any,
) -> requests.Response:
    """Raises OSError, which requests' own errors are. `more` goes to `Session.send`."""
    pieces = body if isinstance(body, list) else [body]
    blocks = _Blocks(pieces)
    data: Any = blocks if len(blocks) > 2**16 else b"".join(pieces) or None
    # `Session.request` would spend a third of a poll's CPU on merging settings that we never use.
    request = requests.PreparedRequest()
    request.prepare(
        method,
        f"{url}?{urlencode(params)}" if params else url,
        {**http.headers, **(headers or {})},
        data=data,
        json=json,
        cookies=http.cookies.copy(),
    )

    def attempt() -> requests.Response:
        # Following a redirect would hand our headers to whoever it names.
        return http.send(
            request, timeout=seconds, allow_redirects=False, proxies=http.proxies, **more
        )

    try:
        return attempt()
    except OSError as error:
        if is_timeout(error):
            raise
    # Servers close idle connections as they please, and every request of ours can be repeated.
    return attempt()
