"""A causal convolution forecasts from shuffled windows, and checkpoints its best epoch."""

# %% setup
import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(11)
hours = np.arange(170)
series = np.stack([20 + 5 * np.sin(hours / 4), 60 + 9 * np.cos(hours / 7)], axis=1)
series = (series + rng.normal(0, 0.3, series.shape)).astype("float32")
series = (series - series[:125].mean(axis=0)) / series[:125].std(axis=0)


def windows(part, **options):
    return keras.utils.timeseries_dataset_from_array(
        part[:-1], part[12:, :1], sequence_length=12, batch_size=16, **options
    )


# %% train
keras.utils.set_random_seed(11)
training, validation = windows(series[:125], shuffle=True, seed=11), windows(series[125:])
model = keras.Sequential(
    [
        keras.Input((12, 2)),
        layers.Conv1D(6, 3, padding="causal", activation="relu"),
        layers.Conv1D(4, 3, padding="causal", dilation_rate=2, activation="relu"),
        layers.Flatten(),
        layers.Dense(1),
    ]
)
model.compile(
    keras.optimizers.Adam(0.01),
    keras.losses.Huber(),
    metrics=["mae", keras.metrics.RootMeanSquaredError()],
)
best = keras.callbacks.ModelCheckpoint(
    "best.weights.h5", save_best_only=True, save_weights_only=True
)
history = model.fit(training, validation_data=validation, epochs=4, callbacks=[best], verbose=0)
model.load_weights("best.weights.h5")
extra = {"forecast": model.predict(validation, verbose=0)}
