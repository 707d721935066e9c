"""Gives tasks and actors the variables, path and folder that cells have set up.

Ray logs a runtime env and puts it on command lines, and a variable may be a secret. So the changes
go into the cluster's key-value store, and the runtime env only names them. Ray starts new workers
for each name, which therefore also import reloaded modules afresh.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from typing import Any, TypedDict

from glue_ray_magics.cluster.variable_names import SURROUNDINGS
from glue_ray_magics.common import surroundings


class _Changes(TypedDict):
    """What the store holds under one name."""

    variables: dict[str, str | bool]
    path: dict[str, int]
    home: str
    folder: str
    reloads: int


class _Label(TypedDict):
    """What a runtime env says of them."""

    address: str  # the store's
    name: str
    own_variables: list[str]  # these, and `own_folder`, the task's own runtime env has decided
    own_folder: bool


class Labeller:
    """Adds the label to each runtime env that this process submits."""

    def __init__(self, prefix: str | None) -> None:
        """A remote session's keys begin with its `prefix`, by which they are deleted at its end."""
        self._prefix = prefix or "glue-ray-"
        self._stored: dict[str, tuple[str, str]] = {}

    def label(
        self, runtime_env: dict[str, Any], job: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """`job` is the runtime env that a cell has given to `ray.init`."""
        inherited = _own_label()
        if surroundings.is_followed():
            address, name = self._store_changes()
            label = _Label(address=address, name=name, own_variables=[], own_folder=False)
            if not (name or inherited):
                return runtime_env
        elif inherited and runtime_env:
            label = inherited
        else:
            return runtime_env
        for given in (runtime_env, job or {}):
            label["own_variables"] = sorted({*label["own_variables"], *given.get("env_vars", ())})
            label["own_folder"] |= bool(given.get("working_dir"))
        variables = {**runtime_env.get("env_vars", {}), SURROUNDINGS: json.dumps(label)}
        return {**runtime_env, "env_vars": variables}

    def _store_changes(self) -> tuple[str, str]:
        """The store's address and their name there, or blanks if nothing has changed."""
        here = surroundings.here()
        here.modules.look()
        reloads = here.earlier_reloads + sum(here.modules.reloads.values())
        variables, path, folder = here.variables(), here.path(), here.folder()
        if not (variables or path or reloads or folder != here.home):
            return "", ""
        text = json.dumps(
            _Changes(variables=variables, path=path, home=here.home, folder=folder, reloads=reloads)
        )
        if text not in self._stored:
            import ray

            from glue_ray_magics.cluster.ray_private import Store

            address = ray.get_runtime_context().gcs_address
            # Not a digest, from which a short secret could be worked out.
            name = f"{self._prefix}surroundings-{os.urandom(12).hex()}.zip"
            Store(address).put(name, text.encode())
            self._stored[text] = address, name
        return self._stored[text]


def follow(prefix: str | None) -> None:
    """In a worker, once it has imported Ray: take the changes over, and pass them on."""
    from glue_ray_magics.cluster.ray_private import Store, adjust_submitted_runtime_envs

    adjust_submitted_runtime_envs(Labeller(prefix).label)
    label = _own_label()
    # A detached actor may restart after its session has ended, and taken its keys along.
    if label and label["name"] and (data := Store(label["address"]).get(label["name"])):
        _take_over(json.loads(data), label)


def _take_over(changes: _Changes, label: _Label) -> None:
    here, own = surroundings.here(), label["own_variables"]
    here.take_home(changes["home"])
    here.take_variables({name: v for name, v in changes["variables"].items() if name not in own})
    here.take_path(changes["path"])
    here.earlier_reloads = changes["reloads"]
    folder = changes["folder"]
    if folder != changes["home"] and not label["own_folder"] and not here.take_folder(folder):
        print(
            f"This node has no folder {folder}, so its tasks' relative paths start from "
            f"{os.getcwd()}. Use a folder that all nodes share, or a URL such as s3://.",
            file=sys.stderr,
        )


def _own_label() -> _Label | None:
    text = os.environ.get(SURROUNDINGS)
    label: _Label | None = json.loads(text) if text else None
    return label
