"""A plain Ray script that trains in each way. A test runs it on the oldest supported runtime."""

import os
import pathlib
import sys
import textwrap

import numpy as np
import pandas as pd
import ray
import tensorflow as tf

from glue_ray_magics.keras_state.models import dump_model
from glue_ray_magics.train.driver.placement import Shape
from glue_ray_magics.train.driver.runner import Runner

table = pd.DataFrame(np.random.default_rng(0).normal(size=(257, 2)), columns=["a", "b"])
table["y"] = 3 * table.a - 2 * table.b + 1
ray.init(num_cpus=2, object_store_memory=200 * 2**20, include_dashboard=False)

names = {"tf": tf, "table": table, "dataset": ray.data.from_pandas(table)}
runner = Runner(names)
cell = """
    model = tf.keras.Sequential([tf.keras.Input((2,)), tf.keras.layers.Dense(1)])
    model.compile(tf.keras.optimizers.SGD(0.1, momentum=0.1), "mse", metrics=["mae"])
    model.fit(table[["a", "b"]], table.y, callbacks=[tf.keras.callbacks.ModelCheckpoint("m.h5")])
    model.fit(shard(dataset, label="y", batch_size=32), epochs=2)
"""
runner.run(textwrap.dedent(cell), Shape(workers=2))
names["model"].fit(table[["a", "b"]], table.y, verbose=0)
runner.run("model.fit(table[['a', 'b']], table.y, epochs=2)", Shape(workers=2))
runner.stop()
assert os.path.exists("m.h5")
pathlib.Path(sys.argv[1]).write_bytes(dump_model(names["model"]))
