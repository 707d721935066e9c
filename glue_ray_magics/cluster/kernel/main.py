"""The session kernel's program. It loads while Ray starts, then waits for the agent's orders."""

from __future__ import annotations

import importlib
import os
import platform
import sys
from pathlib import Path

import ray
from ipykernel.kernelapp import IPKernelApp
from traitlets.config import Config

from glue_ray_magics import legacy
from glue_ray_magics.cluster import chatter
from glue_ray_magics.cluster.kernel import (
    distributed_magic,
    install_on_import,
    ipython_private,
    keras_notice,
    magics,
    parent_watch,
    pip_magic,
    ray_connection,
    service,
    usage,
)
from glue_ray_magics.cluster.kernel.output.streams import CellStream
from glue_ray_magics.cluster.kernel.session_kernel import SessionKernel
from glue_ray_magics.cluster.kernel.transfers import transfer_service
from glue_ray_magics.cluster.kernel_pipes import Connected, Interrupted, KernelOrders, encode_report
from glue_ray_magics.cluster.nodes import forks
from glue_ray_magics.common import tqdm_choice
from glue_ray_magics.common.session_log import SessionLog
from glue_ray_magics.link.calls import KERNEL_SOCKET
from glue_ray_magics.link.session_calls import USAGE
from glue_ray_magics.link.spec import SessionSpec


def main(connection_file: str, folder: str, log_folder: str, working_dir: str, pipe: str) -> None:
    # A group of its own lets the agent tell the cell's programs from Ray's.
    os.setpgrp()
    os.set_inheritable(int(pipe), False)
    parent_watch.end_with(os.getppid())

    def report(news: Connected | Interrupted) -> None:
        os.write(int(pipe), encode_report(news))

    app = _create_app(connection_file, Path(folder))
    kernel: SessionKernel = app.kernel
    # Imports come first: a user's file named like a library must not break the kernel.
    sys.path[:] = [entry for entry in sys.path if entry != os.getcwd()]

    orders = KernelOrders.decode(sys.stdin.read())
    os.environ.update(orders.variables)
    spec = orders.spec
    log = SessionLog(Path(log_folder))
    if not spec.framework_logs:
        chatter.divert_loggers(log.write)
        CellStream.chatter_log = log
    os.chdir(working_dir)
    kernel.watch_cluster(spec, log, on_interrupt=lambda: report(Interrupted()))
    ray_connection.connect()
    _equip(kernel, spec, Path(folder))
    versions = {"Ray": ray.__version__, "Python": platform.python_version()}
    report(Connected(versions, usage.live_nodes()))
    app.start()
    # Left to its exit hook, Ray would first sleep for half a second.
    ray.shutdown()


def _create_app(connection_file: str, folder: Path) -> IPKernelApp:
    config = Config()
    config.HistoryManager.enabled = False
    config.IPKernelApp.connection_file = connection_file
    config.IPKernelApp.kernel_class = SessionKernel
    config.IPKernelApp.outstream_class = f"{CellStream.__module__}.{CellStream.__name__}"
    config.IPKernelApp.capture_fd_output = False
    # ipykernel's own watch on its parent would exit before ours has cleared up.
    config.IPKernelApp.parent_handle = 0
    config.IPKernelApp.log_level = "ERROR"
    # The user's own profile could load this extension again, or be on a read-only disk.
    (folder / "ipython").mkdir(exist_ok=True)
    config.IPKernelApp.ipython_dir = str(folder / "ipython")
    config.IPKernelApp.exec_PYTHONSTARTUP = False
    ipython_private.skip_pause_before_replies(config)
    app = IPKernelApp.instance(config=config)
    # No front end can reach this kernel's debugger, which is slow to import.
    sys.modules["debugpy"] = None  # type: ignore[assignment]
    app.initialize([])
    del sys.modules["debugpy"]
    # The default drops messages when the agent falls a thousand behind.
    app.iopub_thread.schedule(lambda: setattr(app.iopub_thread.socket, "sndhwm", 0))
    return app


def _equip(kernel: SessionKernel, spec: SessionSpec, folder: Path) -> None:
    shell = kernel.shell
    assert shell is not None
    shell.push({"ray": ray}, interactive=False)
    legacy.announce_with(lambda text: print(text, file=sys.stderr))
    magics.register(shell, kernel.worker_output, spec.notebook_magics)
    distributed_magic.register(shell, spec.number_of_workers, spec.min_workers)
    # A worker on a node that has just joined first waits for the session's packages.
    os.environ["GLUE_RAY_WORKER_START_SECONDS"] = str(
        60 * (spec.start_timeout + spec.install_timeout)
    )
    pip_magic.register(shell)
    if spec.glue_packages:
        install_on_import.register(shell)
    forks.end_quietly()
    tqdm_choice.forget()
    if spec.keras_version == 3:
        keras_notice.install()
    service.serve(
        folder / KERNEL_SOCKET,
        {**USAGE.answered_by(lambda given: usage.measure()), **transfer_service.handlers(shell)},
    )
    if hook := os.environ.pop("GLUE_RAY_KERNEL_HOOK", None):
        module, _, function = hook.partition(":")
        getattr(importlib.import_module(module), function)(shell, spec)


if __name__ == "__main__":
    main(*sys.argv[1:])
