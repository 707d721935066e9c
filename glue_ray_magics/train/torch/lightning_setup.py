"""Makes Lightning's `Trainer` and Fabric use the workers, in place of processes of their own."""

from __future__ import annotations

import functools
import importlib
import os
import re
from types import ModuleType
from typing import Any, Callable

from glue_ray_magics.common.after_import import after_import

# For each module: its class, and the package that has the cluster environments for that.
_ENTRIES = {
    "lightning.pytorch": ("Trainer", "lightning.fabric"),
    "lightning.fabric": ("Fabric", "lightning.fabric"),
    "pytorch_lightning": ("Trainer", "lightning_fabric"),
    "lightning_fabric": ("Fabric", "lightning_fabric"),
}
_STARTS_PROCESSES = re.compile("^auto$|^ddp_(spawn|fork|notebook)")


def install(has_group: Callable[[], bool]) -> None:
    for name, (cls, fabric) in _ENTRIES.items():
        after_import(name, functools.partial(_patch, cls, fabric, has_group))


def _patch(name: str, fabric: str, has_group: Callable[[], bool], module: ModuleType) -> None:
    cls = getattr(module, name)
    original = cls.__init__

    @functools.wraps(original)
    def init(self: Any, *args: Any, **options: Any) -> None:
        original(self, *args, **(_for_the_group(fabric, options) if has_group() else options))

    cls.__init__ = init


def _for_the_group(fabric: str, options: dict[str, Any]) -> dict[str, Any]:
    environments = importlib.import_module(f"{fabric}.plugins.environments")
    given, strategy = options.get("plugins") or [], options.get("strategy", "auto")
    plugins = list(given) if isinstance(given, (list, tuple)) else [given]
    own = [*plugins, getattr(strategy, "cluster_environment", None)]
    if not any(isinstance(each, environments.ClusterEnvironment) for each in own):
        plugins.append(environments.TorchElasticEnvironment())  # which reads torchrun's variables
    if isinstance(strategy, str):
        strategy = _STARTS_PROCESSES.sub("ddp", strategy)
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    nodes = int(os.environ["WORLD_SIZE"]) // devices
    return {
        **options,
        "plugins": plugins,
        "strategy": strategy,
        "devices": devices,
        "num_nodes": nodes,
    }
