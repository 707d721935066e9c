"""A network learns to predict added noise; train_step keeps a moving average of it in a copy."""

# random
# %% setup
import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(20)
samples = (rng.choice([-1.0, 1.0], (640, 1)) + rng.normal(0, 0.1, (640, 6))).astype("float32")


# %% train
class Diffusion(keras.Model):
    def __init__(self, network):
        super().__init__()
        self.network = network
        self.average = keras.models.clone_model(network)
        self.average.set_weights(network.get_weights())
        self.tracker = keras.metrics.Mean(name="noise_loss")

    @property
    def metrics(self):
        return [self.tracker]

    def train_step(self, clean):
        angle = tf.random.uniform((tf.shape(clean)[0], 1), 0.1, 1.5)
        noise = tf.random.normal(tf.shape(clean))
        noisy = tf.cos(angle) * clean + tf.sin(angle) * noise
        with tf.GradientTape() as tape:
            loss = self.loss(noise, self.network([noisy, angle], training=True))
        weights = self.network.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        for average, weight in zip(self.average.weights, self.network.weights):
            average.assign(0.9 * average + 0.1 * weight)
        self.tracker.update_state(loss)
        return {"noise_loss": self.tracker.result()}


keras.utils.set_random_seed(20)
noisy, angle = keras.Input((6,)), keras.Input((1,))
hidden = layers.Dense(24, activation="swish")(layers.concatenate([noisy, angle]))
model = Diffusion(keras.Model([noisy, angle], layers.Dense(6)(hidden)))
model.compile(optimizer=keras.optimizers.AdamW(4e-3), loss=keras.losses.MeanAbsoluteError())
history = model.fit(samples, batch_size=64, epochs=6, verbose=0)
