"""What the session kernel does differently as part of a job."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import ray

from glue_ray_magics.cluster.kernel import pip_magic, storage_warning
from glue_ray_magics.cluster.kernel.ray_connection import extend_runtime_env
from glue_ray_magics.cluster.nodes.node_folder import STEPS_NEEDED
from glue_ray_magics.cluster.nodes.other_nodes import bring_packages
from glue_ray_magics.cluster.nodes.recipe import RecipeStore
from glue_ray_magics.cluster.ray_private import Store
from glue_ray_magics.link.dashboard.wire import Names
from glue_ray_magics.link.spec import SessionSpec
from glue_ray_magics.transfer.package_files import name_found_wheels, send_file

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from glue_ray_magics.cluster.environment.pip_command import Change


def install(shell: InteractiveShell, spec: SessionSpec) -> None:
    names, address = Names.of(spec.session_id), os.environ["RAY_ADDRESS"]

    def install_on_other_nodes(change: Change) -> None:
        recipes = RecipeStore(Store(address), names)
        recipe = recipes.recipe()
        assert recipe
        recipe.installs.append(
            {
                "arguments": [
                    send_file(each, recipes.put_part)
                    for each in name_found_wheels(change.requirements)
                ],
                "tensorflow": change.tensorflow,
                # A cell may have named an index with %env.
                "variables": {
                    name: value
                    for name, value in os.environ.items()
                    if name.startswith(("PIP_", "UV_"))
                },
            }
        )
        recipes.publish(recipe)
        extend_runtime_env({"env_vars": {STEPS_NEEDED: str(recipe.steps)}})
        if ray.is_initialized():
            for note in bring_packages(names.prefix, recipe.steps, lambda step: None):
                print(note)

    pip_magic.register(shell, install_on_other_nodes)
    storage_warning.install()
    # From here on, a task's own py_modules are added to ours instead of replacing them.
    extend_runtime_env({})
