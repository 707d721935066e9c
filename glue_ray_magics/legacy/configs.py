"""The `ray.air` configs: their old arguments, and what marks a program as old-style."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from glue_ray_magics.legacy import notice


def is_old_config(value: object) -> bool:
    """Whether this is a `ray.air` config, and not today's subclass of one."""
    import ray.air

    if type(value) not in (ray.air.RunConfig, ray.air.ScalingConfig):
        return False
    # With Train V2 off, `ray.train` hands out these very classes, so they alone prove nothing.
    return v2_is_default() or notice.in_use()


def v2_is_default() -> bool:
    import ray.air
    import ray.train

    return ray.train.RunConfig is not ray.air.RunConfig


def storage_path(local_dir: str | os.PathLike[str] | None, sync_config: object) -> str | None:
    """Today's one place for results, from the two that a run used to have."""
    upload_dir: str | None = getattr(sync_config, "upload_dir", None)
    if upload_dir or local_dir is None:
        return upload_dir
    path = os.fspath(local_dir)
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


def init_run_config(
    original: Callable[..., None], self: object, /, *args: object, **kwargs: Any
) -> None:
    local_dir = kwargs.pop("local_dir", None)
    path = storage_path(local_dir, kwargs.get("sync_config"))
    if path is not None:
        notice.note_use("RunConfig(local_dir=)")
        if kwargs.get("storage_path") is None and len(args) < 2:
            kwargs["storage_path"] = path
    original(self, *args, **kwargs)


def init_scaling_config(
    original: Callable[..., None], self: object, /, *args: object, **kwargs: Any
) -> None:
    if kwargs.pop("_max_cpu_fraction_per_node", None) is not None:
        notice.note_use("ScalingConfig(_max_cpu_fraction_per_node=)")
    original(self, *args, **kwargs)


def init_sync_config(
    original: Callable[..., None], self: object, /, *args: object, **kwargs: Any
) -> None:
    old: dict[str, Any] = {
        name: kwargs.pop(name) for name in ("syncer", "sync_on_checkpoint") if name in kwargs
    }
    if args and isinstance(args[0], str):
        old["upload_dir"], args = args[0], args[1:]
    elif "upload_dir" in kwargs:
        old["upload_dir"] = kwargs.pop("upload_dir")
    if old.get("syncer") not in (None, "auto"):
        raise TypeError(
            "SyncConfig(syncer=) no longer takes a syncer of your own. "
            "Use RunConfig(storage_filesystem=) with a pyarrow file system."
        )
    if old:
        notice.note_use(f"SyncConfig({next(iter(old))}=)")
    original(self, *args, **kwargs)
    vars(self).update(old)
