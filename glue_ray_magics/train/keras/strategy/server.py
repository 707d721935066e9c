"""The group's one `MultiWorkerMirroredStrategy`, and the TensorFlow server that it needs."""

from __future__ import annotations

import json
import os
from typing import Any

import tensorflow as tf

from glue_ray_magics.train.core.messages import Notice
from glue_ray_magics.train.core.shared_sum import SharedSum
from glue_ray_magics.train.keras import tf_private
from glue_ray_magics.train.keras.strategy import ports
from glue_ray_magics.train.worker.host import Host


def communication_for(gpus: int) -> Any:
    kinds = tf.distribute.experimental.CommunicationImplementation
    return kinds.NCCL if gpus else kinds.RING


class Server:
    """The member starts it for the first cell that needs it. It lasts as long as the worker."""

    def __init__(self, host: Host) -> None:
        self._rank = host.rank
        self._place = host.place
        self.strategy: Any = None
        # Sums an array across the ranks, if they share a machine and so have a quicker way.
        self.shared_sum: SharedSum | None = None

    @property
    def devices(self) -> int:
        return int(self.strategy.num_replicas_in_sync) // self._rank.size

    def start(self) -> Any:
        """Every rank must call this. Returns the strategy."""
        if self.strategy is not None:
            return self.strategy
        rank, host, gpus = self._rank, self._place.node.host, self._place.gpus
        port = ports.free_port(host)
        cluster = {"worker": rank.exchange("starting a strategy", ports.address(host, port))}
        task = {"type": "worker", "index": rank.index}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
        options = tf.distribute.experimental.CommunicationOptions(
            implementation=communication_for(gpus)
        )
        with tf_private.late_collectives():
            self.strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
        if host == "127.0.0.1" and not ports.keep_to_loopback(port):
            warning = (
                f"TensorFlow listens on port {port} of every network interface, without "
                "authentication, and this system would not let it be closed. Use a firewall."
            )
            rank.outbox.send(Notice(warning))
        if rank.size > 1 and not gpus:
            self.shared_sum = SharedSum.connect(rank)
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
