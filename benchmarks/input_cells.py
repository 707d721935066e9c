"""The data and the model of the input benchmark. The session runs this file as a cell."""

import contextlib
import os
import time

import numpy as np
import tensorflow as tf

BATCH, STEPS, EPOCHS = 32, 80, 3
BATCH_SECONDS = 0.05
x = np.random.default_rng(0).normal(size=(BATCH * STEPS, 64)).astype("float32")
y = x[:, :8].sum(axis=1)


def keep_to_core(number):
    """All of this process's threads. macOS cannot."""
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(os.getppid()))
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), [cores[number % len(cores)]])


class SleepingRows(tf.keras.utils.Sequence):
    def __init__(self):
        super().__init__()
        self.order = np.arange(len(x))

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        time.sleep(BATCH_SECONDS)
        rows = self.order[index * BATCH : (index + 1) * BATCH]
        return x[rows], y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def fetch(row):
    time.sleep(BATCH_SECONDS / BATCH)
    return x[row], y[row]


def sleeping_pipeline():
    def load(row):
        features, label = tf.numpy_function(fetch, [row], [tf.float32, tf.float32])
        return tf.ensure_shape(features, x.shape[1:]), tf.ensure_shape(label, ())

    tf.random.set_seed(0)
    rows = tf.data.Dataset.from_tensor_slices(np.arange(len(x))).shuffle(len(x))
    return rows.map(load).batch(BATCH).prefetch(2)


def timed_fit(data):
    """The speed is that after the first epoch, which also traces the step."""
    tf.keras.utils.set_random_seed(0)
    layers = [tf.keras.layers.Dense(64, "tanh"), tf.keras.layers.Dense(1)]
    model = tf.keras.Sequential([tf.keras.Input(x.shape[1:]), *layers])
    model.compile("sgd", "mse")
    ends, began = [], time.perf_counter()
    clock = tf.keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: ends.append(time.perf_counter())
    )
    history = model.fit(data, epochs=EPOCHS, verbose=0, callbacks=[clock])
    return {
        "speed": len(x) * (EPOCHS - 1) / (ends[-1] - ends[0]),
        "best_epoch": float(np.diff(ends).min()),
        "seconds": time.perf_counter() - began,
        "loss": history.history["loss"][-1],
    }
