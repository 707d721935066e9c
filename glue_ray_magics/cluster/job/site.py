"""A Ray job as the place where an agent runs."""

from __future__ import annotations

import importlib
import json
import os
import site
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from glue_ray_magics.cluster.agent.site import Ending, KernelPlan
from glue_ray_magics.cluster.agent.variables import session_variables
from glue_ray_magics.cluster.environment import Environment
from glue_ray_magics.cluster.environment.inventory import Inventory
from glue_ray_magics.cluster.job.folders import JobFolders
from glue_ray_magics.cluster.job.listener import DashboardListener
from glue_ray_magics.cluster.job.node_reservation import NodeReservation, Orders
from glue_ray_magics.cluster.nodes.node_folder import GCS_ADDRESS, PREFIX, STEPS_NEEDED
from glue_ray_magics.cluster.nodes.recipe import Recipe, RecipeStore, is_secret
from glue_ray_magics.cluster.ray_private import Store
from glue_ray_magics.common.versions import version_of
from glue_ray_magics.link.calls import Handler
from glue_ray_magics.link.connection import Connection
from glue_ray_magics.link.dashboard.wire import package_uri
from glue_ray_magics.link.frames import Bytes
from glue_ray_magics.link.session_calls import LAST_MESSAGE, PACKAGE_PART, PackagePartArguments
from glue_ray_magics.link.spec import SessionInfo, SessionSpec

_KERNEL_NEEDS = "ipykernel>=6.9"
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_SOURCE_FOLDER = str(Path(__file__).parents[3])


class JobSite:
    """The `Site` of a session on a remote cluster. It also has the other nodes prepared."""

    def __init__(self, session_id: str, folders: JobFolders) -> None:
        self.folder = self.log_folder = folders.private
        self.calls: Mapping[str, Handler] = {
            **PACKAGE_PART.answered_with_buffers_by(self._store_part),
            **LAST_MESSAGE.answered_by(lambda given: self.last_message()),
        }
        self.ending: Ending | None = None
        self._session_id = session_id
        self._folders = folders
        store = Store(os.environ["RAY_ADDRESS"])
        self._recipes = RecipeStore(store, folders.names)
        self._listener = DashboardListener(store, folders.ray_logs, folders.names)
        self._reservation: NodeReservation | None = None
        self._notes: list[str] = []

    def accept(self) -> Connection:
        return self._listener.accept()

    def prepare(
        self, spec: SessionSpec, report: Callable[[str], None], cancelled: threading.Event
    ) -> KernelPlan:
        variables = session_variables(spec)
        recipe = Recipe([_KERNEL_NEEDS, *spec.requirements], variables, spec.install_timeout * 60)
        environment = self._recipes.build(recipe, self._folders.node, report, cancelled)
        self._folders.node.update({"is_head": True})
        self._notes += environment.notes
        _use_packages(environment)

        # Workers do without ipykernel, so that a session with no packages installs nothing there.
        wanted = recipe.requirements if spec.requirements else []
        pins = _versions(environment) if wanted else []
        self._recipes.publish(replace(recipe, requirements=wanted, pins=pins))
        runtime_env = self._workers_env(variables, steps=int(bool(wanted or recipe.secrets)))
        nodes = spec.min_workers or 1
        if (wanted or nodes > 1) and not cancelled.is_set():
            self._reservation = NodeReservation(
                Orders(self._folders.names.prefix, runtime_env, nodes, steps=int(bool(wanted)))
            )
        kernel_variables = {
            **_inherited_variables(),
            **variables,
            **environment.variables,
            "GLUE_RAY_RUNTIME_ENV": json.dumps(runtime_env),
            "GLUE_RAY_KERNEL_HOOK": "glue_ray_magics.cluster.kernel.job_hook:install",
        }
        return KernelPlan(environment.python, kernel_variables, self._folders.work)

    def wait_until_ready(
        self, report: Callable[[str], None], cancelled: threading.Event
    ) -> SessionInfo:
        if self._reservation:
            self._notes += self._reservation.wait(report, cancelled)
        # Only the notebook knows by what address it reaches the cluster.
        return SessionInfo(self._session_id, place="", notes=self._notes)

    def check(self, kept: bool) -> Ending | None:
        # A notebook that has gone may only be asleep, and Ray ends the job if the head fails.
        return None

    def save_tags(self, tags: dict[str, str]) -> None:
        """Ray has no way to change a job's metadata, so only `%status` shows later tags."""

    def last_message(self) -> list[str]:
        return self._folders.left_files()

    def close(self, ending: Ending) -> None:
        self.ending = ending
        if self._reservation:
            self._reservation.close()
        # The ending comes first: a notebook that gets no answer looks for it.
        self._folders.close(ending)
        self._listener.close()

    def _store_part(
        self, given: PackagePartArguments, buffers: Sequence[Bytes]
    ) -> tuple[None, Sequence[Bytes]]:
        self._recipes.put_part(given["digest"], given["number"], bytes(buffers[0]))
        return None, ()

    def _workers_env(self, variables: dict[str, str], steps: int) -> dict[str, Any]:
        public = {name: value for name, value in variables.items() if not is_secret(name, value)}
        ours = {
            PREFIX: self._folders.names.prefix,
            GCS_ADDRESS: os.environ["RAY_ADDRESS"],
            STEPS_NEEDED: str(steps),
        }
        source = package_uri(self._folders.names.source)
        return {"py_modules": [source], "env_vars": {**public, **ours}}


def _use_packages(environment: Environment) -> None:
    """The agent needs pyzmq too. The first path is the layer, which `%pip` may change."""
    for path in environment.site_paths[1:]:
        sys.path.insert(0, str(path))
        site.addsitedir(str(path))
    importlib.invalidate_caches()


def _versions(environment: Environment) -> list[str]:
    """What the head got, so that a node which joins next week gets the same."""
    return [
        f"{package.name}=={package.version}"
        for package in Inventory(environment.site_paths[1:])
        if not (package.location / "direct_url.json").exists()
    ]


def _inherited_variables() -> dict[str, str]:
    """The job's environment, without what Ray set for the job's own process."""
    import ray

    variables = dict(os.environ)
    paths = variables.pop("PYTHONPATH", "").split(os.pathsep)
    if others := [path for path in paths if path and path != _SOURCE_FOLDER]:
        variables["PYTHONPATH"] = os.pathsep.join(others)
    if variables.get("OMP_NUM_THREADS") == "1":  # because the job reserves no CPU
        del variables["OMP_NUM_THREADS"]
    variables.pop("RAY_JOB_STOP_WAIT_TIME_S", None)
    # This ties the kernel to the job in the dashboard. Older Ray would ignore its runtime_env.
    config = json.loads(variables.pop(_JOB_CONFIG, "{}"))
    if version_of(ray.__version__) >= (2, 10):
        variables[_JOB_CONFIG] = json.dumps({**config, "runtime_env": {}})
    return variables
