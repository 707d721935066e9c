"""The kinds of value that settings take. Each says what it allows, and parses typed text."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from glue_ray_magics.common.redact import redact
from glue_ray_magics.settings.typed_text import split_list

SPARK_REFUSAL = "This kernel runs Ray sessions; for Spark, use AWS's Glue PySpark kernel."
_ARCHIVES = (".whl", ".zip", ".tar.gz", ".tgz", ".tar.bz2", ".egg")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]*://\S.*")
_ROLE_ARN = re.compile(r"arn:aws[^:]*:iam::[0-9]*:role/\S+")
_CREDENTIAL_KEYS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
_TEN_YEARS_IN_MINUTES = 10 * 365 * 24 * 60


class Refused(Exception):
    """The value is not of this kind. The message, if any, adds to what the kind allows."""


@dataclass(frozen=True)
class Kind:
    """The values that a setting takes: how to read one, and how to describe them."""

    metavar: str
    allowed: str  # completes "It takes ..."
    parse: Callable[[str], Any]  # raises Refused
    is_list: bool = False
    parse_mapping: Callable[[Mapping[Any, Any]], Any] | None = None


def whole_number(low: int, high: int, *, metavar: str = "N", unit: str = "") -> Kind:
    def parse(text: str) -> int:
        match = re.fullmatch(r"\+?([0-9]{1,9})(?:\.0*)?", text.removesuffix(unit).rstrip())
        if not match or not low <= int(match[1]) <= high:
            raise Refused
        return int(match[1])

    return Kind(metavar, f"a whole number from {low} to {high}", parse)


def positive_number(metavar: str, allowed: str, high: float) -> Kind:
    def parse(text: str) -> float:
        try:
            number = float(text)
        except ValueError:
            raise Refused from None
        if not number > 0:
            raise Refused
        if number > high:
            raise Refused(f"The most is {high}.")
        return number

    return Kind(metavar, allowed, parse)


def choice(*values: object, metavar: str = "") -> Kind:
    by_text = {str(value).lower(): value for value in values}

    def parse(text: str) -> object:
        if text.lower() not in by_text:
            raise Refused
        return by_text[text.lower()]

    names = [str(value) for value in values]
    return Kind(metavar or "|".join(names), f"{', '.join(names[:-1])} or {names[-1]}", parse)


def matching(metavar: str, allowed: str, pattern: str, tidy: Callable[[str], str] = str) -> Kind:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, tidy(text)):
            raise Refused
        return tidy(text)

    return Kind(metavar, allowed, parse)


def list_of(allowed: str, parse_item: Callable[[str], list[str]]) -> Kind:
    def parse(text: str) -> list[str]:
        return list(dict.fromkeys(each for item in split_list(text) for each in parse_item(item)))

    return Kind("LIST", f"a comma list of {allowed}", parse, is_list=True)


def local_path(allowed: str, exists: Callable[[str], bool]) -> Kind:
    def parse(text: str) -> str:
        if _URL.fullmatch(text):
            raise Refused("That is a URL.")
        path = os.path.abspath(os.path.expanduser(text))
        if not exists(path):
            raise Refused(f"There is none at {path}.")
        return path

    return Kind("PATH", allowed, parse)


def is_role_arn(text: str) -> bool:
    return bool(_ROLE_ARN.fullmatch(text))


def _switch(text: str) -> bool:
    if text.lower() not in ("on", "true", "yes", "1", "off", "false", "no", "0"):
        raise Refused
    return text.lower() in ("on", "true", "yes", "1")


def _session_type(text: str) -> str:
    if text.lower() in ("etl", "glueetl", "streaming", "gluestreaming"):
        raise Refused(SPARK_REFUSAL)
    if text.lower() not in ("glue_ray", "glueray", "ray"):
        raise Refused
    return "glue_ray"


def _http_url(text: str) -> str:
    try:
        parts = urlsplit(text)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        raise Refused from None
    if not valid or parts.query or re.search(r"\s", text):
        raise Refused
    # An address copied from the dashboard ends in "/#/overview".
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"


def _cluster(text: str) -> str:
    if text.lower() in ("local", "kubernetes", "glue"):
        return text.lower()
    address = re.fullmatch(
        r"(?P<client>ray://)?(?P<host>[\w.-]+|\[[0-9a-f:]+\])(?::(?P<port>\d+))?/?", text, re.I
    )
    if address and (address["client"] or address["port"] or "." in address["host"]):
        host, port = address["host"], address["port"]
        if address["client"] or port in ("6379", "10001", None):
            raise Refused(
                "Sessions use the cluster's dashboard port, not Ray Client or the GCS: "
                f"try %cluster http://{host}:8265"
            )
        raise Refused(
            f"If {port} is the dashboard's port, write %cluster http://{host}:{port}; "
            f"if it is the GCS's, try %cluster http://{host}:8265"
        )
    return _http_url(text)


def _refuse_options(item: str) -> None:
    option = re.search(r"(?<!\S)--?[A-Za-z][\w-]*|^-\S*", item)
    if option:
        raise Refused(
            f"{option[0]} is an option, not a package. "
            "Set an index with PIP_INDEX_URL or in pip's configuration."
        )


def _is_requirement(text: str) -> bool:
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        Requirement(text)
    except InvalidRequirement:
        return False
    return True


def _is_location(text: str) -> bool:
    return bool(
        _URL.fullmatch(text) or text.startswith((".", "/", "~/")) or text.endswith(_ARCHIVES)
    )


def _packages(item: str) -> list[str]:
    _refuse_options(item)
    if _is_requirement(item):
        return [item]
    first, *others = words = item.split()
    path_with_spaces = "/" in first and not first.endswith(_ARCHIVES)
    if others and not path_with_spaces:  # as on pip's command line
        words = [each for word in words for each in split_list(word)]
        if all(_is_requirement(word) or _is_location(word) for word in words):
            return words
    if _is_location(item):
        return [item]
    hint = " Pin a version with ==." if re.search(r"(?<![=<>!~])=(?!=)", item) else ""
    raise Refused(f"{redact(item)!r} is none of these.{hint}")


def _file(item: str) -> list[str]:
    if item.startswith("-"):
        raise Refused(f"{item.split()[0]} is an option, not a file.")
    return [item]


def _name(item: str) -> list[str]:
    if len(item) > 255:
        raise Refused("A name has at most 255 characters.")
    return [item]


def _tags(mapping: Mapping[Any, Any]) -> dict[str, str]:
    tags = {}
    for key, value in mapping.items():
        if not isinstance(key, str) or not isinstance(value, (str, int, float)):
            raise Refused(f"The tag {key!r} is not text.")
        key, value = key.strip(), str(value).strip()
        if not 1 <= len(key) <= 128 or len(value) > 256:
            raise Refused("A key has 1 to 128 characters, and a value at most 256.")
        tags[key] = value
    return tags


def _tags_from_json(text: str) -> dict[str, str]:
    try:
        mapping = json.loads(text)
    except (ValueError, RecursionError):
        raise Refused from None
    if not isinstance(mapping, dict):
        raise Refused
    return _tags(mapping)


def _role(text: str) -> str:
    if not is_role_arn(text):
        raise Refused
    return text


def _credentials(mapping: Mapping[Any, Any]) -> dict[str, str]:
    if not set(_CREDENTIAL_KEYS[:2]) <= set(mapping) <= set(_CREDENTIAL_KEYS):
        raise Refused("A key is missing or unknown.")
    for key, value in mapping.items():
        if not isinstance(value, str) or not re.fullmatch(r"[!-;=?-~]+", value.strip()):
            raise Refused(f"The value of {key} is empty, a placeholder or not plain text.")
    return {key: value.strip() for key, value in mapping.items()}


SWITCH = Kind("on|off", "on or off", _switch)
MINUTES = positive_number("MINUTES", "minutes above 0, such as 30 or 0.5", _TEN_YEARS_IN_MINUTES)
PERCENT = whole_number(1, 100, metavar="PERCENT", unit="%")
NAME = matching("NAME", "a name of up to 255 characters", r"[^\x00-\x1f]{1,255}")
TEXT = matching("TEXT", "text", r"[^\x00]+")
SESSION_TYPE = Kind("glue_ray", "glue_ray", _session_type)
HTTP_URL = Kind("URL", "an http:// or https:// URL", _http_url)
CLUSTER = Kind(
    "local|URL|kubernetes|glue",
    "kubernetes, local, glue, or the http(s) URL of a Ray dashboard",
    _cluster,
)
KUBERNETES_NAME = matching(
    "NAME",
    "a name of up to 63 lower-case letters, digits and - .",
    r"[a-z0-9]([-.a-z0-9]{0,61}[a-z0-9])?",
    str.lower,
)
PACKAGES = list_of("requirements, and paths or URLs of wheels", _packages)
FILES = list_of("paths or s3:// URLs", _file)
NAMES = list_of("names", _name)
TAGS = Kind("", 'an object such as {"team": "vision"}', _tags_from_json, parse_mapping=_tags)
ROLE_OR_CREDENTIALS = Kind(
    "",
    f"a role's ARN, or an object with {', '.join(_CREDENTIAL_KEYS[:2])} and, "
    f"if they are temporary, {_CREDENTIAL_KEYS[2]}",
    _role,
    parse_mapping=_credentials,
)
