"""Reading the arguments of `pip install`, whichever installer then does the work."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Mapping, Sequence
from typing import NoReturn

from glue_ray_magics.cluster.environment.installer import Request
from glue_ray_magics.cluster.environment.inventory import Inventory
from glue_ray_magics.cluster.environment.requirements import plan_install
from glue_ray_magics.common.redact import redact
from glue_ray_magics.common.requirement_lines import requirement_lines
from glue_ray_magics.link.errors import PackageError

_INDEX_OPTIONS = (
    ("-i", "--index-url"),
    ("-f", "--find-links"),
    ("--extra-index-url",),
    ("--trusted-host",),
    ("--cert",),
    ("--client-cert",),
    ("--proxy",),
    ("--timeout", "--default-timeout"),
    ("--retries",),
)
_PASSED_FLAGS = ("--no-deps", "--pre", "--no-build-isolation", "--no-cache-dir")
_PASSED_OPTIONS = (
    ("-e", "--editable"),
    ("-c", "--constraint"),
    ("--only-binary",),
    ("--no-binary",),
    ("-C", "--config-settings"),
)
# What these ask for holds anyway, or has no meaning in a session.
_IGNORED_FLAGS = (
    "--user",
    "--break-system-packages",
    "--disable-pip-version-check",
    "--no-input",
    "--no-color",
    "--no-warn-conflicts",
    "--no-warn-script-location",
    "--prefer-binary",
    "--use-pep517",
)
_IGNORED_OPTIONS = ("--progress-bar", "--root-user-action", "--upgrade-strategy")


class _Parser(argparse.ArgumentParser):
    """Raises PackageError where argparse would print and exit."""

    def error(self, message: str) -> NoReturn:
        raise PackageError(
            f"pip install: {redact(message)}. In a session it installs into the session's own "
            "environment, and takes packages, -r, -c, -e, -U, -q, --no-deps, --pre, "
            "--force-reinstall and the index options."
        )


def _parser() -> _Parser:
    parser = _Parser(add_help=False)
    parser.add_argument("packages", nargs="*")
    parser.add_argument("-r", "--requirement", action="append", default=[])
    parser.add_argument("-U", "--upgrade", action="store_true")
    parser.add_argument("--force-reinstall", "-I", "--ignore-installed", action="store_true")
    parser.add_argument("-q", "--quiet", action="count", default=0)
    parser.add_argument("-v", "--verbose", action="count")
    for flag in ("--no-index", *_PASSED_FLAGS, *_IGNORED_FLAGS):
        parser.add_argument(flag, action="store_true", dest=flag)
    for names in (*_INDEX_OPTIONS, *_PASSED_OPTIONS, *((name,) for name in _IGNORED_OPTIONS)):
        parser.add_argument(*names, action="append", default=[], dest=_long(names))
    return parser


def read_install(
    arguments: Sequence[str], installed: Inventory, variables: Mapping[str, str]
) -> tuple[Request, bool]:
    """The request, and whether it is to be quiet."""
    parsed = _parser().parse_intermixed_args(arguments)
    values = vars(parsed)
    packages = list(parsed.packages)
    options = [flag for flag in _PASSED_FLAGS if values[flag]]
    for file in parsed.requirement:
        lines = _plain_requirements(file)
        packages += lines or []
        options += [f"--requirement={os.path.expanduser(file)}"] * (lines is None)
    for name in map(_long, _PASSED_OPTIONS):
        options += [f"{name}={value}" for value in values[name]]
    if any(redact(option) != option for option in options):
        raise PackageError(
            "A password in -r, -c or -e would show in the installer's command line. "
            "Put it in ~/.netrc, or give the URL as a package."
        )
    has_own_source = any(option.startswith(("--requirement=", "--editable=")) for option in options)
    if not (packages or parsed.requirement or has_own_source):
        raise PackageError("pip install: name at least one package.")

    index_options = {
        name[2:]: " ".join(values[name]) for name in map(_long, _INDEX_OPTIONS) if values[name]
    }
    if values["--no-index"]:
        index_options["no-index"] = "1"
    anew = parsed.upgrade or parsed.force_reinstall
    plan = plan_install(packages, installed, variables, anew=anew)
    request = Request(plan, options, index_options, parsed.upgrade, parsed.force_reinstall)
    return request, parsed.quiet > 0


def _long(names: Sequence[str]) -> str:
    return next(name for name in names if name.startswith("--"))


def _plain_requirements(file: str) -> list[str] | None:
    """The file's requirements, or None if it uses more of the format and needs the installer."""
    if "://" in file:
        return None
    try:
        lines = requirement_lines(file)
    except OSError as error:
        raise PackageError(f"Cannot read {file} on the session: {error.strerror}.") from None
    if any(re.search(r"^-|\s--|\\$|\$\{", line) for line in lines):
        return None
    return lines
