"""The session kernel's connection to Ray, and what a cell's own `ray.init` does to it."""

from __future__ import annotations

import functools
import inspect
import json
import os
import sys
from collections.abc import Mapping
from typing import Any

import ray

from glue_ray_magics.cluster import ray_private
from glue_ray_magics.cluster.nodes.node_folder import PREFIX
from glue_ray_magics.cluster.nodes.task_surroundings import Labeller

_RECONNECT_ARGUMENTS = ("runtime_env", "namespace", "job_config")
_HARMLESS_ARGUMENTS = (
    "ignore_reinit_error",
    "configure_logging",
    "logging_level",
    "logging_format",
)

_stock_init = ray.init
_address = ""
_context: Any = None
_options: dict[str, Any] = {}
_extension: dict[str, Any] = {}
_show_worker_output = True


def connect() -> None:
    """Connect to the session's cluster, and take over `ray.init`."""
    global _address
    # Read once: a cell may set the variable to choose the cluster of a later session.
    _address = os.environ["RAY_ADDRESS"]
    _connect({})
    ray_private.require_connected_worker()
    ray.init = _init
    labeller = Labeller(_own_runtime_env().get("env_vars", {}).get(PREFIX))
    ray_private.adjust_submitted_runtime_envs(
        lambda own: _extended(labeller.label(own, _options.get("runtime_env")))
    )


def shows_worker_output() -> bool:
    return _show_worker_output


def extend_runtime_env(changes: Mapping[str, Any]) -> None:
    """Add to the runtime env of tasks and actors submitted from now on.

    `env_vars` accumulate; any other key replaces what an earlier call gave for it.
    """
    variables = {**_extension.get("env_vars", {}), **changes.get("env_vars", {})}
    _extension.update(changes, env_vars=variables)


def merge_runtime_envs(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**base, **over}
    if "env_vars" in merged:
        merged["env_vars"] = {**base.get("env_vars", {}), **over.get("env_vars", {})}
    if "py_modules" in merged:
        first = list(over.get("py_modules") or [])
        rest = [each for each in base.get("py_modules") or [] if each not in first]
        merged["py_modules"] = first + rest
    return merged


def _extended(own: dict[str, Any]) -> dict[str, Any]:
    if not _extension:
        return own
    if "py_modules" in _extension or "py_modules" in own:
        # Ray replaces the job's list rather than adding to it, and ours may be in that list.
        job = ray.get_runtime_context().runtime_env
        base = merge_runtime_envs({"py_modules": job.get("py_modules")}, _extension)
    else:
        base = _extension
    return {key: value for key, value in merge_runtime_envs(base, own).items() if value}


def _own_runtime_env() -> dict[str, Any]:
    ours: dict[str, Any] = json.loads(os.environ.get("GLUE_RAY_RUNTIME_ENV", "{}"))
    return ours


def _connect(options: dict[str, Any]) -> None:
    global _context, _options
    runtime_env = merge_runtime_envs(_own_runtime_env(), options.get("runtime_env") or {})
    _context = _stock_init(address=_address, **{**options, "runtime_env": runtime_env or None})
    _options = _copy_of(options)


@functools.wraps(_stock_init)
def _init(*positional: object, **named: Any) -> object:
    global _show_worker_output
    signature = inspect.signature(_stock_init)
    signature.bind(*positional, **named)
    given = {**dict(zip(signature.parameters, positional)), **named}
    given = {name: value for name, value in given.items() if value is not None}
    _show_worker_output = given.pop("log_to_driver", _show_worker_output)
    if given.get("address") in ("auto", _address):
        del given["address"]
    wanted = {name: given.pop(name) for name in _RECONNECT_ARGUMENTS if name in given}
    if fixed := sorted(set(given) - set(_HARMLESS_ARGUMENTS)):
        _notice(
            f"{', '.join(fixed)} had no effect, as the session's cluster is already running. "
            "%cluster, %number_of_workers and %object_memory_worker shape the next one."
        )
    if not ray.is_initialized():
        _reconnect(wanted)
    elif wanted and wanted != _options:
        if ray_private.held_object_ids() or _has_actors():
            _notice(
                f"{', '.join(wanted)} had no effect, as the session holds objects or actors that "
                "reconnecting would lose. Call ray.shutdown() first to give them up."
            )
        else:
            ray.shutdown()
            _reconnect(wanted)
    return _context


def _reconnect(options: dict[str, Any]) -> None:
    try:
        _connect(options)
    except Exception:
        # A bad runtime env must not leave the session without Ray.
        ray.shutdown()
        _connect(_options)
        raise


def _copy_of(value: Any) -> Any:
    """Users edit the same dictionary and call again. Modules in it cannot be deep-copied."""
    if isinstance(value, dict):
        return {key: _copy_of(each) for key, each in value.items()}
    return list(value) if isinstance(value, list) else value


def _has_actors() -> bool:
    return any(not actor["IsDetached"] for actor in ray_private.live_actors())


def _notice(text: str) -> None:
    print(f"ray.init: {text}", file=sys.stderr)
