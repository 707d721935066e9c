"""A mixture of experts whose gate adds two losses: one over the batch's usage, one for each row."""

# %% setup
import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(25)
x = rng.normal(size=(98, 4)).astype("float32")
y = np.where(x[:, :1] > 0, 2 * x[:, 1:2], -x[:, 2:3]).astype("float32")


class Experts(layers.Layer):
    def __init__(self, count, **kwargs):
        super().__init__(**kwargs)
        self.count = count
        self.gate = layers.Dense(count)
        self.experts = [layers.Dense(1) for _ in range(count)]

    def call(self, inputs):
        logits = self.gate(inputs)
        shares = tf.nn.softmax(logits)
        usage = tf.reduce_mean(shares, axis=0)
        self.add_loss(0.1 * self.count * tf.reduce_sum(tf.square(usage)))
        self.add_loss(0.01 * tf.reduce_mean(tf.square(tf.reduce_logsumexp(logits, axis=1))))
        answers = tf.concat([expert(inputs) for expert in self.experts], axis=1)
        return tf.reduce_sum(shares * answers, axis=1, keepdims=True)


# %% train
keras.utils.set_random_seed(25)
inputs = keras.Input((4,))
model = keras.Model(inputs, Experts(3)(inputs))
model.compile(keras.optimizers.Nadam(0.03), "mse", metrics=["mae"])
history = model.fit(x, y, batch_size=24, epochs=3, validation_data=(x[:25], y[:25]), verbose=0)
