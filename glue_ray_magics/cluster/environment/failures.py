"""Turning a failed install into an error that names the cause and the next step."""

from __future__ import annotations

import contextlib
import errno
import re
import shlex
import sys
from collections.abc import Iterator, Sequence

from glue_ray_magics.cluster.environment.inventory import Distribution
from glue_ray_magics.common.redact import redact
from glue_ray_magics.link.errors import PackageError

_SHOWN_LINES = 25
_FULL_DISK_ADVICE = "Free some space, or set GLUE_RAY_CACHE_DIR and UV_CACHE_DIR to a larger disk."
_FULL_DISK = re.compile(r"No space left on device|Disk quota exceeded", re.IGNORECASE)
_UNTRUSTED = re.compile(r"invalid peer certificate|CERTIFICATE_VERIFY_FAILED|UnknownIssuer")
_REFUSED = re.compile(r"\b40[13] (Unauthorized|Forbidden|Client Error)|HTTP error 40[13]|User for ")
_UNREACHED = re.compile(
    r"error sending request|dns error|tcp connect error|Request failed after|timed out"
    r"|connection broken by|network (was|is) disabled|index lookups were disabled",
    re.IGNORECASE,
)


def image_advice(wanted: Sequence[str]) -> str:
    """What to do where nothing can be installed."""
    command = redact(shlex.join([sys.executable, "-m", "pip", "install", *wanted]))
    return f"Install what is missing in the image or environment beforehand:\n    {command}"


def reached_no_index(output: Sequence[str]) -> bool:
    return any(map(_UNREACHED.search, output))


def install_error(
    wanted: Sequence[str],
    output: Sequence[str],
    ray: Distribution | None,
    needed_by_ray: Sequence[str],
) -> PackageError:
    """`output` is the installer's, with passwords already hidden."""
    text = "\n".join(output)
    bounded = set(re.findall(r"([\w.-]+)[<>=!~]", text.lower().replace("_", "-")))
    crossed = [bound for bound in needed_by_ray if re.split(r"[<>=!~]", bound)[0] in bounded]
    if _FULL_DISK.search(text):
        cause = f"the disk is full. {_FULL_DISK_ADVICE}"
    elif _UNTRUSTED.search(text):
        cause = (
            "the package index's certificate is not trusted. Name your CA bundle in "
            "SSL_CERT_FILE, or as `cert` in pip.conf."
        )
    elif _REFUSED.search(text):
        cause = "the package index refused the credentials. Check those in your index settings."
    elif reached_no_index(output):
        cause = (
            "no package index was reached. Name one in PIP_INDEX_URL or UV_DEFAULT_INDEX, or do "
            f"without. {image_advice(wanted)}"
        )
    elif ray and f"ray=={ray.version}" in text:
        cause = f"that does not go with Ray {ray.version}, which a session never changes."
    elif ray and crossed:
        cause = f"Ray {ray.version}, which a session never changes, needs {' and '.join(crossed)}."
    elif "from versions: none" in text:  # pip says the same in both cases
        cause = "the package index has no such package, or refused the credentials."
    else:
        cause = "check the names and versions against what the installer says."
    said = "\n".join(f"    {line}" for line in [*filter(None, output)][-_SHOWN_LINES:])
    names = redact(", ".join(wanted))
    return PackageError(f"Could not install {names}: {cause}\nThe installer said:\n{said}")


@contextlib.contextmanager
def disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = f" The disk is full. {_FULL_DISK_ADVICE}" if full else ""
        raise PackageError(f"Could not set up the session's packages: {error}.{advice}") from error
