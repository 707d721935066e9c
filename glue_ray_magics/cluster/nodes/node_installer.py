"""Keeps a session's packages on a node other than the head, and removes them when it has ended.

The first worker on a node starts it: `python -m ... PREFIX GCS_ADDRESS`.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from glue_ray_magics.cluster.environment.inventory import Inventory, base_paths
from glue_ray_magics.cluster.environment.own_cuda import for_this_node
from glue_ray_magics.cluster.nodes.node_folder import NodeFolder
from glue_ray_magics.cluster.nodes.recipe import PipInstall, Recipe, RecipeStore
from glue_ray_magics.cluster.ray_private import Store
from glue_ray_magics.common.redact import redact
from glue_ray_magics.link.dashboard.wire import Names
from glue_ray_magics.link.errors import PackageError
from glue_ray_magics.link.frames import LinkBroken

_POLL_SECONDS = 1.0
_SILENT_GCS_SECONDS = 60.0

# The arguments come on standard input, since an index's address may hold a password.
_PIP = """\
import json, sys
from glue_ray_magics.cluster.environment.pip_command import main
sys.argv[1:] = json.load(sys.stdin)
raise SystemExit(main())
"""


class NodeInstaller:
    """Polls the recipe and takes its steps. It stops when the recipe, or the cluster, is gone."""

    def __init__(self, recipes: RecipeStore, folder: NodeFolder) -> None:
        self._recipes = recipes
        self._folder = folder
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None
        self._pip: subprocess.Popen[str] | None = None

    def run(self) -> None:
        try:
            self._follow_recipe()
        finally:
            self._ended.set()
            if self._pip:
                self._pip.send_signal(signal.SIGINT)
            if self._thread:
                self._thread.join(10)

    def _follow_recipe(self) -> None:
        heard = time.monotonic()
        while time.monotonic() - heard < _SILENT_GCS_SECONDS:
            with contextlib.suppress(LinkBroken):
                recipe = self._recipes.recipe()
                heard = time.monotonic()
                if recipe is None:
                    return
                busy = self._thread and self._thread.is_alive()
                if not busy and self._folder.status().get("steps", 0) < recipe.steps:
                    self._thread = threading.Thread(target=self._catch_up, args=[recipe])
                    self._thread.daemon = True
                    self._thread.start()
            time.sleep(_POLL_SECONDS)

    def _catch_up(self, recipe: Recipe) -> None:
        for step in range(self._folder.status().get("steps", 0), recipe.steps):
            error = None
            try:
                if step == 0:
                    self._folder.update({"variables": recipe.secrets})
                    self._recipes.build(recipe, self._folder, self._report, self._ended)
                else:
                    self._install(recipe, recipe.installs[step - 1])
            except Exception as failure:
                error = redact(str(failure))
            if self._ended.is_set():
                return
            self._folder.update({"steps": step + 1, "error": error, "doing": None})

    def _report(self, doing: str) -> None:
        self._folder.update({"doing": doing})

    def _install(self, recipe: Recipe, install: PipInstall) -> None:
        installed = Inventory([*map(Path, self._folder.status()["paths"]), *base_paths()])
        wanted = for_this_node(install["tensorflow"], install["arguments"], installed)
        arguments = self._recipes.with_local_files(wanted, self._folder)
        activation = self._folder.status()["variables"]
        self._pip = subprocess.Popen(
            [self._folder.layer / "bin/python", "-c", _PIP],
            env={**os.environ, **recipe.variables, **install["variables"], **activation},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        _, complaint = self._pip.communicate(json.dumps(["install", *arguments]))
        if self._pip.returncode:
            raise PackageError(complaint.strip().removeprefix("ERROR: "))


def main(prefix: str, gcs_address: str) -> None:
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit())
    folder = NodeFolder(prefix)
    try:
        NodeInstaller(RecipeStore(Store(gcs_address), Names(prefix)), folder).run()
    finally:
        shutil.rmtree(folder.path, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
