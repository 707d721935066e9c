"""Merges a platform team's YAML file into a RayJob, and keeps it off the token and the clean-up."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from glue_ray_magics.backends.kubernetes import marks
from glue_ray_magics.link.errors import SettingError
from glue_ray_magics.link.frames import Json

_MOST_BYTES = 256 * 1024
_MOST_VALUES = 50_000  # YAML's aliases can make a small file vast
_ITEM_NAMES = {"workerGroupSpecs": "groupName"}  # other lists' items have a "name"
_OPEN_TO_CHANGE = re.compile(r"metadata\.(labels|annotations)\b|spec\.rayClusterSpec\.")
_KEPT_AS_IT_IS = re.compile(
    rf"spec\.rayClusterSpec\.(authOptions|suspend|managedBy)|.*\.({marks.PREFIX}|{marks.MANAGED_BY})"
    r"|.*\.rayStartParams\.(dashboard-port|dashboard-host|include-dashboard)$"
)
_TOKEN_VARIABLES = re.compile(r"RAY_AUTH_\w+|RAY_ENABLE_K8S_TOKEN_AUTH")
_EXAMPLE = "docs/kubernetes.md has an example."


class _Unusable(Exception):
    """Its message completes "The overlay ..."."""


def apply_overlay(manifest: Json, path: Path) -> Json:
    """Mappings merge, `null` removes, list items merge by name, and other items are added."""
    try:
        overlay = _read(path)
        merged = _merge(manifest, overlay, "")
        _refuse_unsafe_changes(manifest, merged)
        _refuse_stray_names(merged)
    except _Unusable as fault:
        raise SettingError(f"The overlay {path} {fault}") from None
    return dict(merged)


def _read(path: Path) -> Json:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise _Unusable("is larger than 256 KiB. Put large data in a ConfigMap.")
        documents = [each for each in yaml.safe_load_all(path.read_bytes()) if each is not None]
        if len(documents) > 1 or not all(isinstance(each, dict) for each in documents):
            raise _Unusable(f"must be one mapping, shaped like part of a RayJob. {_EXAMPLE}")
        overlay = documents[0] if documents else {}
        if any(count > _MOST_VALUES for count, _ in enumerate(_leaves(overlay))):
            raise _Unusable(f"has more than {_MOST_VALUES} values. Shorten it.")
        # YAML reads 2027-01-01 as a date, where Kubernetes means text.
        return dict(json.loads(json.dumps(overlay, default=str)))
    except OSError as error:
        raise _Unusable(f"cannot be read: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError, TypeError, ValueError) as error:
        # The parser's whole message quotes the line, which may hold a password.
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        where = f" at line {mark.line + 1}: {problem}" if mark else ""
        raise _Unusable(f"is not valid YAML in UTF-8{where}. Repair it.") from None


def _merge(ours: Any, theirs: Any, key: str) -> Any:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        merged = {**ours, **{name: _merge(ours.get(name), theirs[name], name) for name in theirs}}
        return {name: value for name, value in merged.items() if value is not None}
    if isinstance(ours, list) and isinstance(theirs, list):
        field = _ITEM_NAMES.get(key, "name")
        items, names = list(ours), [each.get(field) for each in ours]
        for item in theirs:
            if isinstance(item, dict) and item.get(field) in names:
                index = names.index(item[field])
                items[index] = _merge(items[index], item, key)
            else:
                items.append(item)
        return items
    if isinstance(ours, (dict, list)) and theirs is not None:
        raise _Unusable(f"must give {key} a {'list' if isinstance(ours, list) else 'mapping'}.")
    return theirs


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, (dict, list)) and value:
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(each, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


def _refuse_unsafe_changes(manifest: Json, merged: Json) -> None:
    before, after = dict(_leaves(manifest)), dict(_leaves(merged))
    for path in sorted({*before, *after}):
        if before.get(path) == after.get(path):
            continue
        if variable := _TOKEN_VARIABLES.search(f"{path} {after.get(path)}"):
            raise _Unusable(
                f"names {variable[0]}. KubeRay gives each cluster a token of its own, and this "
                "would switch that off or lock KubeRay out. Remove it."
            )
        if _KEPT_AS_IT_IS.match(path) or not _OPEN_TO_CHANGE.match(path):
            raise _Unusable(
                f"changes {path}. An overlay may add to metadata.labels, metadata.annotations and "
                "spec.rayClusterSpec, and must leave the token, the dashboard and the clean-up as "
                f"they are. Remove that. {_EXAMPLE}"
            )


def _refuse_stray_names(merged: Json) -> None:
    """A container or group under another name than ours would be added, half made."""
    cluster = merged["spec"]["rayClusterSpec"]
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        try:
            whole = all(each["image"] for each in group["template"]["spec"]["containers"])
        except (KeyError, TypeError):
            whole = False
        if not whole:
            raise _Unusable(
                "adds a container or a worker group that has no image. To change ours, give the "
                "container `name: ray` and the group `groupName: workers`."
            )
