"""Where a dashboard is, and the credentials that go with requests to it."""

from __future__ import annotations

import base64
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from glue_ray_magics.link.errors import SettingError

DASHBOARD_PORT = 8265
OTHER_RAY_PORTS = {6379: "GCS", 10001: "Ray Client"}
_HEADER_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_HEADER_VALUE = re.compile(r"[\t -~]*")


@dataclass(frozen=True)
class Address:
    """What `%cluster URL` names, with any login kept apart so that the URL can be shown."""

    url: str  # without credentials or a final slash
    port: int | None
    login: str | None = field(default=None, repr=False)  # an Authorization header

    @classmethod
    def parse(cls, text: str) -> Address:
        try:
            parts = urlsplit(text if "://" in text else f"//{text}")
            host, port = parts.hostname, parts.port
        except ValueError:
            host = None
        if not host:
            raise SettingError(
                f"The cluster's address is not a URL. Write it as http://HOST:{DASHBOARD_PORT}."
            )
        if parts.scheme not in ("http", "https"):
            host = f"[{host}]" if ":" in host else host
            keeps_port = port and not parts.scheme and port not in OTHER_RAY_PORTS
            raise SettingError(
                "A session needs the HTTP address of the cluster's dashboard, not a Ray Client or "
                f"GCS address. Try %cluster http://{host}:{port if keeps_port else DASHBOARD_PORT}"
            )
        login = None
        if parts.username is not None:
            pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            login = f"Basic {base64.b64encode(pair.encode()).decode()}"
        # A query or fragment comes from a browser's address bar, as in "/#/overview".
        url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower()}{parts.path.rstrip('/')}"
        return cls(url, port, login)


def extra_headers() -> dict[str, str]:
    """RAY_JOB_HEADERS, as Ray's own job commands read it. Errors never quote its values."""
    try:
        headers = json.loads(os.environ.get("RAY_JOB_HEADERS") or "{}")
    except ValueError:
        headers = None
    if not isinstance(headers, dict) or not all(
        _HEADER_NAME.fullmatch(name) and isinstance(value, str) and _HEADER_VALUE.fullmatch(value)
        for name, value in headers.items()
    ):
        raise SettingError(
            "RAY_JOB_HEADERS must be a JSON object of header names and one-line ASCII values, "
            'such as {"X-Team": "vision"}.'
        )
    return {name: value.strip() for name, value in headers.items()}


@dataclass(frozen=True)
class Token:
    """Ray's token, and where it was found, which an error names in its place."""

    value: str = field(repr=False)
    source: str


def find_token() -> Token | None:
    """Ray's token, from the places where Ray looks for it."""
    if value := os.environ.get("RAY_AUTH_TOKEN", "").strip():
        return _checked(Token(value, "RAY_AUTH_TOKEN"))
    named = os.environ.get("RAY_AUTH_TOKEN_PATH")
    path = Path(os.path.expanduser(named or "~/.ray/auth_token"))
    try:
        value = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        if not named:
            return None
        raise SettingError(
            f"RAY_AUTH_TOKEN_PATH names {path}, which cannot be read: {error.strerror}."
        ) from None
    return _checked(Token(value, str(path))) if value else None


def _checked(token: Token) -> Token:
    if not _HEADER_VALUE.fullmatch(token.value):
        raise SettingError(f"The token in {token.source} must be one line of ASCII text.")
    return token
