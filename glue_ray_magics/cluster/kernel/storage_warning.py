"""Warns before Ray Train starts on nodes that do not share its storage folder.

Ray finds that out only at the first checkpoint, which may be hours in.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import tempfile
from typing import Any

from glue_ray_magics.cluster.nodes.other_nodes import ask_nodes, other_nodes
from glue_ray_magics.cluster.ray_private import for_each_trainer_base
from glue_ray_magics.common.versions import version_of

_FIRST_RAY_WITHOUT_SYNCING = (2, 7)
_PROBE_SECONDS = 15


def install() -> None:
    import ray

    if version_of(ray.__version__) >= _FIRST_RAY_WITHOUT_SYNCING:
        for_each_trainer_base(_wrap_fit)


def warning_for(trainer: Any) -> str | None:
    import ray

    # Old-style trainers bring their checkpoints to the head themselves.
    if any(kind.__module__.startswith("glue_ray_magics.") for kind in type(trainer).__mro__):
        return None
    config = trainer.run_config
    path = str(config.storage_path or "~/ray_results").removeprefix("file://")
    if "://" in path or config.storage_filesystem or not ray.is_initialized():
        return None
    path = os.path.abspath(os.path.expanduser(path))
    if not (nodes := other_nodes()):
        return None
    os.makedirs(path, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path, prefix=".shared-") as marker:
        answers = ask_nodes(nodes, _PROBE_SECONDS, _exists, marker.name)
    if all(answers.values()):
        return None
    return (
        f"Warning: Ray Train will save to {path}, which the cluster's other nodes do not share "
        "with its head, so a checkpoint from a worker there will fail. Give "
        'RunConfig(storage_path=...) a bucket ("s3://...") or a folder that every node mounts.'
    )


def _exists(path: str) -> bool:
    return os.path.exists(path)


def _wrap_fit(base: Any) -> None:
    original = base.fit

    @functools.wraps(original)
    def fit(self: object, *arguments: object, **keywords: object) -> object:
        with contextlib.suppress(OSError):  # Ray explains a folder that cannot be written
            if warning := warning_for(self):
                print(warning, file=sys.stderr, flush=True)
        return original(self, *arguments, **keywords)

    base.fit = fit
