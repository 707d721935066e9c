"""How to give a node the session's packages. It lives in the cluster's key-value store.

The dashboard cannot read that store, and Ray does not log it, so it is also how secret variables
reach workers.
"""

from __future__ import annotations

import json
import sys
import threading
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import TypedDict

from glue_ray_magics.cluster.environment import Environment, build_environment
from glue_ray_magics.cluster.environment.inventory import Inventory, base_paths
from glue_ray_magics.cluster.environment.own_cuda import for_this_node
from glue_ray_magics.cluster.nodes.node_folder import NodeFolder, NodeStatus
from glue_ray_magics.cluster.ray_private import Store
from glue_ray_magics.common.redact import redact_value
from glue_ray_magics.link.dashboard.wire import Names
from glue_ray_magics.transfer.package_files import fetch_file


def is_secret(name: str, value: str) -> bool:
    return redact_value(name, value) != value


class PipInstall(TypedDict):
    """A `%pip install` that the session kernel has run, for each other node to repeat."""

    arguments: list[str]
    tensorflow: list[str]  # how the user asked for it, if they did; see `own_cuda`
    variables: dict[str, str]


@dataclass
class Recipe:
    """Its first step builds the environment; each later one repeats a `%pip install`."""

    requirements: list[str]
    variables: dict[str, str]
    seconds: float
    installs: list[PipInstall] = field(default_factory=list)
    pins: list[str] = field(default_factory=list)  # the versions that the head got

    @property
    def steps(self) -> int:
        return 1 + len(self.installs)

    @property
    def secrets(self) -> dict[str, str]:
        return {name: value for name, value in self.variables.items() if is_secret(name, value)}


class RecipeStore:
    """A session's recipe and the files that it names. The head writes; other nodes read."""

    def __init__(self, store: Store, names: Names) -> None:
        self._store = store
        self._names = names

    def recipe(self) -> Recipe | None:
        """None once the session has ended."""
        data = self._store.get(self._names.recipe)
        return None if data is None else Recipe(**json.loads(data))

    def publish(self, recipe: Recipe) -> None:
        self._store.put(self._names.recipe, json.dumps(asdict(recipe)).encode())

    def put_part(self, digest: str, number: int, part: bytes) -> None:
        self._store.put(self._names.file_part(digest, number), part)

    def with_local_files(self, requirements: list[str], folder: NodeFolder) -> list[str]:
        return [fetch_file(each, self._get_part, folder.files) for each in requirements]

    def build(
        self,
        recipe: Recipe,
        folder: NodeFolder,
        report: Callable[[str], None],
        cancelled: threading.Event,
    ) -> Environment:
        """Take the recipe's first step on this node."""
        wanted = for_this_node(recipe.requirements, recipe.pins, Inventory(base_paths()))
        environment = build_environment(
            self.with_local_files(wanted, folder),
            layer=folder.layer,
            variables=recipe.variables,
            report=report,
            cancelled=cancelled,
            startup_module="glue_ray_magics.cluster.nodes.process_setup",
            timeout=recipe.seconds,
        )
        folder.update(
            NodeStatus(
                paths=[str(path) for path in environment.site_paths],
                base=sys.prefix,
                variables={**recipe.secrets, **environment.variables},
            )
        )
        return environment

    def _get_part(self, digest: str, number: int) -> bytes | None:
        return self._store.get(self._names.file_part(digest, number))
