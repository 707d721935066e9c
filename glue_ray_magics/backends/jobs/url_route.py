"""The route to a dashboard whose URL the user gave."""

from __future__ import annotations

import os
import ssl
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests
from requests.structures import CaseInsensitiveDict

from glue_ray_magics.backends.jobs.address import Address, Token, extra_headers, find_token
from glue_ray_magics.backends.jobs.faults import describe_answer, describe_fault
from glue_ray_magics.backends.jobs.route import Refused, Seconds, new_http, send
from glue_ray_magics.link.errors import SettingError
from glue_ray_magics.link.frames import LinkBroken

_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")


class LoginRedirect(LinkBroken):
    """An ingress sends us elsewhere, as it does when its login has expired."""


class UrlRoute:
    """The `Route` for `%cluster URL`, with credentials from where Ray's own tools take them."""

    def __init__(self, address: Address, authority: str | None = None) -> None:
        self.address = address
        self.token: Token | None = None  # sent only once the server has asked for one
        self._headers = extra_headers()
        self._http = new_http(address.url)
        self._http.verify = _authority(authority) if address.url.startswith("https") else True

    def request(self, method: str, path: str, seconds: Seconds, **more: Any) -> requests.Response:
        sent = self.token, self._headers
        response = self._send(method, path, seconds, **more)
        refused = response.status_code in (401, 403)
        if refused or response.is_redirect:
            # Read them anew each time: credentials are rotated, and mistaken ones get corrected.
            self.token, self._headers = find_token() if refused else self.token, extra_headers()
            if (self.token, self._headers) != sent:
                return self.request(method, path, seconds, **more)
        if refused:
            raise Refused(self._refusal(response))
        if response.is_redirect:
            target = urlsplit(urljoin(response.url, response.headers["Location"]))
            raise LoginRedirect(
                f"{self.address.url} redirects to {target.scheme}://"
                f"{target.netloc.rpartition('@')[2]}{target.path}. If that is the dashboard, give "
                "%cluster its address; if it is a login page, put your credentials in "
                "RAY_JOB_HEADERS."
            )
        return response

    def failure(self, response: requests.Response) -> LinkBroken:
        secret = self.token.value if self.token else None
        return LinkBroken(describe_answer(self.address.url, response, secret))

    def _send(self, method: str, path: str, seconds: Seconds, **more: Any) -> requests.Response:
        headers = CaseInsensitiveDict(more.pop("headers", {}))
        if self.address.login:
            headers["Authorization"] = self.address.login
        headers.update(self._headers)
        if token := self.token:
            taken = "Authorization" in headers
            headers["X-Ray-Authorization" if taken else "Authorization"] = f"Bearer {token.value}"
        try:
            url = self.address.url + path
            return send(self._http, method, url, seconds, headers=headers, **more)
        except OSError as error:
            proxied = bool(requests.utils.select_proxy(self.address.url, self._http.proxies))
            raise LinkBroken(describe_fault(self.address, error, proxied=proxied)) from None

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
