"""The models and the rivals in the training benchmark. The session runs this file as a cell."""

import json
import os
import socket
import threading
import time

import numpy as np
import ray
import tensorflow as tf
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from glue_ray_magics.common.free_port import free_port

BATCH = 128  # 64 rows on each of two workers
EPOCHS = 3
WIDE_STEPS = 60


def digits(rows=6400):
    """Images of MNIST's size, in ten classes that can be learnt."""
    random = np.random.default_rng(0)
    labels = random.integers(10, size=rows)
    images = 0.1 * random.random((10, 28, 28, 1))[labels] + 0.9 * random.random((rows, 28, 28, 1))
    return images.astype("float32"), labels


def tutorial_network():
    """The network of TensorFlow's tutorial on distributed Keras, always with the same weights."""
    tf.keras.utils.set_random_seed(0)
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [
            tf.keras.Input((28, 28, 1)),
            layers.Conv2D(32, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(64, activation="relu"),
            layers.Dense(10),
        ]
    )
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"])
    return model


def timed_fit(model, x, y, batch_size, epochs=EPOCHS):
    """Rows per second after the first epoch, which is spent tracing; and each epoch's loss."""
    ends = []
    clock = tf.keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: ends.append(time.perf_counter())
    )
    history = model.fit(x, y, batch_size, epochs, verbose=0, callbacks=[clock], shuffle=False)
    return len(x) * (epochs - 1) / (ends[-1] - ends[0]), history.history["loss"]


def wide_step(batch_size):
    """Seconds for a step of five layers of 1,000 by 1,000 weights."""
    layers = [tf.keras.layers.Dense(1000, "tanh") for _ in range(5)]
    model = tf.keras.Sequential([tf.keras.Input((1000,)), *layers])
    model.compile("adam", "mse")
    x = np.random.default_rng(0).random((WIDE_STEPS * batch_size, 1000), "float32")
    return batch_size / timed_fit(model, x, x, batch_size, epochs=2)[0]


def bytes_per_step(x, y):
    """For each rank: what a long fit sends beyond a short one, by the steps that it has more."""
    from unittest import mock

    from glue_ray_magics.train.core.links import Links

    model, sent = tutorial_network(), []
    with mock.patch.object(Links, "connect", autospec=True, side_effect=Links.connect) as connect:
        for steps in (2, 2, 22):
            model.fit(x[: steps * BATCH], y[: steps * BATCH], BATCH, verbose=0)
            links = connect.call_args.args[0]
            sent.append(links.sent_bytes)
    short, long = np.diff(sent)
    return links.gather_all("bytes", (long - short) / 20)


def short_training(x, y):
    model = tf.keras.Sequential([tf.keras.layers.Dense(16, "relu"), tf.keras.layers.Dense(1)])
    model.compile("adam", "mse")
    model.fit(x, y, batch_size=BATCH, epochs=5, verbose=0)
    return model


def through_ray_train(x, y):
    from ray.train import ScalingConfig
    from ray.train.tensorflow import TensorflowTrainer

    def loop():
        with tf.distribute.MultiWorkerMirroredStrategy().scope():
            short_training(x, y)

    scaling = ScalingConfig(num_workers=2, placement_strategy="SPREAD")
    TensorflowTrainer(loop, scaling_config=scaling).fit()


class Rival:
    """A worker with stock Keras, and the threads that a `%%distributed` worker has."""

    def address(self):
        return f"127.0.0.1:{free_port()}"

    def join(self, index, addresses):
        task = {"type": "worker", "index": index}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
        self.strategy = tf.distribute.MultiWorkerMirroredStrategy()

    def fit_together(self):
        with self.strategy.scope():
            return timed_fit(tutorial_network(), *digits(), BATCH)

    def fit_whole(self):
        return timed_fit(tutorial_network(), *digits(), BATCH)

    def wide_step(self, batch_size):
        return wide_step(batch_size)

    def listen(self):
        self.listener = socket.create_server((ray.util.get_node_ip_address(), 0))
        return self.listener.getsockname()

    def swap(self, size, address=None, times=10):
        """Seconds in which plain TCP carries this many bytes each way."""
        data, space = bytes(size * times), bytearray(2**20)
        with socket.create_connection(address) if address else self.listener.accept()[0] as link:
            started, left = time.perf_counter(), len(data)
            sender = threading.Thread(target=link.sendall, args=(data,))
            sender.start()
            while left:
                left -= link.recv_into(space) or left
            sender.join()
        return (time.perf_counter() - started) / times

    def fit_alone(self, index):
        x, y = digits()
        return timed_fit(tutorial_network(), x[index::2], y[index::2], BATCH // 2)


def start_rivals(together):
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
    places = [NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes]
    actor = ray.remote(Rival)
    rivals = [actor.options(num_cpus=0, scheduling_strategy=place).remote() for place in places]
    addresses = ray.get([rival.address.remote() for rival in rivals])
    if together:
        ray.get([rival.join.remote(index, addresses) for index, rival in enumerate(rivals)])
    return rivals


def bare_transfer(rivals, size):
    first, second = rivals
    address = ray.get(first.listen.remote())
    return max(ray.get([first.swap.remote(size), second.swap.remote(size, address)]))


def stock_fit(rivals):
    return ray.get([rival.fit_together.remote() for rival in rivals])[0]


def silent_fit(rivals):
    results = ray.get([rival.fit_alone.remote(index) for index, rival in enumerate(rivals)])
    return sum(speed for speed, _ in results)
