"""The user's index settings, given to whichever of uv and pip does the installing.

They travel in environment variables, because a command line is public and URLs hold passwords.
"""

from __future__ import annotations

import configparser
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import unquote

from glue_ray_magics.common.redact import redact
from glue_ray_magics.link.errors import PackageError

BASE_PREFIX = "GLUE_RAY_SESSION_BASE_PREFIX"
# pip's option, and uv's variable for it
_FOR_UV = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "client-cert": "SSL_CLIENT_CERT",
    "keyring-provider": "UV_KEYRING_PROVIDER",
    "timeout": "UV_HTTP_TIMEOUT",
    "retries": "UV_HTTP_RETRIES",
}
_OPTIONS = {*_FOR_UV, "cert", "proxy", "no-index"}
_LISTS = ("extra-index-url", "find-links", "trusted-host")
_ALIASES = {"default-timeout": "timeout", "pypi-url": "index-url"}
_UV_EXTRA_SOURCES = ("UV_INDEX", "UV_EXTRA_INDEX_URL")
_UV_SOURCES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", *_UV_EXTRA_SOURCES)
# These would send the install somewhere else.
_REDIRECTING = ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "UV_SYSTEM_PYTHON", "UV_PYTHON")
_CREDENTIALS = re.compile(r"(?<=://)([^/\s]*)@")
# An index that is out of reach should be reported within seconds.
_RETRIES = "2"


class IndexSettings:
    """The indexes that the user's settings name, for `Installer` to hand to uv or pip."""

    def __init__(self, variables: Mapping[str, str], given: Mapping[str, str] = {}) -> None:
        """`given` holds pip's options from a command line, which go before all else."""
        self._variables = variables
        self._given = given
        self._pip = _pip_options(variables)
        for option, value in given.items():
            earlier = self._pip.get(option, "") if option in _LISTS else ""
            self._pip[option] = f"{earlier} {value}".strip()

    @property
    def no_index(self) -> bool:
        return self._pip.get("no-index", "").lower() in ("1", "true", "yes", "on")

    def identity(self) -> list[str]:
        """What decides where packages come from. A new password does not."""
        values = [self._pip.get(option, "") for option in ("index-url", "no-index", *_LISTS[:2])]
        values += [self._variables.get(name, "") for name in (*_UV_SOURCES, "UV_FIND_LINKS")]
        return [_CREDENTIALS.sub("", value) for value in (*values, *self._uv_files_with_index())]

    def for_uv(self) -> dict[str, str]:
        result = self._common()
        options = dict(self._pip)
        if self._variables.get("UV_DEFAULT_INDEX") or self._uv_files_with_index():
            options.pop("index-url", None)
        for option, name in _FOR_UV.items():
            if option in self._given or (options.get(option) and not result.get(name)):
                result[name] = _spelled_for_uv(option, self._pip[option])
        if "index-url" in self._given:
            result.pop("UV_DEFAULT_INDEX", None)
        if result.get("UV_KEYRING_PROVIDER", "subprocess") != "subprocess":
            del result["UV_KEYRING_PROVIDER"]
        if options.get("extra-index-url"):
            # pip takes the best version of any index, and these settings were written for pip.
            result.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")
        bundles = (options.get("cert"), *map(result.get, ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")))
        if bundle := bundles[0] or result.get("SSL_CERT_FILE") or bundles[1] or bundles[2]:
            bundle = os.path.expanduser(bundle)
            result["SSL_CERT_DIR" if os.path.isdir(bundle) else "SSL_CERT_FILE"] = bundle
        if proxy := options.get("proxy"):
            result.update(HTTP_PROXY=proxy, HTTPS_PROXY=proxy)
        result.setdefault("UV_HTTP_RETRIES", _RETRIES)
        if result.get("UV_LINK_MODE") == "symlink":  # `uv cache clean` would empty our cache
            del result["UV_LINK_MODE"]
        return result

    def for_pip(self) -> dict[str, str]:
        result = self._common()
        from_uv = {
            "index-url": result.get("UV_DEFAULT_INDEX") or result.get("UV_INDEX_URL", ""),
            "extra-index-url": " ".join(result.get(name, "") for name in _UV_EXTRA_SOURCES),
            "find-links": result.get("UV_FIND_LINKS", "").replace(",", " "),
            "trusted-host": result.get("UV_INSECURE_HOST", ""),
            "cert": result.get("SSL_CERT_FILE", ""),
            "retries": _RETRIES,
        }
        for option, value in {**from_uv, **self._pip}.items():
            if value.strip():
                unnamed = re.sub(r"(^|\s)[\w-]+=(?=\w+://)", r"\1", value.strip())
                result["PIP_" + option.upper().replace("-", "_")] = unnamed
        result.update(PIP_USER="0", PIP_NO_INPUT="1", PIP_DISABLE_PIP_VERSION_CHECK="1")
        return result

    def hide_passwords(self, text: str) -> str:
        """Also where they stand outside a URL, as in the output of a package's build."""
        secrets = [
            value for name, value in self._variables.items() if re.match(r"UV_.*_PASSWORD", name)
        ]
        for value in (*self._pip.values(), *(self._variables.get(n, "") for n in _UV_SOURCES)):
            for credentials in _CREDENTIALS.findall(value):
                password = credentials.partition(":")[2] or credentials
                secrets += [password, unquote(password)]
        for secret in secrets:
            if len(secret) >= 6:  # anything shorter would also hit ordinary words
                text = text.replace(secret, "****")
        return redact(text)

    def _common(self) -> dict[str, str]:
        left_out = (*_REDIRECTING, "PYTHONDONTWRITEBYTECODE", "PYTHONPATH", "VIRTUAL_ENV")
        kept = {name: value for name, value in self._variables.items() if name not in left_out}
        return {**kept, "NO_COLOR": "1", "GIT_TERMINAL_PROMPT": "0", "PYTHONUNBUFFERED": "1"}

    def _uv_files_with_index(self) -> list[str]:
        if self._variables.get("UV_NO_CONFIG"):
            return []
        files = [Path(self._variables.get("UV_CONFIG_FILE", "uv.toml")), Path("pyproject.toml")]
        files += [_config_home(self._variables) / "uv/uv.toml", Path("/etc/uv/uv.toml")]
        default_index = re.compile(r"^\s*(index-url\s*=|default\s*=\s*true)", re.MULTILINE)
        texts = (file.read_text("utf-8", "replace") for file in files if os.access(file, os.R_OK))
        return [text for text in texts if default_index.search(text)]


def _spelled_for_uv(option: str, value: str) -> str:
    if option in ("timeout", "retries"):
        return value.partition(".")[0]
    if option != "find-links":
        return " ".join(value.split())
    # pip passes over a folder that is not there, and uv would stop.
    places = map(os.path.expanduser, value.split())
    return ",".join(place for place in places if "://" in place or os.path.exists(place))


def _pip_options(variables: Mapping[str, str]) -> dict[str, str]:
    parser = configparser.RawConfigParser(strict=False)
    for file in _pip_files(variables):
        try:
            parser.read(file, encoding="utf-8-sig")
        except (configparser.Error, UnicodeDecodeError):
            # The parser's own message quotes the line, which may hold a password.
            raise PackageError(f"{file} is not a valid pip configuration file.") from None
    sections = [name for name in ("global", "install") if parser.has_section(name)]
    settings = [item for name in sections for item in parser.items(name)]
    settings += [(name[4:], value) for name, value in variables.items() if name.startswith("PIP_")]
    options = {}
    for name, value in settings:
        option = name.lower().replace("_", "-").lstrip("-")
        option = _ALIASES.get(option, option)
        if option in _OPTIONS and value.strip():
            options[option] = value.strip()
    return options


def _pip_files(variables: Mapping[str, str]) -> Iterator[Path]:
    """In pip's order: a later file overrides an earlier one."""
    chosen = variables.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return
    for folder in variables.get("XDG_CONFIG_DIRS", "/etc/xdg").split(os.pathsep):
        yield Path(folder, "pip/pip.conf")
    yield from (Path("/etc/pip.conf"), Path("/Library/Application Support/pip/pip.conf"))
    if not (chosen and os.path.exists(chosen)):
        yield home_folder(variables) / ".pip/pip.conf"
        yield _config_home(variables) / "pip/pip.conf"
        yield home_folder(variables) / "Library/Application Support/pip/pip.conf"
    yield Path(variables.get(BASE_PREFIX, sys.prefix), "pip.conf")
    if chosen:
        yield Path(chosen)


def home_folder(variables: Mapping[str, str]) -> Path:
    return Path(variables.get("HOME") or os.path.expanduser("~"))


def cache_home(variables: Mapping[str, str]) -> Path:
    return Path(variables.get("XDG_CACHE_HOME") or home_folder(variables) / ".cache")


def _config_home(variables: Mapping[str, str]) -> Path:
    return Path(variables.get("XDG_CONFIG_HOME") or home_folder(variables) / ".config")
