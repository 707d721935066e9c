"""Masks credentials in text that is about to be shown or logged."""

from __future__ import annotations

import re

MASK = "****"

# "token" must end its word, so that "tokenizers==0.1" and "max_tokens=5" stay readable.
_SECRET_WORD = (
    r"(?:secret|passw(?:or)?d|passphrase|credential|signature|authorization|cookie"
    r"|(?:api|access|private|account|auth|license)[-_.]?key|token(?![a-z])"
    r"|(?<![a-z])(?:pwd|pass|sig|auth)(?![a-z]))"
)
_SECRET_NAME = re.compile(rf"{_SECRET_WORD}|[-_.]key$", re.IGNORECASE)

# A password may hold a bare "/" or "@"; a port number or a git revision ("repo@main") is none.
_URL_USER = re.compile(
    r"://(?!git@)(?:[^\s/:@]{0,256}:(?!\d{1,5}(?:[/,'\"]|\s|$))[^\s]{0,2048}?|[^\s/]{1,2048}?)"
    r"@(?=[^\s/@,]*(?:[/,\s]|$))"
)
_ASSIGNED = re.compile(
    rf"(?P<name>{_SECRET_WORD}[\w.-]{{0,40}}(?:[\"']\s*[:=]|\s*=(?!=))\s*)"
    r"(?P<value>\"[^\"\n]*\"|'[^'\n]*'|[^\s,;&\"'})\]]+)",
    re.IGNORECASE,
)
_OPTION = re.compile(rf"(?P<name>--[\w.-]{{0,40}}?{_SECRET_WORD}[\w.-]{{0,40}} +)[^\s-]\S*", re.I)
_HEADER = re.compile(r"(?P<name>\bBearer |\bAuthorization: Basic )[\w.~+/=-]{8,}")
_KNOWN_TOKEN = re.compile(r"\b(?:(?:AKIA|ASIA)[A-Z0-9]{16}|(?:gh[pousr]|hf)_[A-Za-z0-9]{30,})\b")


def redact(text: str) -> str:
    """The text without passwords in URLs, signed queries and values of secret-looking names."""
    text = _URL_USER.sub(f"://{MASK}@", text)
    text = _HEADER.sub(rf"\g<name>{MASK}", text)
    text = _ASSIGNED.sub(_mask_assigned, text)
    text = _OPTION.sub(rf"\g<name>{MASK}", text)
    return _KNOWN_TOKEN.sub(MASK, text)


def redact_value(name: str, value: str) -> str:
    """The value of a variable, argument or tag, as it may be shown."""
    return MASK if _SECRET_NAME.search(name) else redact(value)


def _mask_assigned(match: re.Match[str]) -> str:
    quote = match["value"][0] if match["value"][0] in "\"'" else ""
    return f"{match['name']}{quote}{MASK}{quote}"
