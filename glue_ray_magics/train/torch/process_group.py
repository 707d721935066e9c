"""`torch.distributed`'s default group, and the variables that `torchrun` would set."""

from __future__ import annotations

import contextlib
import datetime
import functools
import inspect
import os
import socket
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from glue_ray_magics.common.environ import with_variables
from glue_ray_magics.train.torch import process_state
from glue_ray_magics.train.worker.host import Host

# The session names a stalled rank and ends the wait, so PyTorch's own limit must not come first.
_NO_LIMIT = datetime.timedelta(days=7)


class _View(NamedTuple):
    """What one rank tells the others before a cell."""

    is_ready: bool
    node: str
    has_own_gpu: bool
    random: Any  # only rank 0's


def backend_for(own_gpus: list[bool]) -> str:
    """NCCL refuses two ranks on one GPU. Gloo also takes CUDA tensors, through host memory."""
    return "cpu:gloo,cuda:nccl" if all(own_gpus) else "gloo"


class ProcessGroup:
    """The member opens it before each cell that uses PyTorch. It lasts until a cell fails."""

    def __init__(self, host: Host) -> None:
        self._host = host
        has_gpu = host.place.gpus and torch.cuda.is_available()
        # Ray shows each worker only its own GPUs.
        self.device = torch.device("cuda:0" if has_gpu else "cpu")
        self.uses_nccl = False
        self.accepts_calls = False  # whether a cell's own init_process_group means this group
        self._variables: dict[str, str] = {}
        self._group: Any = None
        self._cell = contextlib.ExitStack()
        self._init, self._destroy = dist.init_process_group, dist.destroy_process_group

    @property
    def is_ready(self) -> bool:
        return self._group is not None and dist.group.WORLD is self._group

    def open(self) -> None:
        """Every rank must call this. They also take rank 0's random state, seed or no seed."""
        rank, place = self._host.rank, self._host.place
        has_own_gpu = self.device.type == "cuda" and place.gpus >= 1 and dist.is_nccl_available()
        random = process_state.read_random() if rank.is_chief else None
        mine = _View(self.is_ready, place.node.id, has_own_gpu, random)
        # As a plain tuple, or its arrival would import PyTorch beside the cell's own import.
        views = [_View(*view) for view in rank.exchange("starting PyTorch", (*mine,))]
        process_state.write_random(views[0].random)
        if not all(view.is_ready for view in views):
            self.close()
            self._start(views)

    def _start(self, views: list[_View]) -> None:
        rank, host = self._host.rank, self._host.place.node.host
        store = _serve(host, rank.size) if rank.is_chief else None
        master, port = rank.exchange("starting PyTorch", store and (host, store.port))[0]
        if store is None:
            store = _store(master, port, rank.size)
        self._variables = {
            **self._place_variables([view.node for view in views]),
            **_interface_variables(host),
            "MASTER_ADDR": master,
            "MASTER_PORT": str(port),
        }
        if self.device.type == "cpu":  # Without this, Accelerate takes a CPU process to be alone.
            self._variables["ACCELERATE_USE_CPU"] = "true"
        backend = backend_for([view.has_own_gpu for view in views])
        with with_variables(**self._variables):
            self._init(
                backend, store=store, rank=rank.index, world_size=rank.size, timeout=_NO_LIMIT
            )
        self._group, self.uses_nccl = dist.group.WORLD, "nccl" in backend

    def _place_variables(self, nodes: list[str]) -> dict[str, str]:
        index = self._host.rank.index
        order = list(dict.fromkeys(nodes))
        is_even = len({nodes.count(node) for node in order}) == 1
        if self._host.place.gpus or not is_even:
            # LOCAL_RANK is used as a GPU's number, and the libraries take all nodes to be alike.
            local, neighbours, node = 0, 1, index
        else:
            own = nodes[index]
            local, neighbours, node = nodes[:index].count(own), nodes.count(own), order.index(own)
        numbers = {
            "RANK": index,
            "WORLD_SIZE": len(nodes),
            "LOCAL_RANK": local,
            "LOCAL_WORLD_SIZE": neighbours,
            "GROUP_RANK": node,
        }
        return {name: str(number) for name, number in numbers.items()}

    def close(self) -> None:
        self._group, self.uses_nccl, self._variables = None, False, {}
        if dist.is_initialized():
            self._destroy()

    @contextlib.contextmanager
    def variables(self, are_wanted: bool) -> Iterator[None]:
        """They are set only around a cell, or the session would take them over as its own."""
        with self._cell:
            if are_wanted:
                self._cell.enter_context(with_variables(**self._variables))
            yield

    def accept_calls(self) -> None:
        """Make a script's own first and last call do nothing."""
        signature = inspect.signature(self._init)

        @functools.wraps(self._init)
        def init_process_group(*args: Any, **kwargs: Any) -> None:
            size = signature.bind(*args, **kwargs).arguments.get("world_size", -1)
            if not (self.accepts_calls and size in (-1, self._host.rank.size)):
                if self.is_ready:
                    self.close()
                self._init(*args, **kwargs)
                return
            if not self.is_ready:  # The session could not see that the cell uses PyTorch.
                self.open()
            self._cell.enter_context(with_variables(**self._variables))

        @functools.wraps(self._destroy)
        def destroy_process_group(group: Any = None) -> None:
            if not (self.is_ready and group in (None, self._group)):
                self._destroy(group)

        for module in (dist, dist.distributed_c10d):
            module.init_process_group = init_process_group
            module.destroy_process_group = destroy_process_group


def _serve(host: str, size: int) -> Any:
    """Left to itself, the store would listen on every interface."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family)
    listener.bind((host, 0))
    port = listener.getsockname()[1]
    return _store(
        host, port, size, True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _store(*args: Any, **kwargs: Any) -> Any:
    """Without a name server, its C++ code prints a warning that has no consequence."""
    with open(os.dup(2), "wb") as stderr, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            return dist.TCPStore(*args, **kwargs)
        finally:
            os.dup2(stderr.fileno(), 2)


def _interface_variables(host: str) -> dict[str, str]:
    """Gloo and NCCL would go by the machine's name, and not by the address that Ray uses."""
    import psutil  # Ray has its own copy, on the path once Ray is imported.

    interfaces = psutil.net_if_addrs().items()
    found = [name for name, addresses in interfaces if host in (a.address for a in addresses)]
    wanted = {"GLOO_SOCKET_IFNAME": "{}", "NCCL_SOCKET_IFNAME": "={}"} if found else {}
    return {name: form.format(found[0]) for name, form in wanted.items() if name not in os.environ}
