"""Every private name of Ray's that a session uses, from Ray 2.4 on.

legacy/ has its own list, and so has training: `train/core/ray_state.py`.

Each is looked up through `RAY`, so one that has moved is an error. Importing this module imports
nothing of Ray: a job's first process, which only waits, imports it too.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import operator
import os
from collections.abc import Callable
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from glue_ray_magics.common.after_import import after_import
from glue_ray_magics.common.private_names import RAY, Release
from glue_ray_magics.link.dashboard.wire import package_uri
from glue_ray_magics.link.frames import Json, LinkBroken

if TYPE_CHECKING:
    from ray import ObjectRef

_WORKER = "ray._private.worker"
_PACKAGING = "ray._private.runtime_env.packaging"
_STORE_SECONDS = 20
# An object's id starts with its task's: 8 bytes, then 12 that name the actor, if there is one.
_ACTOR_PART = slice(16, 40)
# What `ray.get` and `ray.wait` call their first argument, in one release or another.
_AWAITED_NAMES = ("object_refs", "ray_waitables")
# By module, the class whose `fit` every trainer of Ray Train V1 or V2 inherits, and since when.
TRAINER_BASES: dict[str, tuple[str, Release]] = {
    "ray.train.base_trainer": ("BaseTrainer", ()),
    "ray.train.v2.api.data_parallel_trainer": ("DataParallelTrainer", (2, 53)),
}


# For the session kernel. tests/contract/test_ray.py exercises each on a real cluster.


def take_worker_output(handle: Callable[[Json], None]) -> None:
    """Receive, in place of Ray's printer, batches with pid, ip, lines, is_err and names."""
    worker = RAY.find(_WORKER)
    RAY.require(worker, "print_to_stdstream")
    worker.print_to_stdstream = lambda data, ignore_prefix=False: handle(data)


def take_progress_bars(handle: Callable[[Json], None]) -> None:
    """Receive the states of tqdm_ray's bars in this process."""
    bar_manager = RAY.find("ray.experimental.tqdm_ray:_BarManager")
    RAY.require(bar_manager, "process_state_update")
    bar_manager.process_state_update = lambda manager, bar: handle(bar)


def make_ray_data_draw_bars() -> None:
    """Newer Ray Data logs its progress, with no bars, unless it writes to a terminal."""
    since = (2, 61)

    def patch(executor: ModuleType) -> None:
        if not RAY.require(executor, "get_progress_manager", since=since):
            return
        choose = executor.get_progress_manager

        def choose_bars(context: Any, dataset_id: str, topology: object, verbose: bool) -> object:
            if not (context.enable_progress_bars and context.use_ray_tqdm):
                return choose(context, dataset_id, topology, verbose)
            bars = RAY.find(
                "ray.data._internal.progress.tqdm_progress:TqdmExecutionProgressManager"
            )
            return bars(dataset_id, topology, context.enable_operator_progress_bars, verbose)

        vars(executor)["get_progress_manager"] = choose_bars

    _after_import("ray.data._internal.execution.streaming_executor", patch, since)


def on_every_use(notice: Callable[[], None]) -> None:
    """Call `notice` whenever this process submits, puts, gets or waits."""
    check = RAY.find(f"{_WORKER}:global_worker.check_connected")

    def check_connected() -> None:
        check()
        notice()

    RAY.find(f"{_WORKER}:global_worker").check_connected = check_connected


def require_connected_worker() -> None:
    """Called on connecting. Later, a missing part may only mean that a cell has disconnected."""
    for path in ("core_worker.get_all_reference_counts", "gcs_client.internal_kv_get"):
        RAY.find(f"{_WORKER}:global_worker.{path}")


def held_object_ids() -> set[str]:
    counts = _of_worker("core_worker.get_all_reference_counts")()
    return {each.decode() if isinstance(each, bytes) else each for each in counts}


def plain_task_results(object_ids: set[str]) -> list[ObjectRef]:
    """References to those objects that no actor makes."""
    import ray

    plain = [each for each in object_ids if set(each[_ACTOR_PART]) == {"f"}]
    return [ray.ObjectRef(bytes.fromhex(each)) for each in plain]


def require_readable_frames() -> None:
    """The next two functions read Ray's local variables, and would miss a renamed one."""

    def require_local(module: ModuleType, function: str, *names: str) -> None:
        RAY.require(module, function)
        code = inspect.unwrap(getattr(module, function)).__code__
        if not {*code.co_varnames, *code.co_cellvars}.intersection(names):
            raise RAY.moved(f"variable {names[0]} in {module.__name__}.{function}")

    for function in ("get", "wait"):
        require_local(RAY.find(_WORKER), function, *_AWAITED_NAMES)
    _after_import("ray.tune.tune", lambda tune: require_local(tune, "run", "runner"))


def awaited_in(frame: FrameType) -> list[ObjectRef]:
    """What `ray.get` or `ray.wait` was waiting for, if this frame is theirs."""
    if frame.f_globals.get("__name__") != _WORKER or frame.f_code.co_name not in ("get", "wait"):
        return []
    awaited: object = next(filter(None, map(frame.f_locals.get, _AWAITED_NAMES)), [])
    return awaited if isinstance(awaited, list) else [awaited]


def stop_tune_run_in(frame: FrameType) -> None:
    """End the trials of Tune, or of Train V1, if this frame is their loop."""
    if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("ray.tune.tune", "run"):
        runner = frame.f_locals.get("runner")
        if runner is not None:
            RAY.require(runner, "cleanup")
            # The cell is already ending, and a trial that is half started can fail this.
            with contextlib.suppress(Exception):
                runner.cleanup()


def for_each_trainer_base(action: Callable[[type], None]) -> None:
    """Call `action` with each of `TRAINER_BASES`, once a cell imports it."""

    def act(module: ModuleType) -> None:
        name, _ = TRAINER_BASES[module.__name__]
        RAY.require(module, name)
        action(getattr(module, name))

    for module, (_, since) in TRAINER_BASES.items():
        _after_import(module, act, since)


def live_actors() -> list[Json]:
    """This driver's actors, each with ActorClassName, Pid, Name and IsDetached."""
    import ray

    job = ray.get_runtime_context().get_job_id()
    actors = RAY.find("ray._private.state:actors")().values()
    return [actor for actor in actors if actor["JobID"] == job and actor["State"] != "DEAD"]


def dashboard_address() -> str | None:
    address = _of_worker("gcs_client.internal_kv_get")(b"webui:url", b"dashboard")
    return address.decode() if address else None


def tasks_in_state(wanted: str) -> list[Json]:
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


def adjust_submitted_runtime_envs(adjust: Callable[[Json], Json]) -> None:
    """Pass the runtime env of every task and actor that is submitted through `adjust`.

    Ray fixes a job's runtime env when the driver connects, and has no way to change it.
    """
    import ray

    def wrap(path: str) -> None:
        submit = RAY.find(f"{path}._remote")
        takes_text = "serialized_runtime_env_info" in inspect.signature(submit).parameters
        serialize = RAY.find("ray._private.utils:get_runtime_env_info") if takes_text else None

        @functools.wraps(submit)
        def _remote(self: object, *arguments: object, **options: Any) -> object:
            own = dict(options.get("runtime_env") or {})
            if (runtime_env := adjust(own)) and runtime_env is not own:
                options["runtime_env"] = ray.runtime_env.RuntimeEnv(**runtime_env)
                if serialize:
                    options["serialized_runtime_env_info"] = serialize(
                        options["runtime_env"], is_job_runtime_env=False, serialize=True
                    )
            return submit(self, *arguments, **options)

        RAY.find(path)._remote = _remote

    wrap("ray.remote_function:RemoteFunction")
    wrap("ray.actor:ActorClass")


def add_package(uri: str, content: bytes) -> None:
    """Ray has no public way to add a package for a runtime env after `ray.init`."""
    if not RAY.find(f"{_PACKAGING}:package_exists")(uri):
        RAY.find(f"{_PACKAGING}:upload_package_to_gcs")(uri, content)


def pin_package(uri: str, seconds: int) -> None:
    RAY.find(f"{_PACKAGING}:pin_runtime_env_uri")(uri, expiration_s=seconds)


def _of_worker(path: str) -> Any:
    """Parts of the worker come and go with the connection. See `require_connected_worker`."""
    return operator.attrgetter(path)(RAY.find(f"{_WORKER}:global_worker"))


def _after_import(module: str, action: Callable[[ModuleType], None], since: Release = ()) -> None:
    if RAY.require_module(module, since):
        after_import(module, action)


# For a job's agent, its session kernel and its nodes' installers.


class Store:
    """The part of the cluster's key-value store that Ray's package upload writes to.

    The dashboard link and the packages' recipe go through it. Its methods raise LinkBroken.
    """

    def __init__(self, address: str) -> None:
        compiled = RAY.require(RAY.find("ray._raylet"), "GcsClient", since=(2, 9))
        module = "ray._raylet" if compiled else "ray._private.gcs_utils"
        self._client = RAY.find(f"{module}:GcsClient")(address=address)
        RAY.require(self._client, "internal_kv_get", "internal_kv_put", "internal_kv_del")

    def get(self, name: str) -> bytes | None:
        value: bytes | None = self._call("internal_kv_get", name)
        return value

    def put(self, name: str, value: bytes) -> None:
        self._call("internal_kv_put", name, value, True)

    def delete(self, name: str) -> None:
        self._call("internal_kv_del", name, False)

    def delete_all(self, prefix: str) -> None:
        self._call("internal_kv_del", prefix, True)

    def _call(self, method: str, name: str, *arguments: object) -> Any:
        key = package_uri(name).encode()
        try:
            return getattr(self._client, method)(key, *arguments, None, timeout=_STORE_SECONDS)
        except Exception as error:
            # Ray's message may quote the value.
            raise LinkBroken(f"Ray's GCS does not answer ({type(error).__name__})") from None


# For an embedded cluster's head process. Ray's public ways either cannot scale or stop every
# cluster on the machine. tests/cluster/embedded/test_nodes.py exercises these.


class RayNode:
    """A running node, whose dashboard is started later: Ray would wait seconds for it."""

    def __init__(self, *, head: bool, **parameters: object) -> None:
        base = RAY.find("ray._private.node:Node")
        RAY.require(base, "start_api_server", "kill_all_processes", "get_logs_dir_path")
        # Not needed until the session has started, when a failure would be hard to see.
        RAY.require_module("ray.autoscaler._private.monitor")
        self._dashboard_options: dict[str, object] = {}

        def put_off_dashboard(node: object, **options: object) -> None:
            self._dashboard_options = options

        self._start_api_server = base.start_api_server
        self._node = type("Node", (base,), {"start_api_server": put_off_dashboard})(
            RAY.find("ray._private.parameter:RayParams")(**parameters),
            head,
            shutdown_at_exit=False,
            spawn_reaper=False,
        )
        RAY.require(self._node, "node_id", "gcs_address", "all_processes")
        self.node_id: str = self._node.node_id
        self.gcs_address: str = self._node.gcs_address
        self.log_folder: str = self._node.get_logs_dir_path()
        self._vital = []
        for name in ("raylet", "gcs_server") if head else ("raylet",):
            if name not in self._node.all_processes:
                raise RAY.moved(f"Node.all_processes[{name!r}]")
            self._vital += [each.process for each in self._node.all_processes[name]]

    def start_dashboard(self) -> None:
        self._start_api_server(self._node, **self._dashboard_options)

    def is_alive(self) -> bool:
        return all(process.poll() is None for process in self._vital)

    def stop(self) -> None:
        self._node.kill_all_processes(check_alive=False, allow_graceful=True)


def run_autoscaler(address: str, read_config: Callable[[], Json]) -> None:
    """Run Ray's autoscaler in this process, for ever."""
    RAY.find("ray.autoscaler._private.monitor:Monitor")(address, read_config).run()
