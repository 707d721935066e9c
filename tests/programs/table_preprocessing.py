"""A data frame's numbers, strings and codes are encoded by adapted layers inside the model."""

# %% setup
import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(13)
frame = pd.DataFrame(
    {
        "age": rng.uniform(18, 80, 97).astype("float32"),
        "income": rng.lognormal(10, 0.5, 97).astype("float32"),
        "plan": rng.choice(["free", "family", "business"], 97),
        "region": rng.choice([11, 24, 37, 52], 97),
    }
)
left = ((frame["plan"] == "free") ^ (frame["age"] > 60)).to_numpy("float32")[:, None]

# %% train
keras.utils.set_random_seed(13)
columns = {name: tf.constant(frame[name].tolist())[:, None] for name in frame}
encoders = {
    "age": layers.Discretization([30.0, 45.0, 60.0], output_mode="one_hot"),
    "income": layers.Normalization(),
    "plan": layers.StringLookup(output_mode="one_hot"),
    "region": layers.IntegerLookup(output_mode="one_hot"),
}
for name in ("income", "plan", "region"):
    encoders[name].adapt(columns[name])
inputs = {
    name: keras.Input((1,), name=name, dtype=values.dtype.name) for name, values in columns.items()
}
features = layers.concatenate([encoders[name](inputs[name]) for name in inputs])
hidden = layers.Dense(8, activation="relu")(features)
model = keras.Model(inputs, layers.Dense(1, activation="sigmoid")(hidden))
model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy", metrics=["accuracy"])
dataset = tf.data.Dataset.from_tensor_slices((columns, left)).shuffle(97).batch(16)
history = model.fit(dataset, epochs=3, verbose=0)
