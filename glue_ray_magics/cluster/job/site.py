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
from glue_ray_magics.cluster.job.door import Door
from glue_ray_magics.cluster.job.holder import Holder
from glue_ray_magics.cluster.job.places import Places
from glue_ray_magics.cluster.nodes.node_folder import GCS_ADDRESS, PREFIX, STEPS_NEEDED
from glue_ray_magics.cluster.nodes.ray_private import Store
from glue_ray_magics.cluster.nodes.recipe import Recipe, Shelf, is_secret
from glue_ray_magics.common.versions import version_of
from glue_ray_magics.link.calls import Answer, Handler
from glue_ray_magics.link.connection import Connection
from glue_ray_magics.link.dashboard.wire import package_uri
from glue_ray_magics.link.frames import Bytes
from glue_ray_magics.link.spec import SessionInfo, SessionSpec

_KERNEL_NEEDS = "ipykernel>=6.9"
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_SOURCE_FOLDER = str(Path(__file__).parents[3])


class JobSite:
    def __init__(self, session_id: str, places: Places) -> None:
        self.folder = self.log_folder = places.private
        self.calls: Mapping[str, Handler] = {
            "package_part": self._store_part,
            "farewell": lambda arguments, buffers: Answer(self.farewell()),
        }
        self.ending: Ending | None = None
        self._session_id = session_id
        self._places = places
        store = Store(os.environ["RAY_ADDRESS"])
        self._shelf = Shelf(store, places.names)
        self._door = Door(store, places.ray_logs, places.names)
        self._holder: Holder | None = None
        self._notes: list[str] = []

    def accept(self) -> Connection:
        return self._door.accept()

    def prepare(
        self, spec: SessionSpec, report: Callable[[str], None], cancelled: threading.Event
    ) -> KernelPlan:
        variables = session_variables(spec)
        recipe = Recipe([_KERNEL_NEEDS, *spec.requirements], variables, spec.install_timeout * 60)
        environment = self._shelf.build(recipe, self._places.node, report, cancelled)
        self._places.node.update(is_head=True)
        self._notes += environment.notes
        _use_packages(environment)

        # Workers do without ipykernel, so that a session with no packages installs nothing there.
        wanted = [*recipe.requirements, *_versions(environment)] if spec.requirements else []
        self._shelf.publish(replace(recipe, requirements=wanted))
        runtime_env = self._workers_env(variables, steps=int(bool(wanted or recipe.secrets)))
        nodes = spec.min_workers or 1
        if (wanted or nodes > 1) and not cancelled.is_set():
            self._holder = Holder(self._places.names.prefix, runtime_env, nodes, int(bool(wanted)))
        kernel_variables = {
            **_inherited_variables(),
            **variables,
            **environment.variables,
            "GLUE_RAY_RUNTIME_ENV": json.dumps(runtime_env),
            "GLUE_RAY_KERNEL_HOOK": "glue_ray_magics.cluster.kernel.job_hook:install",
        }
        return KernelPlan(environment.python, kernel_variables, self._places.work)

    def wait_until_ready(
        self, report: Callable[[str], None], cancelled: threading.Event
    ) -> SessionInfo:
        if self._holder:
            self._notes += self._holder.wait(report, cancelled)
        # Only the notebook knows by what address it reaches the cluster.
        return SessionInfo(self._session_id, place="", notes=self._notes)

    def check(self, kept: bool) -> Ending | None:
        # A notebook that has gone may only be asleep, and Ray ends the job if the head fails.
        return None

    def farewell(self) -> list[str]:
        return self._places.left_files()

    def close(self, ending: Ending) -> None:
        self.ending = ending
        if self._holder:
            self._holder.close()
        # The ending comes first: a notebook that finds the door shut looks for it.
        self._places.close(ending)
        self._door.close()

    def _store_part(self, arguments: dict[str, Any], buffers: Sequence[Bytes]) -> Answer:
        self._shelf.put_part(arguments["digest"], arguments["number"], bytes(buffers[0]))
        return Answer()

    def _workers_env(self, variables: dict[str, str], steps: int) -> dict[str, Any]:
        public = {name: value for name, value in variables.items() if not is_secret(name, value)}
        ours = {
            PREFIX: self._places.names.prefix,
            GCS_ADDRESS: os.environ["RAY_ADDRESS"],
            STEPS_NEEDED: str(steps),
        }
        source = package_uri(self._places.names.source)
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
