"""Every private name of Ray's that the session kernel uses, from Ray 2.4 on.

tests/contract/test_ray.py exercises each on a real cluster.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import os
import sys
from collections.abc import Callable
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple
from urllib.parse import urlencode

import ray
from ray._private import state, utils, worker

Resources = dict[str, float]

# An object's id starts with its task's: 8 bytes, then 12 that name the actor, if there is one.
_ACTOR_PART = slice(16, 40)


class Demand(NamedTuple):
    """Waiting tasks or actors of one shape, or one waiting placement group."""

    bundles: list[Resources]
    copies: int = 1
    strategy: str = ""
    group: str = ""  # the placement group's id


def take_worker_output(handle: Callable[[dict[str, Any]], None]) -> None:
    """Receive, in place of Ray's printer, batches with pid, ip, lines, is_err and names."""
    worker.print_to_stdstream = lambda data, ignore_prefix=False: handle(data)


def take_progress_bars(handle: Callable[[dict[str, Any]], None]) -> None:
    """Receive the states of tqdm_ray's bars in this process."""
    with contextlib.suppress(ImportError):
        from ray.experimental import tqdm_ray

        tqdm_ray._BarManager.process_state_update = lambda manager, bar: handle(bar)


def make_ray_data_draw_bars() -> None:
    """Newer Ray Data logs its progress, with no bars, unless it writes to a terminal.

    This does nothing until Ray Data has been imported, and nothing a second time.
    """
    executor: Any = sys.modules.get("ray.data._internal.execution.streaming_executor")
    choose = getattr(executor, "get_progress_manager", None)
    if choose is None or choose.__module__ == __name__:
        return

    def choose_bars(context: Any, dataset_id: str, topology: Any, verbose: bool) -> Any:
        if not (context.enable_progress_bars and context.use_ray_tqdm):
            return choose(context, dataset_id, topology, verbose)
        from ray.data._internal.progress.tqdm_progress import TqdmExecutionProgressManager

        operators = context.enable_operator_progress_bars
        return TqdmExecutionProgressManager(dataset_id, topology, operators, verbose)

    executor.get_progress_manager = choose_bars


def on_every_use(notice: Callable[[], None]) -> None:
    """Call `notice` whenever this process submits, puts, gets or waits."""
    check = worker.global_worker.check_connected

    def check_connected() -> None:
        check()
        notice()

    worker.global_worker.check_connected = check_connected


def held_object_ids() -> set[str]:
    counts = worker.global_worker.core_worker.get_all_reference_counts()
    return {each.decode() if isinstance(each, bytes) else each for each in counts}


def plain_task_results(object_ids: set[str]) -> list[Any]:
    """References to those objects that no actor makes."""
    plain = [each for each in object_ids if set(each[_ACTOR_PART]) == {"f"}]
    return [ray.ObjectRef(bytes.fromhex(each)) for each in plain]


def awaited_in(frame: FrameType) -> list[Any]:
    """What `ray.get` or `ray.wait` was waiting for, if this frame is theirs."""
    if frame.f_globals is not vars(worker) or frame.f_code.co_name not in ("get", "wait"):
        return []
    awaited = frame.f_locals.get("object_refs") or frame.f_locals.get("ray_waitables") or []
    return awaited if isinstance(awaited, list) else [awaited]


def stop_tune_run_in(frame: FrameType) -> None:
    """End the trials of Tune, or of Train V1, if this frame is their loop."""
    if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("ray.tune.tune", "run"):
        runner = frame.f_locals.get("runner")
        if runner is not None:
            runner.cleanup()


def live_actors() -> list[dict[str, Any]]:
    """This driver's actors, each with ActorClassName, Pid, Name and IsDetached."""
    job = ray.get_runtime_context().get_job_id()
    actors = state.actors().values()
    return [actor for actor in actors if actor["JobID"] == job and actor["State"] != "DEAD"]


def pending_demands() -> list[Demand]:
    groups = [
        Demand(list(group["bundles"].values()), strategy=group["strategy"], group=group_id)
        for group_id, group in ray.util.placement_group_table().items()
        if group["state"] in ("PENDING", "RESCHEDULING")
    ]
    client = worker.global_worker.gcs_client
    if hasattr(client, "get_cluster_resource_state"):
        from ray.autoscaler.v2.sdk import get_cluster_resource_state

        waiting = get_cluster_resource_state(client).pending_resource_requests
        shapes = [(dict(each.request.resources_bundle), each.count) for each in waiting]
    else:
        status = client.internal_kv_get(b"__autoscaling_status", None) or b"{}"
        shapes = json.loads(status).get("load_metrics_report", {}).get("resource_demand", [])
    # Work inside a placement group waits for the group, which is already listed.
    return groups + [
        Demand([shape], copies)
        for shape, copies in shapes
        if shape and not any("_group_" in name for name in shape)
    ]


def dashboard_address() -> str | None:
    address = worker.global_worker.gcs_client.internal_kv_get(b"webui:url", b"dashboard")
    return address.decode() if address else None


def tasks_in_state(wanted: str) -> list[dict[str, Any]]:
    """Empty while there is no dashboard, which alone knows of tasks.

    Ray's own client for this goes wherever RAY_ADDRESS or a proxy variable points.
    """
    address = dashboard_address()
    if not address:
        return []
    query = {"filter_keys": "state", "filter_predicates": "=", "filter_values": wanted}
    path = "/api/v0/tasks?" + urlencode({**query, "detail": 1, "limit": 1000, "timeout": 5})
    try:
        with contextlib.closing(HTTPConnection(address, timeout=5)) as dashboard:
            dashboard.request("GET", path, headers=_token_header())
            return list(json.load(dashboard.getresponse())["data"]["result"]["result"])
    except (OSError, ValueError, KeyError, TypeError, HTTPException):
        return []


def _token_header() -> dict[str, str]:
    token = os.environ.get("RAY_AUTH_TOKEN", "")
    with contextlib.suppress(OSError):
        path = os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token"
        token = token or Path(path).read_text().strip()
    return {"Authorization": f"Bearer {token}"} if token else {}


def adjust_submitted_runtime_envs(adjust: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Pass the runtime env of every task and actor that is submitted through `adjust`.

    Ray fixes a job's runtime env when the driver connects, and has no way to change it.
    """

    def wrap(owner: Any) -> None:
        submit = owner._remote
        takes_text = "serialized_runtime_env_info" in inspect.signature(submit).parameters

        @functools.wraps(submit)
        def _remote(self: Any, *arguments: Any, **options: Any) -> Any:
            if runtime_env := adjust(dict(options.get("runtime_env") or {})):
                options["runtime_env"] = ray.runtime_env.RuntimeEnv(**runtime_env)
                if takes_text:
                    options["serialized_runtime_env_info"] = utils.get_runtime_env_info(
                        options["runtime_env"], is_job_runtime_env=False, serialize=True
                    )
            return submit(self, *arguments, **options)

        owner._remote = _remote

    wrap(ray.remote_function.RemoteFunction)
    wrap(ray.actor.ActorClass)
