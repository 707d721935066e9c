"""A VAE with a sampling layer and a train_step that tracks each part of its loss."""

# random
# %% setup
import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(17)
patterns = rng.random((4, 20)) > 0.5
pixels = (patterns[rng.integers(0, 4, 514)] ^ (rng.random((514, 20)) < 0.05)).astype("float32")


# %% train
class Sample(layers.Layer):
    def call(self, inputs):
        mean, log_variance = inputs
        return mean + tf.exp(log_variance / 2) * tf.random.normal(tf.shape(mean))


class Autoencoder(keras.Model):
    def __init__(self, encoder, decoder):
        super().__init__()
        self.encoder, self.decoder = encoder, decoder
        self.total = keras.metrics.Mean(name="loss")
        self.rebuilt = keras.metrics.Mean(name="reconstruction_loss")
        self.divergence = keras.metrics.Mean(name="kl")

    @property
    def metrics(self):
        return [self.total, self.rebuilt, self.divergence]

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            mean, log_variance, code = self.encoder(batch)
            per_pixel = tf.nn.sigmoid_cross_entropy_with_logits(batch, self.decoder(code))
            rebuilt = tf.reduce_mean(tf.reduce_sum(per_pixel, axis=1))
            per_code = (mean**2 + tf.exp(log_variance) - log_variance - 1) / 2
            divergence = tf.reduce_mean(tf.reduce_sum(per_code, axis=1))
            total = rebuilt + divergence
        gradients = tape.gradient(total, self.trainable_weights)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights))
        for metric, value in zip(self.metrics, (total, rebuilt, divergence)):
            metric.update_state(value)
        return {metric.name: metric.result() for metric in self.metrics}


keras.utils.set_random_seed(17)
inputs = keras.Input((20,))
hidden = layers.Dense(12, activation="relu")(inputs)
moments = [layers.Dense(2)(hidden), layers.Dense(2)(hidden)]
encoder = keras.Model(inputs, [*moments, Sample()(moments)])
decoder = keras.Sequential(
    [keras.Input((2,)), layers.Dense(12, activation="relu"), layers.Dense(20)]
)
model = Autoencoder(encoder, decoder)
model.compile(optimizer=keras.optimizers.Adam(0.01))
history = model.fit(pixels, batch_size=32, epochs=40, verbose=0)
