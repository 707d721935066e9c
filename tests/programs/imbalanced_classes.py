"""Rare fraud, with class weights, an initial bias and metrics that count across batches."""

# %% setup
import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(14)
x = rng.normal(size=(322, 7)).astype("float32")
y = (x[:, 0] - x[:, 3] + rng.normal(0, 0.5, 322) > 1.7).astype("int32")[:, None]
x_train, y_train, x_test, y_test = x[:257], y[:257], x[257:], y[257:]
honest, fraud = np.bincount(y_train[:, 0])

# %% train
keras.utils.set_random_seed(14)
prior = keras.initializers.Constant(float(np.log(fraud / honest)))
model = keras.Sequential(
    [
        keras.Input((7,)),
        layers.Dense(12, activation="relu"),
        layers.Dense(1, activation="sigmoid", bias_initializer=prior),
    ]
)
model.compile(
    keras.optimizers.Adam(0.03),
    "binary_crossentropy",
    metrics=[
        keras.metrics.AUC(curve="PR", name="prc"),
        keras.metrics.Precision(name="precision"),
        keras.metrics.Recall(name="recall"),
        keras.metrics.FalseNegatives(name="missed"),
    ],
)
history = model.fit(
    x_train,
    y_train,
    batch_size=64,
    epochs=4,
    class_weight={0: 257 / (2 * honest), 1: 257 / (2 * fraud)},
    validation_data=(x_test, y_test),
    verbose=0,
)
extra = model.evaluate(x_test, y_test, return_dict=True, verbose=0)
