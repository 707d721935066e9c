"""A warm-up schedule, clipping by the global norm and averaged weights, several steps a call."""

# %% setup
import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(23)
x = rng.normal(size=(113, 5)).astype("float32")
y = (3 * x[:, :1] - x[:, 1:2] ** 2 + rng.standard_t(2, (113, 1))).astype("float32")

# %% train
keras.utils.set_random_seed(23)
schedule = keras.optimizers.schedules.CosineDecay(
    0.0, decay_steps=24, alpha=0.1, warmup_target=0.1, warmup_steps=8
)
optimizer = keras.optimizers.SGD(
    schedule, momentum=0.8, global_clipnorm=2.0, use_ema=True, ema_momentum=0.8
)
hidden = layers.Dense(10, activation="elu", kernel_constraint=keras.constraints.MaxNorm(1.0))
model = keras.Sequential([keras.Input((5,)), hidden, layers.Dense(1)])
model.compile(optimizer, "mse", metrics=["mae"], steps_per_execution=3)
history = model.fit(x, y, batch_size=16, epochs=4, shuffle=False, verbose=0)

# %% after
extra = {
    "steps": int(model.optimizer.iterations.numpy()),
    "scores": model.evaluate(x, y, verbose=0),
}
