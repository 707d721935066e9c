"""A session's Python environment.

    the layer     a virtual environment of the session's own, which `%pip install` writes to
    the cache     what the requirements add to the base; shared, and never changed once built
    the base      the running interpreter's own packages; never changed

Each hides the same package in those below it. Importing this needs only the standard library.
"""

from __future__ import annotations

import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from glue_ray_magics.cluster.environment.cache import PackageCache, PackageSet, cache_key
from glue_ray_magics.cluster.environment.failures import disk_errors
from glue_ray_magics.cluster.environment.indexes import BASE_PREFIX
from glue_ray_magics.cluster.environment.installer import Request, install
from glue_ray_magics.cluster.environment.inventory import Inventory, base_paths
from glue_ray_magics.cluster.environment.layer import RAY_PIN_FILE, make_layer
from glue_ray_magics.cluster.environment.process import Supervision
from glue_ray_magics.cluster.environment.requirements import plan_install
from glue_ray_magics.cluster.environment.venvs import VirtualEnv


@dataclass
class Environment:
    """What `build_environment` made, and how a process comes to use it."""

    python: Path
    site_paths: list[Path]  # the layer, then the cache; on PYTHONPATH they do what `python` does
    variables: dict[str, str]  # to add to those of every process that uses `python`
    notes: list[str]


def build_environment(
    requirements: list[str],
    *,
    layer: Path,
    variables: Mapping[str, str],
    report: Callable[[str], None],
    cancelled: threading.Event,
    startup_module: str | None = None,
    timeout: float = 600,
) -> Environment:
    """Make a virtual environment at `layer` in which the requirements are met.

    `variables` go over this process's own, and hold the user's index settings. Raises PackageError,
    also when `cancelled` is set. The cached packages are kept for as long as `layer` exists.
    """
    variables = {**os.environ, **variables}
    own = VirtualEnv(layer.absolute())
    base = Inventory(base_paths())
    with disk_errors():
        own.create()
        supervision = Supervision(report, cancelled, timeout)
        packages = _provide(requirements, base, own, variables, supervision)
        cached = packages.environment if packages else None
        make_layer(own, cached, base, startup_module)
    site_paths = [own.site, cached.site] if cached else [own.site]
    added = _activation(own, variables)
    search = variables.get("PYTHONPATH", "").split(os.pathsep)
    if any(Path(os.path.abspath(entry)) in base.paths for entry in search if entry):
        # Packages there come before those of any environment, and would hide what was asked for.
        added["PYTHONPATH"] = os.pathsep.join([*map(str, site_paths), *search])
    return Environment(own.python, site_paths, added, packages.notes if packages else [])


def _provide(
    requirements: list[str],
    base: Inventory,
    layer: VirtualEnv,
    variables: Mapping[str, str],
    supervision: Supervision,
) -> PackageSet | None:
    if not requirements:
        return None
    cache = PackageCache.of_user(variables)
    key = cache_key(requirements, base, variables)
    if key and (found := cache.find(key, layer.root, supervision)):
        return found
    plan = plan_install(requirements, base, variables)
    if plan.is_met:
        return None

    def build(target: VirtualEnv) -> list[str]:
        return install(Request(plan), target, base, variables, supervision).notes

    if key and cache.is_writable():
        return cache.build(key, layer.root, build, supervision)
    private = VirtualEnv(layer.root / "packages")
    notes = build(private)
    if key:
        notes.append(
            f"Packages are installed anew for each session, because {cache.root} cannot be "
            "written. Set GLUE_RAY_CACHE_DIR to a folder that can."
        )
    return PackageSet(private, notes)


def _activation(layer: VirtualEnv, variables: Mapping[str, str]) -> dict[str, str]:
    search = [str(layer.bin), os.path.dirname(sys.executable), sysconfig.get_path("scripts")]
    search += variables.get("PATH", os.defpath).split(os.pathsep)
    added = {
        "PATH": os.pathsep.join(dict.fromkeys(search)),
        "VIRTUAL_ENV": str(layer.root),
        BASE_PREFIX: sys.prefix,  # whose pip.conf `%pip` goes on honouring
    }
    # These would send a bare `uv pip install` to the user's own environment.
    for name, value in {"UV_SYSTEM_PYTHON": "0", "UV_PYTHON": str(layer.python)}.items():
        if name in variables:
            added[name] = value
    pin = (layer.root / RAY_PIN_FILE).as_uri()  # uv splits the variable at spaces
    added["UV_CONSTRAINT"] = f"{variables.get('UV_CONSTRAINT', '')} {pin}".strip()
    return added
