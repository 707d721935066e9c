"""An autoencoder with a sparsity penalty sets an alarm threshold from its reconstruction errors."""

# %% setup
import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(12)
signal = np.sin(np.arange(113) / 3) + rng.normal(0, 0.05, 113)
normal = np.stack([signal[start : start + 16] for start in range(98)])[..., None].astype("float32")
faulty = normal[:9].copy()
faulty[::3, 8] += 9

# %% train
keras.utils.set_random_seed(12)
model = keras.Sequential(
    [
        keras.Input((16, 1)),
        layers.Conv1D(
            4,
            5,
            strides=2,
            padding="same",
            activation="tanh",
            activity_regularizer=keras.regularizers.L2(1e-3),
        ),
        layers.Conv1DTranspose(1, 5, strides=2, padding="same"),
    ]
)
model.compile(keras.optimizers.Adam(0.02), "mse")
history = model.fit(normal, normal, batch_size=32, epochs=4, verbose=0)
threshold = np.abs(model.predict(normal, verbose=0) - normal).mean(axis=(1, 2)).max()

# %% after
errors = np.abs(model.predict(faulty, verbose=0) - faulty).mean(axis=(1, 2))
extra = {"threshold": threshold, "alarms": errors > threshold}
