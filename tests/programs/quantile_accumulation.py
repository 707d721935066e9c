"""Quantile regression in keras.ops from a PyDataset, with gradients gathered over three batches."""

# keras: 3
# %% setup
import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(27)
x = rng.uniform(-1, 1, (97, 3)).astype("float32")
y = (x[:, :1] + (1 + x[:, 1:2]) * rng.normal(0, 0.3, (97, 1))).astype("float32")


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y, size, **kwargs):
        super().__init__(**kwargs)
        self.x, self.y, self.size = x, y, size

    def __len__(self):
        return -(-len(self.x) // self.size)

    def __getitem__(self, index):
        rows = slice(index * self.size, (index + 1) * self.size)
        return self.x[rows], self.y[rows]


class Pinball(keras.losses.Loss):
    def call(self, truth, predicted):
        levels = keras.ops.convert_to_tensor([0.1, 0.5, 0.9])
        error = truth - predicted
        return keras.ops.mean(keras.ops.maximum(levels * error, (levels - 1) * error), axis=-1)


def coverage(truth, predicted):
    inside = keras.ops.logical_and(truth > predicted[:, :1], truth < predicted[:, 2:])
    return keras.ops.cast(inside, "float32")


# %% train
keras.utils.set_random_seed(27)
model = keras.Sequential([keras.Input((3,)), layers.Dense(10, activation="silu"), layers.Dense(3)])
model.compile(
    keras.optimizers.Adam(0.03, gradient_accumulation_steps=3), Pinball(), metrics=[coverage]
)
history = model.fit(Batches(x, y, 16), epochs=4, verbose=0)
