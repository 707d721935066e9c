"""The group's one `MultiWorkerMirroredStrategy`, and the TensorFlow server that it needs."""

from __future__ import annotations

import json
import os
from typing import Any

import tensorflow as tf

from glue_ray_magics.common.free_port import free_port
from glue_ray_magics.train.core.messages import Notice
from glue_ray_magics.train.keras import gpus, tf_private
from glue_ray_magics.train.keras.strategy import ports
from glue_ray_magics.train.worker.host import Host


def communication_for(gpus: float) -> Any:
    """NCCL refuses two workers on one GPU."""
    kinds = tf.distribute.experimental.CommunicationImplementation
    return kinds.NCCL if gpus >= 1 else kinds.RING


def _go_past_proxies(addresses: list[str]) -> None:
    """gRPC would try to reach the other ranks through `http_proxy` or `https_proxy`, for ever."""
    hosts = [address.rpartition(":")[0].strip("[]") for address in addresses]
    # It reads `no_proxy` only where its own variable is not set.
    excepted = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy"))  # noqa: SIM112
    os.environ["no_grpc_proxy"] = ",".join(filter(None, [excepted, *hosts]))  # noqa: SIM112


class Server:
    """The member starts it for the first cell that needs it. It lasts as long as the worker."""

    def __init__(self, host: Host) -> None:
        self._rank = host.rank
        self._place = host.place
        self.strategy: Any = None
        self.uses_nccl = False

    @property
    def has_gpus(self) -> bool:
        return bool(self._place.gpus and gpus.usable())

    @property
    def devices(self) -> int:
        return int(self.strategy.num_replicas_in_sync) // self._rank.size

    def start(self) -> Any:
        """Every rank must call this. Returns the strategy."""
        if self.strategy is not None:
            return self.strategy
        rank, host = self._rank, self._place.node.host
        # All ranks must choose alike, also if only some can use their GPUs.
        share = min(rank.exchange("starting a strategy", self._place.gpus * self.has_gpus))
        self.uses_nccl = share >= 1
        port = free_port(host)
        cluster = {"worker": rank.exchange("starting a strategy", ports.address(host, port))}
        _go_past_proxies(cluster["worker"])
        task = {"type": "worker", "index": rank.index}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
        options = tf.distribute.experimental.CommunicationOptions(
            implementation=communication_for(share)
        )
        with tf_private.late_collectives():
            self.strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
        is_local = host == "127.0.0.1" and ports.keep_to_loopback(port)
        if rank.is_chief:
            reach = "other users of this machine" if is_local else "anyone who can reach the nodes"
            warning = (
                "This cell uses a strategy, so each worker has started TensorFlow's server. It has "
                f"no authentication: until the workers restart, {reach} can read your files "
                "through it."
            )
            rank.outbox.send(Notice(warning))
        return self.strategy

    def works(self) -> bool:
        """Whether the collectives still work after a failure. It hangs if the ranks disagree."""
        if tf.distribute.has_strategy() or not tf.executing_eagerly():
            return False  # An interrupt landed while a scope was being left.
        strategy = self.strategy
        if strategy is None:
            return True
        ones = strategy.experimental_distribute_values_from_function(lambda _: tf.ones([]))
        return bool(strategy.reduce("SUM", ones, axis=None) == strategy.num_replicas_in_sync)
