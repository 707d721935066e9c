"""A tf.function loop fits a decay equation: a residual over the batch, plus one starting value."""

# %% setup
import keras
import numpy as np
import tensorflow as tf
from keras import layers

times = np.random.default_rng(28).uniform(0, 2, (65, 1)).astype("float32")

# %% train
keras.utils.set_random_seed(28)
model = keras.Sequential([keras.Input((1,)), layers.Dense(10, activation="tanh"), layers.Dense(1)])
optimizer = keras.optimizers.Adam(keras.optimizers.schedules.ExponentialDecay(0.03, 5, 0.8))
mean_loss = keras.metrics.Mean()


@tf.function
def step(batch):
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            inner.watch(batch)
            amount = model(batch, training=True)
        residual = inner.gradient(amount, batch) + 1.5 * amount
        start = model(tf.zeros((1, 1)), training=True)[0, 0]
        loss = tf.reduce_mean(tf.square(residual)) + tf.square(start - 1)
    gradients = outer.gradient(loss, model.trainable_weights)
    optimizer.apply_gradients(zip(gradients, model.trainable_weights))
    mean_loss.update_state(loss)


dataset = tf.data.Dataset.from_tensor_slices(times).shuffle(65, seed=28).batch(16)
history = {"loss": []}
for _ in range(4):
    mean_loss.reset_state()
    for batch in dataset:
        step(batch)
    history["loss"].append(float(mean_loss.result()))
extra = {"halfway": model(tf.ones((1, 1))).numpy()}
