"""Masks credentials in text that is about to be shown or logged."""

from __future__ import annotations

import re
from collections.abc import Mapping

MASK = "****"

# "token" must end its word, so that "tokenizers==0.1" and "max_tokens=5" stay readable.
_SECRET_WORD = (
    r"(?:secret|passw(?:or)?d|passphrase|credential|signature|authorization|cookie"
    r"|(?:api|access|private|account|auth|license)[-_.]?key|token(?![a-z])"
    r"|(?<![a-z])(?:pwd|pass|sig|auth)(?![a-z]))"
)
_SECRET_NAME = re.compile(rf"{_SECRET_WORD}|[-_.]key$", re.IGNORECASE)

_URL = re.compile(r"(?P<scheme>(?:\+\w{1,8})?://)(?P<rest>(?:(?![a-z+]{0,12}://)\S)*)")
_HOST_FIRST = re.compile(r"(?:[^:@/]*|\[[0-9a-fA-F:]+\])(?::\d{1,5})?[/,'\"]|git@")
_BARE_USER = re.compile(r"(?<!\S)(?P<name>['\"]?)[\w.-]{1,64}:[^\s/@]{1,256}@(?=[\w.-]+:\d)")
_ASSIGNED = re.compile(
    rf"(?P<name>{_SECRET_WORD}[\w.-]{{0,40}}(?:[\"']\s*[:=]|\s*=(?!=))\s*)"
    r"(?P<value>\"[^\"\n]*\"|'[^'\n]*'|[^\s,;&\"'})\]]+)",
    re.IGNORECASE,
)
_OPTION = re.compile(
    rf"(?P<name>(?<!-)--[\w.-]{{0,40}}?{_SECRET_WORD}[\w.-]{{0,40}} +)[^\s-]\S*", re.I
)
_HEADER = re.compile(r"(?P<name>\bBearer |\bAuthorization: Basic )[\w.~+/=-]{8,}")
_KNOWN_TOKEN = re.compile(r"\b(?:(?:AKIA|ASIA)[A-Z0-9]{16}|(?:gh[pousr]|hf)_[A-Za-z0-9]{30,})\b")


def redact(text: str) -> str:
    """The text without passwords in URLs, signed queries and values of secret-looking names."""
    text = _URL.sub(_mask_url_user, text)
    text = _BARE_USER.sub(rf"\g<name>{MASK}@", text)
    text = _HEADER.sub(rf"\g<name>{MASK}", text)
    text = _ASSIGNED.sub(_mask_assigned, text)
    text = _OPTION.sub(rf"\g<name>{MASK}", text)
    return _KNOWN_TOKEN.sub(MASK, text)


def redact_value(name: str, value: str) -> str:
    """The value of a variable, argument or tag, as it may be shown."""
    return MASK if _SECRET_NAME.search(name) else redact(value)


def redact_tags(tags: Mapping[str, str]) -> dict[str, str]:
    """A session's tags, as they may be shown or stored."""
    return {name: redact_value(name, value) for name, value in tags.items()}


def _mask_url_user(match: re.Match[str]) -> str:
    # A password may hold a bare "/" or "@", so everything up to the last "@" goes.
    user, at, place = match["rest"].rpartition("@")
    if not at or _HOST_FIRST.match(match["rest"]):
        return match[0]
    _, earlier_at, repository = user.rpartition("@")
    if match["scheme"].startswith("+") and earlier_at and "/" in repository:  # git's repo@revision
        place = f"{repository}@{place}"
    return f"{match['scheme']}{MASK}@{place}"


def _mask_assigned(match: re.Match[str]) -> str:
    quote = match["value"][0] if match["value"][0] in "\"'" else ""
    return f"{match['name']}{quote}{MASK}{quote}"
