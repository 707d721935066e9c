"""An overfitting model has its rate cut, stops early and gets its best weights back."""

# %% setup
import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(24)
x = rng.normal(size=(67, 10)).astype("float32")
y = (x[:, :1] + rng.normal(size=(67, 1))).astype("float32")


class WorstBatch(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.losses = []

    def on_train_batch_end(self, batch, logs=None):
        self.losses.append(float(logs["loss"]))

    def on_epoch_end(self, epoch, logs=None):
        logs["worst_running_loss"] = max(self.losses)


# %% train
keras.utils.set_random_seed(24)
model = keras.Sequential([keras.Input((10,)), layers.Dense(32, activation="tanh"), layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.02), "mse")
stopper = keras.callbacks.EarlyStopping(patience=4, min_delta=0.01, restore_best_weights=True)
callbacks = [
    WorstBatch(),
    keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=2),
    keras.callbacks.CSVLogger("training.csv"),
    keras.callbacks.TerminateOnNaN(),
    stopper,
]
history = model.fit(
    x[:50],
    y[:50],
    batch_size=12,
    epochs=30,
    validation_data=(x[50:], y[50:]),
    callbacks=callbacks,
    verbose=2,
)

# %% after
with open("training.csv") as log:
    extra = {"logged_lines": len(log.readlines()), "stopped_at": stopper.stopped_epoch}
