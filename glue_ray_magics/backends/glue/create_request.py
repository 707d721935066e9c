"""Turns the settings into a CreateSession request."""

from __future__ import annotations

import itertools
import math
import re
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from glue_ray_magics.backends.glue.api import GlueApi
from glue_ray_magics.backends.glue.faults import AwsError
from glue_ray_magics.common.redact import redact
from glue_ray_magics.link.errors import SettingError
from glue_ray_magics.link.frames import Json
from glue_ray_magics.link.spec import IDLE_MINUTES, KEPT_IDLE_MINUTES, SessionSpec
from glue_ray_magics.settings.settings import Settings
from glue_ray_magics.settings.table import SETTINGS, Scope
from glue_ray_magics.settings.value_parsers import is_role_arn
from glue_ray_magics.settings.worker_sizes import is_glue_name

RAY_COMMAND = "glueray"

# The release of AWS's kernel whose requests and replies we use; Glue is always told one.
_KERNEL_VERSION = "1.0.4"
# AWS's kernel ignores these magics for Ray, but sends the same values from any other source.
_SPARK_MAGICS = ("connections", "security_config", "extra_py_files", "extra_jars")
_MAX_ARGUMENTS, _MAX_ARGUMENT_LENGTH, _MAX_TAGS = 75, 4096, 50


def settings_request(settings: Settings, spec: SessionSpec) -> Json:
    """The request but for what `caller_fields` adds. Refuses what Glue would, and calls nothing."""
    default_idle = KEPT_IDLE_MINUTES if spec.keep else IDLE_MINUTES
    request = {
        "Id": spec.session_id,
        "Command": {"Name": RAY_COMMAND, "PythonVersion": "3.9"},
        "GlueVersion": _glue_version(settings),
        "IdleTimeout": math.ceil(spec.idle_timeout or min(default_idle, spec.timeout)),
        "DefaultArguments": _arguments(settings),
        "RequestOrigin": settings["request_origin"],
        **_capacity(settings, spec),
    }
    # Only on request, as in AWS's kernel: Glue refuses it for Ray jobs, and may for sessions.
    if settings.is_set("timeout"):
        request["Timeout"] = math.ceil(spec.timeout)
    if connections := _sent(settings, "connections"):
        request["Connections"] = {"Connections": connections}
    if security_config := _sent(settings, "security_config"):
        request["SecurityConfiguration"] = security_config
    return request


def caller_fields(settings: Settings, api: GlueApi, tags: dict[str, str]) -> Json:
    return {"Role": runtime_role(settings, api), "Tags": with_owner(api, tags)}


def with_owner(api: GlueApi, tags: dict[str, str]) -> dict[str, str]:
    """AWS's managed policies let only the user whose id is in this tag use the session."""
    tags = tags | {"owner": api.identity["UserId"].replace(",", "")}
    if len(tags) > _MAX_TAGS:
        raise SettingError(f"%%tags: Glue takes {_MAX_TAGS - 1} tags beside its own `owner` tag.")
    return tags


def runtime_role(settings: Settings, api: GlueApi) -> str:
    example = "such as %iam_role arn:aws:iam::123456789012:role/GlueSession"
    role: str | None = settings["iam_role"]
    if role and not is_role_arn(role):
        raise SettingError(f"%iam_role cannot be {redact(role)!r}. Give a whole ARN, {example}.")
    if role:
        return role
    caller = api.identity["Arn"]
    missing = f"A Glue session needs a role to run as. Give one, {example}."
    assumed = re.search(r":assumed-role/([^/]+)/", caller)
    if not assumed:
        raise SettingError(f"{missing} The caller, {caller}, is not a role.")
    try:
        return api.role_arn(assumed[1])  # the caller's ARN lacks the role's path
    except AwsError as fault:
        raise SettingError(f"{missing} The caller's own cannot be looked up. {fault}") from fault


def ignored_settings(settings: Settings) -> list[str]:
    labels = settings.given_in(Scope.NOT_ON_GLUE) + [f"%{name}" for name in _SPARK_MAGICS]
    names = dict.fromkeys(label.lstrip("%") for label in labels)
    return [
        f"%{name}"
        for name in names
        if name not in _SPARK_MAGICS or (settings[name] and not _sent(settings, name))
    ]


def _sent(settings: Settings, name: str) -> Any:
    given = settings.lookup(name)
    return None if name in _SPARK_MAGICS and given.source == f"%{name}" else given.value


def _glue_version(settings: Settings) -> str:
    version: str = settings["glue_version"]
    if int(version.split(".")[0]) < 4:
        raise SettingError(f"%glue_version is {version}, but Glue runs Ray from 4.0. Set 4.0.")
    return version


def _capacity(settings: Settings, spec: SessionSpec) -> Json:
    if settings["max_capacity"]:
        if settings.is_set("worker_type") or settings.is_set("number_of_workers"):
            raise SettingError(
                "max_capacity cannot go with %worker_type or %number_of_workers. Drop one side."
            )
        return {"MaxCapacity": settings["max_capacity"]}
    if not is_glue_name(settings["worker_type"]):
        raise SettingError(
            f"%worker_type is {settings['worker_type']}, a size for Kubernetes. "
            "Glue runs Ray on Z.2X."
        )
    if not settings["worker_type"].startswith("Z."):
        raise SettingError(
            f"%worker_type is {settings['worker_type']}, a Spark type. Glue runs Ray on Z.2X."
        )
    return {"WorkerType": settings["worker_type"], "NumberOfWorkers": spec.number_of_workers}


def _arguments(settings: Settings) -> dict[str, str]:
    arguments = {"--glue_kernel_version": _KERNEL_VERSION}
    for setting in SETTINGS.values():
        value = _sent(settings, setting.name) if setting.glue_arguments else None
        if value is None or value == []:
            continue
        typed = "--" + settings.lookup(setting.name).key.lstrip("-")
        name = typed if typed in setting.glue_arguments else setting.glue_arguments[0]
        if isinstance(value, list) or setting.name == "working_dir_archive":
            items = value if isinstance(value, list) else [value]
            value = ",".join(each for item in items for each in _list_items(setting.label, item))
        arguments[name] = str(value).lower() if isinstance(value, bool) else str(value)
    arguments |= settings.arguments

    if len(arguments) > _MAX_ARGUMENTS:
        raise SettingError(
            f"Glue takes {_MAX_ARGUMENTS} arguments, and these settings make {len(arguments)}."
        )
    for name, text in arguments.items():
        # Checked here because Glue's own refusal would quote the value, which may be a secret.
        if len(text) > _MAX_ARGUMENT_LENGTH or re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", text):
            raise SettingError(
                f"Glue takes up to {_MAX_ARGUMENT_LENGTH} characters for an argument, without "
                f"control characters. Shorten or correct {name}, which has {len(text)}."
            )
    return arguments


def _list_items(label: str, item: str) -> list[str]:
    """The item in pieces without commas, since Glue's lists have no way to quote one."""
    try:
        requirement = None if item.endswith((".whl", ".zip", ".gz")) else Requirement(item)
    except InvalidRequirement:
        requirement = None
    names_package = requirement is not None and label in (
        "%additional_python_modules",
        "--pip-install",
    )
    if "file://" in item or not (names_package or "://" in item):
        raise SettingError(
            f"{label} names {redact(item)!r}, but Glue cannot read files on this machine. "
            "Put the file in S3 and give its s3:// URL."
        )
    if "," not in item or requirement is None or requirement.url:
        return [item]
    extras = [f"[{extra}]" for extra in sorted(requirement.extras)]
    clauses = sorted(map(str, requirement.specifier))
    marker = f"; {requirement.marker}" if requirement.marker else ""
    return [
        f"{requirement.name}{extra}{clause}{marker}"
        for extra, clause in itertools.zip_longest(extras, clauses, fillvalue="")
    ]
