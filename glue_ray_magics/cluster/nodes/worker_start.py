"""Gives a Ray worker the session's packages, before it imports anything.

Python runs this as `sitecustomize`, from the `py_modules` that Ray brings to every node, so a node
that joins late is served like any other. Should an install outlast Ray's patience with a starting
worker, Ray starts another, and the node's installer carries on meanwhile.
"""

from __future__ import annotations

import fcntl
import importlib
import importlib.machinery
import importlib.util
import os
import site
import sys
import time

from glue_ray_magics.cluster.nodes.node_folder import (
    GCS_ADDRESS,
    PREFIX,
    STEPS_NEEDED,
    NodeFolder,
    NodeStatus,
)

_INSTALLER_STARTS = 3


def start(hook_file: str) -> None:
    if PREFIX in os.environ:
        _join_session(os.environ[PREFIX], int(os.environ.get(STEPS_NEEDED, 0)))
    _run_hidden_hook(os.path.dirname(hook_file))


def wait_for_steps(prefix: str, steps: int, seconds: float = float("inf")) -> NodeStatus:
    """This node's status, once it has tried that many steps of the recipe or the time is up."""
    folder = NodeFolder(prefix)
    folder.create()
    deadline, starts = time.monotonic() + seconds, 0
    while not (status := folder.status()).get("is_head"):
        if _start_installer(folder, prefix):
            starts += 1
        if status.get("steps", 0) >= steps or time.monotonic() > deadline:
            break
        if starts > _INSTALLER_STARTS:
            error = "The process that installs them keeps dying. Is memory short?"
            return {**status, "steps": steps, "error": error}
        time.sleep(0.1)
    return status


def _join_session(prefix: str, steps: int) -> None:
    folder = NodeFolder(prefix)
    if any(word.endswith("default_worker.py") for word in sys.argv[:1]):
        status = wait_for_steps(prefix, steps)
        if status.get("error") and status["steps"] == steps:
            print(f"This node lacks the session's packages. {status['error']}", file=sys.stderr)
        os.environ.update(status.get("variables", {}))
    elif os.path.isdir(folder.layer_site):
        status = folder.status()
    else:
        return  # a task has started another version of Python

    paths = status.get("paths") or [folder.layer_site]
    installed = (n for n, entry in enumerate(sys.path) if entry.endswith("-packages"))
    # A task that brought an environment of its own keeps that in front.
    ours_first = status.get("base", sys.prefix) == sys.prefix
    position = next(installed, len(sys.path)) if ours_first else len(sys.path)
    sys.path[position:position] = [path for path in paths if path not in sys.path]
    site.addsitedir(paths[0])
    importlib.import_module("glue_ray_magics.cluster.nodes.process_setup")


def _start_installer(folder: NodeFolder, prefix: str) -> bool:
    """Start the node's installer unless it runs. It inherits the lock, and holds it for life."""
    with folder.lock.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        import subprocess

        installer = [sys.executable, "-m", "glue_ray_magics.cluster.nodes.node_installer"]
        # By way of a shell that exits, because Ray ends a worker's children with the worker.
        subprocess.run(
            ["/bin/sh", "-c", '"$@" &', "sh", *installer, prefix, os.environ[GCS_ADDRESS]],
            env={name: value for name, value in os.environ.items() if name != PREFIX},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[lock.fileno()],
            start_new_session=True,
            check=True,
        )
    return True


def _run_hidden_hook(own_folder: str) -> None:
    """The image may have a `sitecustomize` too."""
    if "_glue_ray_hidden_sitecustomize" in sys.modules:
        return
    layer = NodeFolder(os.environ[PREFIX]).layer_site if PREFIX in os.environ else None
    elsewhere = [entry for entry in sys.path if entry not in (own_folder, layer)]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if hidden and hidden.loader:
        module = importlib.util.module_from_spec(hidden)
        sys.modules["_glue_ray_hidden_sitecustomize"] = module
        hidden.loader.exec_module(module)
