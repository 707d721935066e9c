"""A conditional GAN whose compile takes two optimizers, with noise drawn in train_step."""

# random
# %% setup
import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(18)
kinds = np.eye(3, dtype="float32")[rng.integers(0, 3, 320)]
points = (kinds @ rng.normal(size=(3, 2)) + rng.normal(0, 0.2, (320, 2))).astype("float32")


def network(inputs, outputs):
    return keras.Sequential(
        [keras.Input((inputs,)), layers.Dense(16), layers.LeakyReLU(0.2), layers.Dense(outputs)]
    )


class ConditionalGAN(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator, self.discriminator = network(4 + 3, 2), network(2 + 3, 1)
        self.g_loss = keras.metrics.Mean(name="g_loss")
        self.d_loss = keras.metrics.Mean(name="d_loss")

    def compile(self, g_optimizer, d_optimizer):
        super().compile()
        self.g_optimizer, self.d_optimizer = g_optimizer, d_optimizer
        self.entropy = keras.losses.BinaryCrossentropy(from_logits=True)

    def train_step(self, data):
        real, kind = data
        noise = tf.random.normal((tf.shape(real)[0], 4))
        with tf.GradientTape() as g_tape, tf.GradientTape() as d_tape:
            fake = self.generator(tf.concat([noise, kind], axis=1))
            on_real = self.discriminator(tf.concat([real, kind], axis=1))
            on_fake = self.discriminator(tf.concat([fake, kind], axis=1))
            yes, no = tf.ones_like(on_real), tf.zeros_like(on_fake)
            d_loss = self.entropy(yes, on_real) + self.entropy(no, on_fake)
            g_loss = self.entropy(yes, on_fake)
        g_weights, d_weights = (
            self.generator.trainable_weights,
            self.discriminator.trainable_weights,
        )
        g_gradients = g_tape.gradient(g_loss, g_weights)
        d_gradients = d_tape.gradient(d_loss, d_weights)
        self.g_optimizer.apply_gradients(zip(g_gradients, g_weights))
        self.d_optimizer.apply_gradients(zip(d_gradients, d_weights))
        self.g_loss.update_state(g_loss)
        self.d_loss.update_state(d_loss)
        return {"g_loss": self.g_loss.result(), "d_loss": self.d_loss.result()}


# %% train
keras.utils.set_random_seed(18)
model = ConditionalGAN()
model.compile(keras.optimizers.Adam(1e-3, beta_1=0.5), keras.optimizers.Adam(2e-3, beta_1=0.5))
dataset = tf.data.Dataset.from_tensor_slices((points, kinds)).shuffle(320).batch(32)
history = model.fit(dataset, epochs=3, verbose=0)
